"""Finds a step's element among its alternative selectors. Each poll tries them all, so a stale one delays no other."""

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
from apps.jobspec.recording import RecordedChange, RecordedElementWait, RecordedStep

CATCH_UP_S = 1
"""How long the better alternatives get to match, once a worse one has."""
CATCH_UP_LOADING_S = 3
"""The same, while a request that had begun by then is still in flight."""

_FRAME_S = 5
_MATCH_NOTHING = ":not(*)"
_COMPARISONS = {">=": operator.ge, "==": operator.eq, "<=": operator.le}
_CONTENT_TYPES = ("xhr", "fetch", "script")


class ElementMatch(NamedTuple):
    element: ElementHandle
    alternative: int
    misses: list[bool]
    """For each candidate selector, true if it did not match this element. The list that sorts first is the best."""
    searched_at: float


class ElementSearch:
    """Finds one step's element. It waits for better selectors, since a positional one often matches too early."""

    def __init__(self, step: RecordedStep, monitor: NetworkMonitor, since: float, limit_s: float | None) -> None:
        self.needs_file_input = isinstance(step, RecordedChange) and step.file_name is not None
        """Only a file input matches, and it may be hidden."""
        rank = selector_ranking.rank_for_action if step.acts else selector_ranking.list_as_recorded
        self._candidates = rank(getattr(step, "selectors", []))
        self._acts = step.acts
        self._monitor = monitor
        self._since = since
        self._latest = time.monotonic() + limit_s / 2 if limit_s else float("inf")
        self._first_seen: float | None = None

    @property
    def uses_name_or_text(self) -> bool:
        return any(candidate.kind in ("name", "text") for candidate in self._candidates)

    async def find_in_frame(self, tab: Tab, frame: Frame) -> ElementMatch | None:
        began = time.monotonic()
        if not await bring_into_view(frame):
            return None
        chains = await _prepare_chains(tab, frame, [candidate.chain for candidate in self._candidates])
        kinds = [candidate.kind for candidate in self._candidates]
        best = await frame.evaluate_handle(scripts.FIND_BEST_MATCH, [chains, kinds, self.needs_file_input])
        if element := best.as_element():
            return ElementMatch(element, self._candidates[0].alternative, [False] * len(chains), began)
        try:
            count, misses = await best.evaluate("best => [best.count, best.misses]")
            if not count:
                return None
            alternative = self._candidates[misses.index(False)].alternative
            if self._acts and count > 1 and alternative > 0:
                return None
            if not (element := (await best.get_property("element")).as_element()):
                return None
            return ElementMatch(element, alternative, misses, began)
        finally:
            tab.monitor.spawn(best.dispose())

    def pick_best(self, matches: dict[Frame, ElementMatch]) -> dict[Frame, ElementMatch]:
        """Return the best of the frames' matches, or none while a better selector may still match."""
        if not matches:
            self._first_seen = None
            return {}
        first = min(matches.values(), key=lambda match: match.misses)
        if first.misses[0] and not self._has_waited(first.searched_at):
            return {}
        return {frame: match for frame, match in matches.items() if match.misses == first.misses}

    def _has_waited(self, searched_at: float) -> bool:
        # Never accept the first match at once: the element may have appeared between the queries for two alternatives.
        if (first_seen := self._first_seen) is None:
            self._first_seen = time.monotonic()
            return False
        is_loading = any(request.began <= first_seen for request in self._monitor.pending(_CONTENT_TYPES, self._since))
        return searched_at >= min(self._latest, first_seen + (CATCH_UP_LOADING_S if is_loading else CATCH_UP_S))


async def is_wait_satisfied(tab: Tab, frame: Frame, step: RecordedElementWait) -> bool:
    expected = json.dumps({"properties": step.properties, "attributes": step.attributes})
    chains = await _prepare_chains(tab, frame, step.selectors)
    if not (result := await frame.evaluate(scripts.COUNT_MATCHES, [chains, step.visible is not None, expected])):
        return False
    count, all_fit = result
    return bool(_COMPARISONS[step.operator](count, step.count) and all_fit) is (step.visible is not False)


async def _prepare_chains(tab: Tab, frame: Frame, chains: list[list[str]]) -> list[list[str] | None]:
    """Resolve the `aria/` chains. Return all chains, with None for each one whose matches are stored in the page."""
    aria = {index: chain for index, chain in enumerate(chains) if any(map(aria_selectors.is_aria, chain))}
    if aria and not await bring_into_view(frame):
        return [[_MATCH_NOTHING] if index in aria else chain for index, chain in enumerate(chains)]
    if aria:
        # A frame that navigates meanwhile never responds. Nothing is stored then, and the next poll tries again.
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FRAME_S if frame.parent_frame else None):
                await aria_selectors.store_matches(tab, frame, aria)
    return [None if index in aria else chain for index, chain in enumerate(chains)]


async def bring_into_view(frame: Frame) -> bool:
    """Scroll a frame into view. Out of view, a cross-site frame is not rendered and has no accessibility tree."""
    if not frame.parent_frame:
        return True
    if not await bring_into_view(frame.parent_frame):
        return False
    return bool(await (await frame.frame_element()).evaluate(scripts.SCROLL_FRAME_INTO_VIEW))
