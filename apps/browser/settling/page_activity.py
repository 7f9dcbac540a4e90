"""Reads what the scripts of a document or a worker have pending, from the tracker that runs in each."""

import json
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from apps.browser.cdp.frame import Frame
from apps.browser.cdp.javascript import get_result
from apps.browser.cdp.target import Target

SHORT_TIMER_MS = 2000
"""A capture waits for a timer of up to this delay. A longer one is more often a redirect, a logout or a carousel."""
FAST_TIMER_MS = 250
"""A timer that repeats at least this often is taken for an animation."""
FORGET_TASKS = -1

_NEVER_MS = 1e9
_EVENT_NAMES = secrets.token_hex(8), secrets.token_hex(8)
"""Random, so that a page can neither listen to the tracker nor answer for it."""


def _read_script(name: str) -> str:
    """Return a script without its comment lines and indentation, which would be sent for every document."""
    lines = (line.strip() for line in Path(__file__).with_name(name).read_text().splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("//"))


TRACKER_SCRIPT = f"({_read_script('tracker.js')})(...{json.dumps([*_EVENT_NAMES, SHORT_TIMER_MS, FAST_TIMER_MS])})"
_READ_ACTIVITY = _read_script("read_activity.js")


@dataclass(frozen=True)
class PageActivity:
    """The state of one document or worker, or of several together. The counters start with each document."""

    task: str = ""
    """Names a browser API whose result a script is waiting for, such as IndexedDB."""
    has_animation_frame: bool = False
    has_fast_timer: bool = False
    has_observer: bool = False
    """A script has used an IntersectionObserver, a ResizeObserver or `matchMedia`."""
    has_read_stream: bool = False
    has_terminated_worker: bool = False
    timer_ms: float = _NEVER_MS
    """Until the next short timer that does not repeat."""
    repeat_ms: float = _NEVER_MS
    """Until the next short timer that repeats, other than a fast one."""
    any_timer_ms: float = _NEVER_MS
    """Until the next timer of any length, other than a fast one."""
    polled_urls: Sequence[str] = ()
    """The latest URLs that a repeating timer has requested."""
    beacon_urls: Sequence[str] = ()
    events: int = 0
    """Counts each callback and task as it is scheduled, and again as it runs."""
    messages: int = 0
    kinds: int = 0
    """Counts the different callbacks that have been scheduled."""
    mutations: int = 0
    """Counts the changes to the DOM since the first reading."""
    value_changes: int = 0
    """Those that set a number, a width or a height, as a counter or a growing bar does."""
    mutated_nodes: int = 0
    mutated_places: int = 0
    """Nodes are at the same place if they and their ancestors have the same names, as the rows of a table do."""
    content_size: int = 0
    """The characters and elements that those changes added, less those that they removed."""
    page_size: int = 0

    @classmethod
    def combine(cls, parts: Sequence[Self]) -> Self:
        return cls(
            task=next((part.task for part in parts if part.task), ""),
            **{name: merge(getattr(part, name) for part in parts) for merge, names in _MERGES for name in names},
        )

    @property
    def has_timer(self) -> bool:
        return self.timer_ms < _NEVER_MS

    @property
    def is_animating(self) -> bool:
        return self.has_animation_frame or self.has_fast_timer

    def may_run_within(self, ms: float) -> bool:
        """Return true if a script may run that soon. Nothing tells whether a message has been handled yet."""
        is_timer_due = min(self.timer_ms, self.repeat_ms, self.any_timer_ms) <= ms
        return bool(is_timer_due or self.task or self.is_animating or self.messages)

    def without_timers(self) -> Self:
        return replace(self, has_fast_timer=False, timer_ms=_NEVER_MS, repeat_ms=_NEVER_MS, any_timer_ms=_NEVER_MS)

    def without_timers_after(self, ms: float) -> Self:
        return self if self.timer_ms <= ms else replace(self, timer_ms=_NEVER_MS)

    def differs_from(self, earlier: Self) -> bool:
        return any(getattr(self, name) != getattr(earlier, name) for name in _COUNTERS)


_COUNTERS = (
    "events",
    "messages",
    "kinds",
    "mutations",
    "value_changes",
    "mutated_nodes",
    "mutated_places",
    "content_size",
    "page_size",
)
_TIMES = ("timer_ms", "repeat_ms", "any_timer_ms")
_MERGES: tuple[tuple[Callable[..., Any], tuple[str, ...]], ...] = (
    (any, ("has_animation_frame", "has_fast_timer", "has_observer", "has_read_stream", "has_terminated_worker")),
    (lambda lists: [url for urls in lists for url in urls], ("polled_urls", "beacon_urls")),
    (min, _TIMES),
    (sum, _COUNTERS),
)


async def read_activity(
    source: Frame | Target, query: int = 0, after_frame: bool = False, may_omit_paint: bool = False
) -> PageActivity:
    """Read a frame or a worker. `query` is a number of milliseconds to move its clocks forward, or `FORGET_TASKS`.

    With `may_omit_paint`, pending `requestAnimationFrame` callbacks run at once, in place of the next frame.
    """
    arguments = [*_EVENT_NAMES, query, after_frame, may_omit_paint]
    if isinstance(source, Frame):
        return PageActivity(**await source.call(_READ_ACTIVITY, *arguments))
    call = {
        "expression": f"({_READ_ACTIVITY})(...{json.dumps(arguments)})",
        "awaitPromise": True,
        "returnByValue": True,
    }
    return PageActivity(**get_result(await source.session.send("Runtime.evaluate", call))["value"])
