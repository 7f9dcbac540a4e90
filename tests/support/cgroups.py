"""A memory cgroup of the test's own. It is inside the one that the test runs in, whose limits go on holding."""

import contextlib
import re
import secrets
from pathlib import Path

from apps.browser.resources import cgroup_folders, text_of
from tests.support.waiting import until

_LIMITS = {"memory.usage_in_bytes": "memory.limit_in_bytes", "memory.current": "memory.max"}


class NoCgroup(Exception):
    pass


class Cgroup:
    def __init__(self, folder):
        self._folder = folder

    def around(self, command):
        """The command, which enters the cgroup before it starts."""
        return ("/bin/sh", "-c", 'echo $$ > "$0" && exec "$@"', str(self._folder / "cgroup.procs"), *command)

    @property
    def killed(self):
        """Processes that the kernel has killed for memory."""
        events = text_of(self._folder / "memory.events") or text_of(self._folder / "memory.oom_control")
        return int(re.search(r"^oom_kill (\d+)", events, re.MULTILINE)[1])


@contextlib.contextmanager
def limited_to(memory_bytes):
    own = ((it, limit) for it in cgroup_folders(Path("/")) for usage, limit in _LIMITS.items() if (it / usage).exists())
    parent, limit_file = next(own, (None, None))
    if parent is None:
        raise NoCgroup("This process is in no memory cgroup.")
    folder = parent / f"loadline-test-{secrets.token_hex(4)}"
    try:
        try:
            folder.mkdir()
            (folder / limit_file).write_text(str(memory_bytes))
        except OSError as error:
            raise NoCgroup(f"This user cannot make a memory cgroup: {error}") from None
        yield Cgroup(folder)
    finally:
        if folder.exists():
            until(lambda: not text_of(folder / "cgroup.procs"))
            folder.rmdir()
