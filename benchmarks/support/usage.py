"""The memory and CPU time of a system's parts. Needs Linux."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping

import psutil

from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from tests.support.system import System

Parts = Mapping[ProcessRef, str]


def parts(system: System) -> Parts:
    eldest = [("launcher", system.launcher.pid)]
    eldest += [(part, system.part(name).pid) for part, name in (("database", "postgres"), ("web", "web"))]
    eldest += [("agent", (agent := system.part("worker")).pid), *(("cluster", it.pid) for it in agent.children())]
    for (recorded,) in system.sql("SELECT processes FROM fleet_group WHERE state <> 'closed'"):
        eldest += zip(("workers", "drivers", "browsers"), (pid for pid, _ in recorded), strict=False)
    return group_descendants(eldest)


def group_descendants(eldest: list[tuple[str, int]]) -> Parts:
    """Each comes after its ancestors, and takes its own descendants from them."""
    found = {}
    for part, pid in eldest:
        with contextlib.suppress(psutil.NoSuchProcess):
            found |= dict.fromkeys(processes.get_process_tree([ProcessRef.of(pid)]), part)
    return found


def megabytes(of: Parts) -> Counter[str]:
    """PSS."""
    return _summed(of, lambda process: process.memory_full_info().pss / 2**20)


def cpu_s(of: Parts) -> Counter[str]:
    """With that of their children that have ended, which counts for the part that waited for them."""
    return _summed(of, lambda process: sum(process.cpu_times()[:4]))


def _summed(of: Parts, figure: Callable[[psutil.Process], float]) -> Counter[str]:
    sample: Counter[str] = Counter()
    for ref, part in of.items():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process := ref.find():
                sample[part] += figure(process)
    return sample
