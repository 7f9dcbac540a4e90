"""Chooses among a step's alternative selectors. One look tries them all, so a dead one holds up no other."""

import asyncio
import contextlib
import json
import operator
import time
from typing import NamedTuple

from playwright.async_api import ElementHandle, Frame

from apps.browser.page.network_monitor import NetworkMonitor
from apps.browser.page.tab import Tab
from apps.browser.recorder import aria_selectors, scripts, selector_ranking
from apps.jobspec.recording import RecordedElementWait

CATCH_UP_S = 1
"""How long the better alternatives get to find something, once a worse one has."""
CATCH_UP_LOADING_S = 3
"""The same, while the page waits for an answer that it had asked for by then."""

_FRAME_S = 5
_MATCH_NOTHING = ":not(*)"
_COMPARISONS = {">=": operator.ge, "==": operator.eq, "<=": operator.le}
_CONTENT_TYPES = ("xhr", "fetch", "script")


class ElementMatch(NamedTuple):
    element: ElementHandle
    alternative: int
    misses: list[bool]
    """For each way to find an element, that it did not find this one. So the least is the best."""
    searched_at: float


class ElementSearch:
    """For one step's element. A selector by position often matches something on a page that is not ready yet."""

    def __init__(
        self, chains: list[list[str]], acts: bool, watch: NetworkMonitor, since: float, limit_s: float | None
    ) -> None:
        self._candidates = (
            selector_ranking.rank_for_action(chains) if acts else selector_ranking.list_as_recorded(chains)
        )
        self._acts = acts
        self._watch = watch
        self._since = since
        self._latest = time.monotonic() + limit_s / 2 if limit_s else float("inf")
        self._first_seen: float | None = None

    @property
    def uses_name_or_text(self) -> bool:
        return any(way.kind in ("name", "text") for way in self._candidates)

    async def find_in_frame(self, tab: Tab, frame: Frame) -> ElementMatch | None:
        began = time.monotonic()
        if not await bring_into_view(frame):
            return None
        chains = await _prepare_chains(tab, frame, [way.chain for way in self._candidates])
        best = await frame.evaluate_handle(scripts.FIND_BEST_MATCH, [chains, [way.kind for way in self._candidates]])
        try:
            count, misses = await best.evaluate("it => [it.count, it.misses]")
            if not count or (self._acts and count > 1 and misses[0]):
                return None
            element = (await best.get_property("element")).as_element()
            return (
                ElementMatch(element, self._candidates[misses.index(False)].alternative, misses, began)
                if element
                else None
            )
        finally:
            tab.watch.spawn(best.dispose())

    def pick_best(self, seen: dict[Frame, ElementMatch]) -> dict[Frame, ElementMatch]:
        """Of one look in each frame, what can be used by now."""
        if not seen:
            self._first_seen = None
            return {}
        first = min(seen.values(), key=lambda it: it.misses)
        if first.misses[0] and not self._has_waited(first.searched_at):
            return {}
        return {frame: it for frame, it in seen.items() if it.misses == first.misses}

    def _has_waited(self, look_began: float) -> bool:
        # Never at first sight: the element may have come between the questions for two alternatives.
        if (seen := self._first_seen) is None:
            self._first_seen = time.monotonic()
            return False
        is_loading = any(began <= seen for began in self._watch.pending(_CONTENT_TYPES, self._since).values())
        return look_began >= min(self._latest, seen + (CATCH_UP_LOADING_S if is_loading else CATCH_UP_S))


async def is_wait_satisfied(tab: Tab, frame: Frame, step: RecordedElementWait) -> bool:
    wanted = json.dumps({"properties": step.properties, "attributes": step.attributes})
    chains = await _prepare_chains(tab, frame, step.selectors)
    if not (answer := await frame.evaluate(scripts.COUNT_MATCHES, [chains, step.visible is not None, wanted])):
        return False
    count, all_fit = answer
    return bool(_COMPARISONS[step.operator](count, step.count) and all_fit) is (step.visible is not False)


async def _prepare_chains(tab: Tab, frame: Frame, chains: list[list[str]]) -> list[list[str] | None]:
    """The chains for a script to follow, with None for each one whose matches wait for it in the page."""
    named = {at: it for at, it in enumerate(chains) if any(part.startswith(aria_selectors.PREFIX) for part in it)}
    if named and not await bring_into_view(frame):
        return [[_MATCH_NOTHING] if at in named else chain for at, chain in enumerate(chains)]
    if named:
        # A frame that navigates meanwhile never answers. Nothing is then left, and the next look asks again.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FRAME_S if frame.parent_frame else None):
                await aria_selectors.store_matches(tab, frame, named)
    return [None if at in named else chain for at, chain in enumerate(chains)]


async def bring_into_view(frame: Frame) -> bool:
    """Chromium does not draw another site's frame while it is out of sight, nor build its accessibility tree."""
    if not frame.parent_frame:
        return True
    return await bring_into_view(frame.parent_frame) and await (await frame.frame_element()).evaluate(
        scripts.SCROLL_FRAME_INTO_VIEW
    )
