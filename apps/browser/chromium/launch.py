"""Launches, pings and closes one Chromium process with its Playwright driver."""

import asyncio
import contextlib
import json
import os
import pwd
import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Self

import psutil
from playwright.async_api import Browser, CDPSession, Playwright
from playwright.async_api import Error as PlaywrightError

from apps.browser.chromium import switches
from apps.browser.chromium.driver import Driver
from apps.browser.chromium.memory_watchdog import MemoryWatchdog
from apps.browser.chromium.renderer_crashes import CrashMonitor
from apps.browser.failures import best_effort
from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from apps.egress.gate import Gate
from apps.machine import sandbox

LAUNCH_S = 45
PING_S = 5
CLOSE_S = 5

_SHIM = Path(__file__).with_name("shim.sh")
_INHERITED_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "FONTCONFIG_FILE", "FONTCONFIG_PATH")


class LaunchFailed(Exception):
    pass


class Chromium:
    browser: Browser
    session: CDPSession
    """A CDP session with the browser target."""
    version: str
    crashes: CrashMonitor
    sandbox: sandbox.SandboxStatus

    def __init__(self, folder: Path, options: Sequence[str]) -> None:
        self._options = options
        self.processes: list[ProcessRef] = []
        """The driver, then the browser."""
        self.folder = folder
        self.jobs = 0
        """The number of jobs that are running in this browser."""
        self.gates: set[Gate] = set()
        """One for each context that may still be open. A gate's port stays bound, so that no other job inherits it."""
        self._driver = Driver(folder)
        self._memory: MemoryWatchdog | None = None

    @classmethod
    async def launch(cls, executable: Path, folder: Path, options: Sequence[str] = (), margin: float = 0.1) -> Self:
        """Start a browser. `margin` is the fraction of the host's memory that pages must leave free."""
        try:
            _prepare_folder(folder)
        except (OSError, KeyError) as error:
            raise LaunchFailed(f"The browser's folder cannot be prepared: {error}") from error
        chromium = cls(folder, options)
        try:
            async with asyncio.timeout(LAUNCH_S):
                await chromium._start(executable, margin)
        except BaseException as error:
            await chromium._kill()
            if isinstance(error, TimeoutError):
                raise LaunchFailed(f"{executable} did not start within {LAUNCH_S} s.") from error
            if isinstance(error, Exception):
                raise LaunchFailed(f"{executable} did not start: {_first_line(error)}") from error
            raise
        return chromium

    @property
    def connected(self) -> bool:
        """Return true while the driver and the browser are connected. Use `ping` to detect a frozen process."""
        return self._driver.connected and self.browser.is_connected()

    @property
    def dead(self) -> bool:
        return self.processes[-1].find() is None

    async def ping(self) -> bool:
        async with best_effort(PING_S):
            await self.session.send("Browser.getVersion")
            return True
        return False

    async def list_context_ids(self) -> set[str] | None:
        """Return the ids of the contexts that the browser has open, or None if it does not respond."""
        async with best_effort(PING_S):
            return set((await self.session.send("Target.getBrowserContexts"))["browserContextIds"])
        return None

    async def close(self) -> None:
        # List the processes first: once the browser has exited, its orphans are no longer its descendants.
        family = await asyncio.to_thread(processes.get_process_tree, self.processes)
        try:
            async with best_effort(CLOSE_S):
                await self.browser.close()
                await self._driver.stop()
        finally:
            await self._kill(*family)
        while self.gates:
            await self.gates.pop().close()

    async def _kill(self, *others: ProcessRef) -> None:
        if self._memory:
            self._memory.stop()
        driver = [self._driver.process] if self._driver.process else []
        await asyncio.to_thread(processes.kill, [*driver, *self.processes, *others])
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_S):
                await self._driver.stop()

    async def _start(self, executable: Path, margin: float) -> None:
        mode = sandbox.SandboxMode.from_environment()
        launch = partial(self._launch_browser, await self._driver.start())
        self.browser, problem = await sandbox.start(mode, executable, launch)
        self.version = self.browser.version
        self.session = await self.browser.new_browser_cdp_session()
        process_info = (await self.session.send("SystemInfo.getProcessInfo"))["processInfo"]
        (pid,) = (process["id"] for process in process_info if process["type"] == "browser")
        assert self._driver.process
        self.processes = [self._driver.process, ProcessRef.of(pid)]
        self.sandbox = sandbox.get_status(mode, problem, psutil.Process(pid).cmdline())
        self._memory = MemoryWatchdog(self.processes[-1], margin, lambda: self.jobs)
        self.crashes = CrashMonitor(self.session, self._memory)
        await self.crashes.listen()

    async def _launch_browser(self, playwright: Playwright, executable: Path, with_sandbox: bool) -> Browser:
        home = str(self.folder / "home")
        environment = {name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ}
        environment |= {"HOME": home, "TMPDIR": home, "LANG": "C.UTF-8"}
        environment |= {"SHIM_PYTHON": sys.executable, "SHIM_BROWSER": str(executable.absolute())}
        environment["SHIM_PREFERENCES"] = json.dumps(switches.PREFERENCES)
        if user := _get_unprivileged_user():
            environment["SHIM_USER"] = f"{user.pw_uid}:{user.pw_gid}"
        try:
            return await playwright.chromium.launch(
                executable_path=_SHIM,
                args=switches.build_command_line(self._options),
                env={**environment},
                chromium_sandbox=with_sandbox,
                downloads_path=self.folder / "downloads",
                handle_sigint=False,
                handle_sigterm=False,
                handle_sighup=False,
                timeout=0,
            )
        except PlaywrightError as error:
            raise sandbox.LaunchError(_extract_stderr(error), error.message) from error


def _get_unprivileged_user() -> pwd.struct_passwd | None:
    return pwd.getpwnam("nobody") if os.geteuid() == 0 else None


def _prepare_folder(folder: Path) -> None:
    """Create the folders. The browser may write only in subfolders, so it cannot swap what root reads or removes."""
    user = _get_unprivileged_user()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if folder.lstat().st_uid != os.geteuid():
        raise PermissionError(f"{folder} belongs to another user")
    folder.chmod(0o711 if user else 0o700)
    for name in ("home", "downloads"):
        (folder / name).mkdir(mode=0o700, exist_ok=True)
        if user:
            os.chown(folder / name, user.pw_uid, user.pw_gid)


def _extract_stderr(error: Exception) -> str:
    """Return the browser's last lines of stderr from Playwright's long error message."""
    lines = list(dict.fromkeys(re.findall(r"\[pid=\d+\]\[err\] (.+)", str(error))))
    return " ".join(lines[-3:])[:600] or _first_line(error)


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0]
