"""Tells a page that brought its renderer down from one whose renderer was taken from it."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from playwright.async_api import CDPSession
from playwright.async_api import Error as PlaywrightError

from apps.browser import failures
from apps.browser.chromium.memory_watchdog import VERDICT_S, MemoryWatchdog, SuspectKill
from apps.browser.chromium.service_crashes import ServiceTracker
from apps.core.failures import Failure

_LIST_TARGETS_S = 2
_POLL_S = 0.05
HOLD_S = 5
"""The longest that the close of a context waits for a trial of another."""


class CrashMonitor:
    def __init__(self, browser: CDPSession, memory: MemoryWatchdog) -> None:
        self._browser = browser
        self._memory = memory
        self.services = ServiceTracker(browser)
        self._killed: deque[tuple[str, SuspectKill | bool]] = deque(maxlen=200)
        """Each target whose process was killed, with what the memory watch knew of that."""

    async def listen(self) -> None:
        self._browser.on("Target.targetCrashed", self._on_crashed)
        kinds = [{"type": "page"}, {"type": "iframe"}]
        await self._browser.send("Target.setDiscoverTargets", {"discover": True, "filter": kinds})

    async def find_cause(self, page: CDPSession) -> Failure | SuspectKill:
        """Of a crash in the page's context. A trial has its verdict only after that context has closed."""
        with contextlib.suppress(PlaywrightError, TimeoutError):
            async with asyncio.timeout(_LIST_TARGETS_S):
                own = {
                    target["targetId"] for target in await list_context_targets(page, self._browser, "page", "iframe")
                }
            blames = [blame for target, blame in self._killed if target in own]
            if blames and True not in blames:
                return next((it for it in blames if isinstance(it, SuspectKill)), failures.RENDERER_KILLED)
        return failures.PAGE_CRASHED

    @contextlib.asynccontextmanager
    async def closing(self, own: SuspectKill | None) -> AsyncIterator[None]:
        """Another context's close spoils a trial. In a busy browser every trial would be spoilt, if none waited."""
        if (trial := self._memory.pending_kill) and own is None:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HOLD_S):
                    while not trial.ended.is_set():
                        await asyncio.sleep(_POLL_S)
        with self._memory.closing(own):
            yield

    def _on_crashed(self, event: dict[str, Any]) -> None:
        if event["status"] == "killed":
            self._killed.append((event["targetId"], self._memory.blame()))


async def wait_for_verdict(trial: SuspectKill) -> Failure:
    await asyncio.to_thread(trial.ended.wait, VERDICT_S)
    return failures.RENDERER_KILLED if trial.was_wrong or trial.is_inconclusive else failures.PAGE_CRASHED


async def list_context_targets(page: CDPSession, browser: CDPSession, *kinds: str) -> list[dict[str, Any]]:
    """Those of the page's context, as the browser itself lists them."""
    own = (await page.send("Target.getTargetInfo"))["targetInfo"]["browserContextId"]
    listed = await browser.send("Target.getTargets", {"filter": [{"type": kind} for kind in kinds]})
    return [target for target in listed["targetInfos"] if target["browserContextId"] == own]
