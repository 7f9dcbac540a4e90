"""Playwright's driver, a Node.js process that starts when a job first needs it and exits when it is idle."""

import asyncio
import contextlib
import contextvars
import logging
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from playwright.async_api import Playwright, async_playwright

from apps.browser.failures import PLAYWRIGHT_LOST
from apps.core.failures import JobFailed
from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from apps.egress.tls.authority import GateAuthority

logger = logging.getLogger(__name__)

START_S = 30
IDLE_S = 60
PING_S = 5
CHECK_INTERVAL_S = 2
STOP_S = 2

_PID_POLL_S = 0.01
_NODE_LAUNCHER = Path(__file__).with_name("node.sh")


class PlaywrightDriver:
    """The driver of one browser's jobs. One that dies or freezes is replaced when the next job needs it."""

    def __init__(self, folder: Path, authority: GateAuthority) -> None:
        self.process: ProcessRef | None = None
        self.on_change: Callable[[], None] = lambda: None
        """Called when `process` changes."""
        self._folder = folder
        self._authority = authority
        self._is_closed = False
        self._users = 0
        self._used_at = 0.0
        self._started: asyncio.Future[Playwright | None] | None = None
        """The running driver, or None if it failed to start. Unset once it is being stopped."""
        self._supervisor: asyncio.Task[None] | None = None

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keep the driver running, and check that it responds, for as long as the block runs."""
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self._used_at = time.monotonic()

    async def get(self) -> Playwright:
        if self._has_died:
            self._request_stop()
        while self._started is None:
            if self._is_closed:
                raise JobFailed(PLAYWRIGHT_LOST)
            if self._supervisor and not self._supervisor.done():
                await asyncio.wait([self._supervisor])
            else:
                self._started = asyncio.get_running_loop().create_future()
                # With empty context variables, or its tasks would log under the ids of the job that started it.
                self._supervisor = asyncio.create_task(self._supervise(self._started), context=contextvars.Context())
        if not (playwright := await asyncio.shield(self._started)):
            raise JobFailed(PLAYWRIGHT_LOST)
        return playwright

    def is_running(self, playwright: Playwright) -> bool:
        """Return false once the driver that `get` returned has died, or has been told to exit."""
        started = self._started
        return bool(started and started.done() and started.result() is playwright) and not self._has_died

    async def close(self) -> None:
        """Stop the driver, and start no other."""
        self._is_closed = True
        await self.stop()

    async def stop(self) -> None:
        self._request_stop()
        if self._supervisor:
            await asyncio.wait([self._supervisor])

    async def stop_unless_in_use(self) -> None:
        if not self._users:
            await self.stop()

    @property
    def _has_died(self) -> bool:
        # asyncio reaps the process as it exits. Unlike psutil, signal 0 works while the worker has no free descriptor.
        try:
            if self.process:
                os.kill(self.process.pid, 0)
        except (ProcessLookupError, PermissionError):
            return True
        return False

    def _request_stop(self) -> None:
        if self._started and self._supervisor:
            self._supervisor.cancel()
            self._mark_stopping()

    def _mark_stopping(self) -> None:
        """Fail the jobs that wait for this driver to start, and make later ones wait for the next."""
        if self._started and not self._started.done():
            self._started.set_result(None)
        self._started = None

    async def _supervise(self, started: asyncio.Future[Playwright | None]) -> None:
        """Start the driver, and stop it once it is idle, dead or frozen."""
        spawning = asyncio.create_task(self._spawn())
        try:
            async with asyncio.timeout(START_S):
                # Shielded, because Playwright leaves its process running when its start is cancelled.
                starting = await asyncio.shield(spawning)
                playwright = await asyncio.shield(starting)
            started.set_result(playwright)
            await self._wait_until_idle_or_lost(playwright)
        except Exception:
            logger.exception("Playwright's driver did not start")
        finally:
            self._mark_stopping()
            with contextlib.suppress(OSError):  # `_spawn` failed before there was a process
                await self._end_process(await spawning)

    async def _wait_until_idle_or_lost(self, playwright: Playwright) -> None:
        missed = 0
        while self._users or time.monotonic() < self._used_at + IDLE_S:
            await asyncio.sleep(CHECK_INTERVAL_S)
            # Ping again even if the job has ended, or a frozen driver would stay and fail one short job after another.
            missed = missed + 1 if (self._users or missed) and not await ping(playwright) else 0
            if missed == 2 or self._has_died:
                logger.warning("Playwright's driver died or stopped answering. The next job starts another.")
                return

    async def _spawn(self) -> asyncio.Task[Playwright]:
        """Start the process, and return the task that waits for its first response.

        `process` is set before that response, so that the agent can kill a driver that freezes while it starts.
        """
        pid_file = self._folder / "driver.pid"
        pid_file.unlink(missing_ok=True)
        (self._folder / "gate-ca.pem").write_bytes(self._authority.build_ca_pem())
        variables = {
            "PLAYWRIGHT_NODEJS_PATH": str(_NODE_LAUNCHER),
            "LOADLINE_NODE": os.environ.get("PLAYWRIGHT_NODEJS_PATH", ""),
            "LOADLINE_DRIVER_FOLDER": str(self._folder),
        }
        deadline = time.monotonic() + START_S
        with _set_environment(variables):
            starting = asyncio.create_task(async_playwright().start())
            while not (self.process or starting.done()) and time.monotonic() < deadline:
                await asyncio.wait([starting], timeout=_PID_POLL_S)
                with contextlib.suppress(OSError, ValueError, psutil.NoSuchProcess):
                    self.process = ProcessRef.of(int(pid_file.read_text()))
                    self.on_change()
        return starting

    async def _end_process(self, starting: asyncio.Task[Playwright]) -> None:
        if starting.done():
            with contextlib.suppress(Exception):
                await asyncio.wait_for(asyncio.shield(starting.result().stop()), STOP_S)
        if self.process:
            await asyncio.to_thread(processes.kill, [self.process])
            self.process = None
            self.on_change()
        with contextlib.suppress(Exception):  # an unfinished start fails once its process is dead
            await asyncio.wait_for(starting, STOP_S)


async def ping(playwright: Playwright) -> bool:
    """Return true if the driver responds to a call that needs no browser."""
    with contextlib.suppress(Exception):  # the type of the error for a dead driver depends on Playwright's version
        async with asyncio.timeout(PING_S):
            await (await playwright.request.new_context()).dispose()
            return True
    return False


@contextlib.contextmanager
def _set_environment(variables: dict[str, str]) -> Iterator[None]:
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)
