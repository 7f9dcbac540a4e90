"""Launches, pings and closes one Chromium, with the relay and the Playwright driver that serve its jobs."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import psutil

from apps.browser.cdp.browser import Browser
from apps.browser.chromium import switches
from apps.browser.chromium.memory_watchdog import MemoryWatchdog
from apps.browser.chromium.playwright_driver import PlaywrightDriver
from apps.browser.chromium.process import BrowserProcess, prepare_folder
from apps.browser.chromium.renderer_crashes import CrashMonitor
from apps.browser.failures import BrowserError, best_effort
from apps.browser.relay.server import RelayServer
from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from apps.egress.gate import Gate
from apps.egress.tls.authority import GateAuthority
from apps.machine import sandbox

LAUNCH_S = 45
PING_S = 5
CLOSE_S = 5


class LaunchFailed(Exception):
    pass


class Chromium:
    browser: Browser
    process: ProcessRef
    crashes: CrashMonitor
    sandbox: sandbox.SandboxStatus

    def __init__(self, folder: Path, options: Sequence[str]) -> None:
        self.folder = folder
        self.jobs = 0
        """The number of jobs that are running in this browser."""
        self.gates: set[Gate] = set()
        """One for each context that may still be open. A gate's port stays bound, so that no other job inherits it."""
        self.relay = RelayServer()
        self.authority = GateAuthority()
        self.driver = PlaywrightDriver(folder, self.authority)
        self._options = options
        self._child: BrowserProcess | None = None
        self._memory: MemoryWatchdog | None = None

    @classmethod
    async def launch(cls, executable: Path, folder: Path, options: Sequence[str] = (), margin: float = 0.1) -> Self:
        """Start a browser. `margin` is the fraction of the host's memory that pages must leave free."""
        try:
            prepare_folder(folder)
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
                raise LaunchFailed(f"{executable} did not start: {error}") from error
            raise
        return chromium

    @property
    def processes(self) -> list[ProcessRef]:
        """Return Playwright's driver while it runs, and then the browser."""
        return [self.driver.process, self.process] if self.driver.process else [self.process]

    @property
    def connected(self) -> bool:
        """Return true while the browser's pipe is open. Use `ping` to detect a frozen process."""
        return self.browser.session.connection.is_open

    @property
    def dead(self) -> bool:
        return self.process.find() is None

    async def ping(self) -> bool:
        async with best_effort(PING_S):
            await self.browser.session.send("Browser.getVersion")
            return True
        return False

    async def list_context_ids(self) -> set[str] | None:
        """Return the ids of the contexts that the browser has open, or None if it does not respond."""
        async with best_effort(PING_S):
            return set((await self.browser.session.send("Target.getBrowserContexts"))["browserContextIds"])
        return None

    async def close(self) -> None:
        # List the processes first: once the browser has exited, its orphans are no longer its descendants.
        family = await asyncio.to_thread(processes.get_process_tree, self.processes)
        try:
            self.relay.close()
            self.browser.session.post("Browser.close")
            async with best_effort(CLOSE_S):
                await asyncio.gather(self.driver.close(), *([self._child.wait()] if self._child else []))
        finally:
            await self._kill(*family)
        while self.gates:
            await self.gates.pop().close()

    async def _kill(self, *others: ProcessRef) -> None:
        if self._memory:
            self._memory.stop()
        if self._child:
            await self._child.kill(*others)

    async def _start(self, executable: Path, margin: float) -> None:
        mode = sandbox.SandboxMode.from_environment()
        self.browser, problem = await sandbox.start(mode, executable, self._launch_browser)
        # A wrapper script may have started the browser as a child of its own.
        process_info = (await self.browser.session.send("SystemInfo.getProcessInfo"))["processInfo"]
        (pid,) = (process["id"] for process in process_info if process["type"] == "browser")
        self.process = ProcessRef.of(pid)
        self.sandbox = sandbox.get_status(mode, problem, psutil.Process(pid).cmdline())
        self._memory = MemoryWatchdog(self.process, margin, lambda: self.jobs)
        self.crashes = CrashMonitor(self.browser.session, self._memory)
        await self.crashes.listen()

    async def _launch_browser(self, executable: Path, with_sandbox: bool) -> Browser:
        profile = self.folder / "profile"
        arguments = switches.build_command_line(self._options, profile, with_sandbox, self.authority.key_hash)
        self._child = child = await BrowserProcess.start(executable, self.folder, arguments)
        try:
            return await Browser.connect(child.connection.root, self.folder / "downloads")
        except BrowserError as error:
            launch_error = await child.build_launch_error(error)
            await child.kill()
            raise launch_error from error
