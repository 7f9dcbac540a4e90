"""Create a memory or pids cgroup for one test. It is nested in the test process's cgroup, whose limits still apply."""

import contextlib
import re
import secrets
from pathlib import Path

import pytest

from apps.machine.resources import get_cgroup_folders, read_text_or_empty
from tests.support.waiting import until

_PIDS_LIMITS = {"pids.current": "pids.max"}
_MEMORY_LIMITS = {"memory.usage_in_bytes": "memory.limit_in_bytes", "memory.current": "memory.max"}


class NoCgroup(Exception):
    pass


class Cgroup:
    def __init__(self, folder):
        self._folder = folder

    def around(self, command):
        """Return the command, wrapped so that it enters the cgroup before it starts."""
        return ("/bin/sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self._folder / "cgroup.procs"), *command)

    def set_pids_max(self, pids_max):
        (self._folder / "pids.max").write_text(str(pids_max))

    @property
    def pids_current(self):
        return int(read_text_or_empty(self._folder / "pids.current"))

    @property
    def killed(self):
        """Processes that the kernel has killed for memory."""
        events = read_text_or_empty(self._folder / "memory.events") or read_text_or_empty(
            self._folder / "memory.oom_control"
        )
        return int(re.search(r"^oom_kill (\d+)", events, re.MULTILINE)[1])


def limited_to(memory_bytes):
    return _child_cgroup("memory", _MEMORY_LIMITS, memory_bytes)


@contextlib.contextmanager
def pids_limited_or_skip(pids_max):
    with contextlib.ExitStack() as stack:
        try:
            cgroup = stack.enter_context(_child_cgroup("pids", _PIDS_LIMITS, pids_max))
        except NoCgroup as error:
            pytest.skip(str(error))
        yield cgroup


@contextlib.contextmanager
def _child_cgroup(controller, limit_files, limit):
    """`limit_files` names the limit's file, by a file that shows that a cgroup has the controller."""
    parent, limit_file = next(_own_cgroups(controller, limit_files), (None, None))
    if parent is None:
        raise NoCgroup(f"This process is in no {controller} cgroup.")
    folder = parent / f"loadline-test-{secrets.token_hex(4)}"
    try:
        try:
            folder.mkdir()
            (folder / limit_file).write_text(str(limit))
        except OSError as error:
            raise NoCgroup(f"This user cannot make a {controller} cgroup: {error}") from None
        yield Cgroup(folder)
    finally:
        if folder.exists():
            until(lambda: not read_text_or_empty(folder / "cgroup.procs"))
            folder.rmdir()


def _own_cgroups(controller, limit_files):
    for folder in get_cgroup_folders(Path("/")):
        yield from ((folder, limit) for usage, limit in limit_files.items() if (folder / usage).exists())
        if controller == folder.name == "pids":  # the root of a v1 hierarchy has none of the controller's files
            yield folder, "pids.max"
