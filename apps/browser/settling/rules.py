"""Decides, from successive readings of a page, whether it has settled.

What will end, such as a request or a timer that runs once, is waited for. What may go on for ever, such as an
animation, polling or an open stream, is given `REST_S` from the last time that it brought something new.
"""

import math
from collections import deque
from dataclasses import dataclass

from apps.browser.settling.data_requests import NetworkActivity
from apps.browser.settling.page_activity import PageActivity

REST_S = 1.2
"""A little over a second, so that it includes an animation of one second and the first run of such an interval."""
ANIMATION_S = 2.7
"""How long a counter, or an animation that uses `requestAnimationFrame`, may run. Carousels often move on after 3 s."""
GROWTH_S = 3
"""How long a script may keep adding content, once the last new response has arrived."""
PLACEHOLDER_S = 5
"""How long a page may keep saying that it is loading, once the last new response has arrived."""

_COUNTER_CHANGES_PER_S = 15
"""A value that changes more slowly is taken for a clock."""
_SKIP_MS = 150
"""For each frame. Libraries treat a much longer frame as a pause, and leave it out of their animations."""
_GROWTH_WINDOW_S = 0.8
_GROWTH_READINGS = 3
"""Content is growing if it was larger than ever in this many readings within the window."""
_SLOW_READING_S = 0.06
_MAX_SLOWDOWN = 3


@dataclass(frozen=True)
class Reading:
    page: PageActivity
    network: NetworkActivity
    busy: tuple[str, ...] = ()
    """Names the frames and workers that have not responded yet."""

    @property
    def unfinished(self) -> list[str]:
        """Name the work that is expected to end."""
        page, network = self.page, self.network
        names = [f"the request for {url}" for url in network.awaited] + list(self.busy)
        if page.task:
            names += [f"the request for {url}" for url in network.streams] if "response" in page.task else []
            names = names or [page.task]
        return names + (["a timer"] if page.has_timer else [])

    @property
    def may_receive_data(self) -> bool:
        return bool(self.network.streams or self.network.has_polled)

    @property
    def may_replace_placeholder(self) -> bool:
        return self.may_receive_data or self.page.any_timer_ms < PLACEHOLDER_S * 1000

    def differs_from(self, earlier: "Reading") -> bool:
        return self.page.differs_from(earlier.page) or self.network.events != earlier.network.events


@dataclass(frozen=True, eq=False)
class Verdict:
    is_waiting: bool
    pending: tuple[str, ...] = ()
    """What may be missing from a capture that is taken now."""
    skip_ms: int = 0
    """How far to move the page's clocks forward with the next reading."""


SETTLED = Verdict(False)
ONE_MORE_FRAME = Verdict(True)
"""Nothing is pending, but the page may not have reacted yet to what has just ended."""
_RESTING = Verdict(True)


class SettlingRules:
    """Follows one document through one capture."""

    def __init__(self, waits_for_animations: bool = True, may_skip_time: bool = False) -> None:
        self.new_content_count = 0
        """Rises whenever the page has done something that it had not done before."""
        self._waits_for_animations = waits_for_animations
        self._may_skip_time = may_skip_time
        self._previous: Reading | None = None
        self._was_animating = self._is_resuming = False
        self._now = self._content_at = self._animation_at = self._skipped_s = 0.0
        self._grew_at = deque([-math.inf], maxlen=_GROWTH_READINGS)
        self._largest_size = self._earlier_value_changes = 0

    def decide(self, reading: Reading, elapsed_s: float) -> Verdict:
        """`elapsed_s` is since the previous reading. A long time counts less, since the page is then slow too."""
        self._now += max(min(elapsed_s, _SLOW_READING_S), elapsed_s / _MAX_SLOWDOWN)
        previous, self._previous = self._previous, reading
        self._record_progress(reading, previous or reading)
        if unfinished := reading.unfinished:
            return Verdict(True, tuple(unfinished))
        if verdict := self._wait_for_animation(reading) or self._wait_for_repeats(reading):
            return verdict
        if previous.unfinished if previous else reading.page.events + reading.page.messages:
            return ONE_MORE_FRAME
        return self._wait_for_growth(reading) or SETTLED

    def resume(self) -> None:
        """Begin another wait. The capture may have scrolled meanwhile, and so started animations of other elements."""
        self._is_resuming = True

    def decide_on_placeholder(self, placeholder: str) -> Verdict:
        """Wait longer for a page that has otherwise settled, and says that it is still loading."""
        return Verdict(self._now < self._content_at + PLACEHOLDER_S, (f"content to replace {placeholder}",))

    def _record_progress(self, reading: Reading, previous: Reading) -> None:
        page, earlier = reading.page, previous.page
        has_new_change = page.mutated_places > earlier.mutated_places
        has_new_data = reading.network.first_responses > previous.network.first_responses
        if has_new_data or (has_new_change and reading.may_receive_data):
            self._content_at = self._now
        was_waiting = bool(previous.network.awaited or previous.busy) or earlier.has_timer
        is_new = has_new_data or has_new_change or was_waiting or page.kinds > earlier.kinds
        self.new_content_count += is_new
        is_animating = page.is_animating or reading.differs_from(previous)
        has_moved_others = self._is_resuming and page.mutated_nodes > earlier.mutated_nodes
        if is_new or has_moved_others or (is_animating and not self._was_animating):
            self._animation_at, self._skipped_s, self._earlier_value_changes = self._now, 0, page.value_changes
        self._was_animating, self._is_resuming = is_animating, False
        if page.content_size > self._largest_size:
            self._largest_size = page.content_size
            self._grew_at.append(self._now)

    def _wait_for_animation(self, reading: Reading) -> Verdict | None:
        """Wait while the page keeps changing, or has asked for a frame or a fast timer."""
        age_s, has_frames = self._now - self._animation_at, reading.page.has_animation_frame
        if not self._was_animating or (not self._waits_for_animations and age_s > _SLOW_READING_S):
            return None
        if has_frames and self._may_skip_time and self._waits_for_animations and self._skipped_s < ANIMATION_S - REST_S:
            self._skipped_s += _SKIP_MS / 1000
            return Verdict(True, ("an animation",), _SKIP_MS)
        # A counter often counts its own steps, and then moving the clock does not advance it.
        is_counting = reading.page.value_changes - self._earlier_value_changes > age_s * _COUNTER_CHANGES_PER_S
        is_running = age_s < (ANIMATION_S if is_counting else REST_S)
        is_running |= has_frames and age_s + self._skipped_s < ANIMATION_S
        return Verdict(True, ("an animation",)) if is_running else None

    def _wait_for_repeats(self, reading: Reading) -> Verdict | None:
        left_s, network = self._content_at + REST_S - self._now, reading.network
        is_waiting = left_s > 0 and bool(network.streams or network.polling or reading.page.repeat_ms < left_s * 1000)
        return _RESTING if is_waiting else None

    def _wait_for_growth(self, reading: Reading) -> Verdict | None:
        """Wait longer for a script that types text or adds rows, since that usually has an end."""
        is_growing = self._grew_at[0] > self._now - _GROWTH_WINDOW_S and self._waits_for_animations
        if is_growing and (reading.page.is_animating or reading.network.streams):
            return Verdict(self._now < self._content_at + GROWTH_S, ("a script that keeps adding content",))
        return None
