"""Read the memory and CPU time of a system's processes, by role. Needs Linux."""

import contextlib
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import psutil

from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from tests.support.system import System

Parts = Mapping[ProcessRef, str]


def parts(system: System) -> Parts:
    roots = [("launcher", system.launcher.pid)]
    roots += [(part, system.part(name).pid) for part, name in (("database", "postgres"), ("web", "web"))]
    roots += [("agent", (agent := system.part("worker")).pid), *(("cluster", child.pid) for child in agent.children())]
    for roles, recorded in system.sql("SELECT process_roles, processes FROM fleet_group WHERE state <> 'closed'"):
        roots += [(f"{role}s", ref.pid) for role, ref in group_processes(roles, recorded).items()]
    return group_descendants(roots)


def group_processes(roles: Sequence[str], recorded: Sequence[Sequence[Any]]) -> dict[str, ProcessRef]:
    """Name a group's recorded processes. There are none until it is active, and a driver only while one runs."""
    return {role: ProcessRef(*process) for role, process in zip(roles, recorded, strict=False)}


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
    # A worker reaps its driver, whose whole CPU time would otherwise move to the worker when the driver exits.
    roles_of_children = {ref: "drivers" if part == "workers" else part for ref, part in of.items()}
    own = _summed(of, lambda process: sum(process.cpu_times()[:2]))
    return own + _summed(roles_of_children, lambda process: sum(process.cpu_times()[2:4]))


def _summed(of: Parts, figure: Callable[[psutil.Process], float]) -> Counter[str]:
    sample: Counter[str] = Counter()
    for ref, part in of.items():
        with contextlib.suppress(psutil.NoSuchProcess):
            if process := ref.find():
                sample[part] += figure(process)
    return sample
