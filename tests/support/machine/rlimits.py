"""Exhausts real limits of processes that a test has started."""

import itertools
import resource
from pathlib import Path


def leave_descriptors(pid, free):
    """Lower a process's limit on open files so that it can open only `free` more. Returns the former limits."""
    used = {int(path.name) for path in Path(f"/proc/{pid}/fd").iterdir()}
    unused = (number for number in itertools.count() if number not in used)
    hard = resource.prlimit(pid, resource.RLIMIT_NOFILE)[1]
    return resource.prlimit(pid, resource.RLIMIT_NOFILE, (next(itertools.islice(unused, free, None)), hard))
