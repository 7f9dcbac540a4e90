"""Starts the browser's process, without privileges and at a low priority, and connects to its pipe."""

import asyncio
import contextlib
import json
import os
import pwd
import shutil
import socket
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from apps.browser.cdp.connection import CdpConnection
from apps.browser.chromium import switches
from apps.browser.failures import BrowserError
from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from apps.machine.sandbox import LaunchError

_INHERITED_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "FONTCONFIG_FILE", "FONTCONFIG_PATH")
_NICE = 5
"""Heartbeats and API responses come first on a saturated host."""
# Chromium reads commands from descriptor 3 and writes to 4. `subprocess` can place only the standard descriptors.
_EXEC_WITH_PIPE = f'exec nice -n {_NICE} "$@" 3<&0 4>&0 </dev/null'
_EXIT_S = 2


def prepare_folder(folder: Path) -> None:
    """Create the folders. The browser may write only in subfolders, so it cannot swap what root reads or removes."""
    user = _get_unprivileged_user()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    folder.chmod(0o711 if user else 0o700)
    folders = [folder / name for name in ("home", "downloads", "profile", "profile/Default")]
    for path in folders:
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(mode=0o700)
    preferences = folders[-1] / "Preferences"
    preferences.write_text(json.dumps(switches.PREFERENCES))
    if user:
        for path in (preferences, *reversed(folders)):
            os.chown(path, user.pw_uid, user.pw_gid)


class BrowserProcess:
    def __init__(self, process: asyncio.subprocess.Process, connection: CdpConnection) -> None:
        self.connection = connection
        self._process = process
        self._stderr: deque[bytes] = deque(maxlen=64)
        self._stderr_reader = asyncio.create_task(self._read_stderr())
        self._refs: list[ProcessRef] = []
        """The process, unless it exited at once."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._refs = [ProcessRef.of(process.pid)]

    @classmethod
    async def start(cls, executable: Path, folder: Path, arguments: Sequence[str]) -> Self:
        home = str(folder / "home")
        environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        environment |= {"HOME": home, "TMPDIR": home, "LANG": "C.UTF-8"}
        user = _get_unprivileged_user()
        identity: dict[str, Any] = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if user else {}
        ours, theirs = socket.socketpair()
        with theirs:
            _, connection = await asyncio.get_running_loop().create_unix_connection(CdpConnection, sock=ours)
            try:
                process = await asyncio.create_subprocess_exec(
                    *("/bin/sh", "-c", _EXEC_WITH_PIPE, "sh", str(executable.absolute()), *arguments),
                    stdin=theirs.fileno(),
                    stdout=asyncio.subprocess.DEVNULL,
                    stderr=asyncio.subprocess.PIPE,
                    cwd=home,
                    env=environment,
                    start_new_session=True,  # the memory watchdog finds the browser's processes by their session
                    **identity,
                )
            except BaseException:
                connection.close()
                raise
        # Where Linux shares the CPU by session, a process's own niceness counts only within its session.
        with contextlib.suppress(OSError):
            Path(f"/proc/{process.pid}/autogroup").write_text(str(_NICE))
        return cls(process, connection)

    async def wait(self) -> None:
        """Wait until the browser and its children have closed their stderr, which they do as they exit."""
        await asyncio.wait([self._stderr_reader])

    async def build_launch_error(self, error: BrowserError) -> LaunchError:
        """Explain why the browser failed its first commands: by the command that it refused, or else by its stderr."""
        if error.refused_method:
            return LaunchError(f"{error.refused_method}: {error}", "")
        await asyncio.wait([self._stderr_reader], timeout=_EXIT_S)
        output = b"".join(self._stderr).decode(errors="replace")
        last_lines = list(dict.fromkeys(filter(None, output.splitlines())))[-3:]
        return LaunchError(" ".join(last_lines)[:600] or "It exited without a message.", output)

    async def kill(self, *others: ProcessRef) -> None:
        await asyncio.to_thread(lambda: processes.kill([*self._refs, *self._list_orphans(), *others]))
        self.connection.close()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_S):
                await self._process.wait()
        self._stderr_reader.cancel()

    def _list_orphans(self) -> Iterator[ProcessRef]:
        """Yield the processes that a dead browser has left in its session. Its id is not reused while there are any."""
        if psutil.pid_exists(self._process.pid):
            return
        for pid in processes.list_session(self._process.pid):
            with contextlib.suppress(psutil.Error):
                yield ProcessRef.of(pid)

    async def _read_stderr(self) -> None:
        while self._process.stderr and (data := await self._process.stderr.read(4096)):
            self._stderr.append(data)


def _get_unprivileged_user() -> pwd.struct_passwd | None:
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else None
