"""The CPUs, memory and processes that this process may use: the machine's, limited by affinity and cgroups."""

import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from pathlib import Path, PurePosixPath

import psutil

from apps.core.system.processes import read_proc_file

_CONTROLLERS = ("cpu", "memory", "pids")
# For cgroup v2 and v1: the limit, the usage, and the prefix of the lines in memory.stat that count descendants too.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ""),
    ("memory.high", "memory.current", ""),  # above it the kernel stalls the processes, which is no better
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)
_STAT = re.compile(r"^((?:total_)?(?:in)?active_file|hierarchical_memory_limit) (\d+)", re.MULTILINE)


@dataclass(frozen=True)
class Pids:
    """A cgroup's `pids.max`, which counts both processes and threads, and how many more can start under it."""

    limit: int
    available: int

    @property
    def reserve(self) -> int:
        """Return how many must be available for a job to start. A browser with one page needs nearly 100."""
        return min(max(100, self.limit // 10), 500)

    @property
    def headroom(self) -> float:
        """Return what is available as a multiple of the reserve."""
        return self.available / self.reserve


@dataclass(frozen=True)
class Resources:
    cpus: float
    memory_bytes: int
    memory_available_bytes: int
    pids: Pids | None = None
    """None if no cgroup has a limit."""


def read_resources() -> Resources:
    memory = psutil.virtual_memory()
    if sys.platform == "linux":
        return apply_cgroup_limits(Resources(len(os.sched_getaffinity(0)), memory.total, memory.available), Path("/"))
    return Resources(os.cpu_count() or 1, memory.total, memory.available)


def apply_cgroup_limits(machine: Resources, root: Path) -> Resources:
    """Return the lowest of the machine's figures and those of each cgroup above this process, in the tree at `root`."""
    cpus, memory, available = machine.cpus, machine.memory_bytes, machine.memory_available_bytes
    folders = _get_folders_by_controller(root)
    for folder in folders["cpu"]:
        cpus = min(cpus, read_cpu_quota(folder) or cpus)
    for folder in folders["memory"]:
        for limit, left in _read_memory_limits(folder):
            # Check each level: other processes may have nearly filled a parent with a high limit.
            memory, available = min(memory, limit), min(available, left)
    pids_limits = filter(None, map(_read_pids_limit, folders["pids"]))
    pids = min(pids_limits, key=lambda pids: pids.headroom, default=None)
    return Resources(float(cpus), memory, available, pids)


def _read_pids_limit(folder: Path) -> Pids | None:
    """Read one cgroup's limit. Its files are the same in cgroup v1 and v2, and count its descendants too."""
    if not (limit := read_text_or_empty(folder, "pids.max")).isdigit():
        return None
    return Pids(int(limit), max(0, int(limit) - int(read_text_or_empty(folder, "pids.current") or 0)))


def count_refused_forks(root: Path = Path("/")) -> int:
    """Return a number that rises whenever a `pids.max` above this process keeps a process or thread from starting."""
    # Depending on the kernel, the event is counted in the cgroup of the process, or in the one that has the limit.
    # Where `pids.events.local` exists, `pids.events` also counts the limits of every other service below a parent.
    events = (
        read_text_or_empty(folder, "pids.events.local") or read_text_or_empty(folder, "pids.events")
        for folder in _get_folders_by_controller(root)["pids"]
    )
    return sum(int(count[1]) for text in events if (count := re.match(r"max (\d+)", text)))


def read_cpu_quota(folder: Path) -> float | None:
    v1 = f"{read_text_or_empty(folder, 'cpu.cfs_quota_us')} {read_text_or_empty(folder, 'cpu.cfs_period_us')}"
    match = re.fullmatch(r"(\d+) (\d+)", read_text_or_empty(folder, "cpu.max") or v1)
    return int(match[1]) / int(match[2]) if match else None


def _read_memory_limits(folder: Path) -> Iterator[tuple[int, int]]:
    """Yield each memory limit of one cgroup, with the bytes left under it."""
    for limit_file, usage_file, prefix in _MEMORY_FILES:
        limit = read_text_or_empty(folder, limit_file)
        if not limit.isdigit():
            continue
        stat = {name: int(value) for name, value in _STAT.findall(read_text_or_empty(folder, "memory.stat"))}
        # v1 reports here the limit of parents that a container cannot see.
        tightest = min(int(limit), stat.get("hierarchical_memory_limit", int(limit)))
        # Not `file` or `cache`: those include shared memory, which browsers use heavily and the kernel cannot drop.
        reclaimable = stat.get(f"{prefix}inactive_file", 0) + stat.get(f"{prefix}active_file", 0)
        used = max(0, int(read_text_or_empty(folder, usage_file) or 0) - reclaimable)
        yield tightest, max(0, tightest - used)


def get_cgroup_folders(root: Path) -> tuple[Path, ...]:
    """Return this process's cgroups for CPU, memory and pids, and their parents as far up as they are mounted."""
    return tuple(dict.fromkeys(chain.from_iterable(_get_folders_by_controller(root).values())))


def _get_folders_by_controller(root: Path) -> dict[str, list[Path]]:
    return _find_folders(root, read_text_or_empty(root, "proc/self/cgroup"))


@lru_cache(maxsize=1)
def _find_folders(root: Path, memberships: str) -> dict[str, list[Path]]:
    folders: dict[str, list[Path]] = {controller: [] for controller in _CONTROLLERS}
    paths: dict[str, PurePosixPath] = {}
    for line in memberships.splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in read_text_or_empty(root / "proc/self/mountinfo").splitlines():
        mount, _, filesystem = (part.split(" ") for part in line.partition(" - "))
        if filesystem[0] == "cgroup2" and "" in paths:  # v2 names no controller, and has those that v1 does not
            own_paths = dict.fromkeys(folders.keys() - paths.keys(), paths[""])
        elif filesystem[0] == "cgroup":
            own_paths = {name: paths[name] for name in folders.keys() & paths.keys() & set(filesystem[-1].split(","))}
        else:
            continue
        mounted, top = _unescape(mount[3]), root / _unescape(mount[4]).lstrip("/")
        for controller, own in own_paths.items():
            # A container may be told its path on the host, while only its own cgroup is mounted.
            inside = own.relative_to(mounted) if own.is_relative_to(mounted) else PurePosixPath()
            folders[controller] += [top / level for level in (inside, *inside.parents) if ".." not in level.parts]
    return folders


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def read_text_or_empty(*path: Path | str) -> str:
    """Read a file of /proc or a cgroup, or return "" if it is unreadable."""
    try:
        return os.fsdecode(read_proc_file("/".join(map(str, path)))).strip()
    except OSError:
        return ""
