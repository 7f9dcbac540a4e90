"""Decides whether a page crashed its own renderer, or the renderer was killed for another reason."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from apps.browser import failures
from apps.browser.cdp.connection import CdpSession
from apps.browser.cdp.context import BrowserContext
from apps.browser.chromium.memory_watchdog import VERDICT_S, MemoryWatchdog, SuspectKill
from apps.browser.chromium.service_crashes import ServiceTracker
from apps.core.failures import Failure

_POLL_S = 0.05
HOLD_S = 5
"""The longest that closing a context waits for the verdict on another context's `SuspectKill`."""


class CrashMonitor:
    def __init__(self, browser: CdpSession, memory: MemoryWatchdog) -> None:
        self._browser = browser
        self._memory = memory
        self.services = ServiceTracker(browser)
        self._killed: deque[tuple[str, SuspectKill | bool]] = deque(maxlen=200)
        """The id of each target whose process was killed, with the result of `MemoryWatchdog.blame`."""

    async def listen(self) -> None:
        self._browser.on("Target.targetCrashed", self._on_crashed)
        kinds = [{"type": "page"}, {"type": "iframe"}]
        await self._browser.send("Target.setDiscoverTargets", {"discover": True, "filter": kinds})

    def find_cause(self, context: BrowserContext) -> Failure | SuspectKill:
        """Return the cause of a crash in the context. A `SuspectKill` gets its verdict after that closes."""
        blames = [blame for target_id, blame in self._killed if target_id in context.crashed_target_ids]
        if blames and True not in blames:
            return next((blame for blame in blames if isinstance(blame, SuspectKill)), failures.RENDERER_KILLED)
        return failures.PAGE_CRASHED

    @contextlib.asynccontextmanager
    async def closing(self, own_kill: SuspectKill | None) -> AsyncIterator[None]:
        """Wrap the closing of a context, first waiting for the verdict on any pending `SuspectKill`.

        A close frees memory too, so in a busy browser every verdict would otherwise be inconclusive.
        """
        if (suspect_kill := self._memory.pending_kill) and own_kill is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HOLD_S):
                    while not suspect_kill.ended.is_set():
                        await asyncio.sleep(_POLL_S)
        with self._memory.closing(own_kill):
            yield

    def _on_crashed(self, event: dict[str, Any]) -> None:
        if event["status"] == "killed":
            self._killed.append((event["targetId"], self._memory.blame()))


async def wait_for_verdict(suspect_kill: SuspectKill) -> Failure:
    await asyncio.to_thread(suspect_kill.ended.wait, VERDICT_S)
    return failures.RENDERER_KILLED if suspect_kill.was_wrong or suspect_kill.is_inconclusive else failures.PAGE_CRASHED
