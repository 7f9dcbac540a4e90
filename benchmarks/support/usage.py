"""Read the memory and CPU time of a system's processes, by role. Needs Linux."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping

import psutil

from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from tests.support.system import System

Parts = Mapping[ProcessRef, str]


def parts(system: System) -> Parts:
    roots = [("launcher", system.launcher.pid)]
    roots += [(part, system.part(name).pid) for part, name in (("database", "postgres"), ("web", "web"))]
    roots += [("agent", (agent := system.part("worker")).pid), *(("cluster", child.pid) for child in agent.children())]
    for (recorded,) in system.sql("SELECT processes FROM fleet_group WHERE state <> 'closed'"):
        roots += zip(("workers", "drivers", "browsers"), (pid for pid, _ in recorded), strict=False)
    return group_descendants(roots)


def group_descendants(roots: list[tuple[str, int]]) -> Parts:
    """Map each root's descendants to its role. A later root takes its descendants from an earlier one."""
    roles = {}
    for part, pid in roots:
        with contextlib.suppress(psutil.NoSuchProcess):
            roles |= dict.fromkeys(processes.get_process_tree([ProcessRef.of(pid)]), part)
    return roles


def megabytes(of: Parts) -> Counter[str]:
    """Return the PSS of each role."""
    return _summed(of, lambda process: process.memory_full_info().pss / 2**20)


def cpu_s(of: Parts) -> Counter[str]:
    """Return the CPU time of each role, including that of the exited children that it has reaped."""
    return _summed(of, lambda process: sum(process.cpu_times()[:4]))


def _summed(of: Parts, figure: Callable[[psutil.Process], float]) -> Counter[str]:
    sample: Counter[str] = Counter()
    for ref, part in of.items():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process := ref.find():
                sample[part] += figure(process)
    return sample
