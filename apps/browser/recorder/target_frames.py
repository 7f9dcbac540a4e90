"""Finds the frames that a step's `target` and `frame` may mean."""

import math
import re
from collections.abc import Sequence
from functools import cache

from ada_url import URL, HostType
from playwright.async_api import Error as PlaywrightError
from playwright.async_api import Frame
from publicsuffixlist import PublicSuffixList

from apps.browser.page.tab import Tab
from apps.jobspec.recording import MAIN, RecordedStep
from apps.jobspec.recording_redaction import strip_query


class TargetFrames:
    def __init__(self, first: Tab, steps: Sequence[RecordedStep]) -> None:
        self._first = first
        self._targets = {step.target for step in steps} - {MAIN}
        self._bound: dict[str, dict[Frame, str]] = {}
        """The frames that each target has meant, the latest last, with the URL that each had at first."""

    async def find(self, step: RecordedStep) -> dict[Frame, Frame]:
        """Each frame in which the step may happen, with the one that its `target` then means."""
        found = {}
        for root in self._find_roots(step.target):
            if frame := await self._descend(root, step.frame):
                found[frame] = root
        return found

    def bind(self, target: str, root: Frame) -> None:
        bound = self._bound.setdefault(target, {})
        bound[root] = bound.pop(root, root.url)

    def latest(self, target: str) -> Frame | None:
        return next(reversed(self._bound.get(target, {})), None)

    def _find_roots(self, target: str) -> list[Frame]:
        main = self._first.page.main_frame
        if target == MAIN:
            return [main]
        frames = [it for page in main.page.context.pages for it in page.frames]
        if exact := [it for it in frames if it.url == target]:
            return [it for it in exact if it is not main] or exact
        free = [it for it in frames if not self._belongs_to_other_target(it, target)]
        if known := [it for it in frames if it in self._bound.get(target, {})]:
            # Frames that have one URL had one in the recording too, and so have one target.
            return [*known, *(it for it in free if it not in known and it.url in {its.url for its in known})]
        # A login's or a payment's window has a new token in its URL each time.
        alike = {it: fit for it in free if (fit := score_url_match(it.url, target)) >= 0}
        best = [it for it, fit in alike.items() if fit == max(alike.values())]
        return [it for it in best if it is not main] or best

    def _belongs_to_other_target(self, frame: Frame, target: str) -> bool:
        """A frame that has gone to another URL since may have another target by now."""
        if (fit := score_url_match(frame.url, target)) < 0:
            return True
        return any(
            self._bound.get(other, {}).get(frame) == frame.url or score_url_match(frame.url, other) > fit
            for other in self._targets - {target}
        )

    async def _descend(self, frame: Frame, positions: list[int]) -> Frame | None:
        """Recorder counts only the frames in their parent's process. Any other is a target of its own."""
        for at in positions:
            own = [
                it for it in frame.child_frames if not it.is_detached() and not await self._is_out_of_process(it, frame)
            ]
            if at >= len(own):
                return None
            frame = own[at]
        return frame

    async def _is_out_of_process(self, child: Frame, parent: Frame) -> bool:
        try:
            session = await child.page.context.new_cdp_session(child)
        except PlaywrightError:  # only a frame in another process has a session
            if child.url.startswith("http"):
                return False
            # Another site's frame that is still to load, or was refused, has not left the process.
            source = await (await child.frame_element()).evaluate("it => it.src ?? ''")
            return source.startswith("http") and not is_same_site(source, _get_effective_url(parent))
        self._first.watch.spawn(session.detach())
        return True


def is_on_target_site(frame: Frame, target: str) -> bool:
    return frame.url == target or is_same_site(_get_effective_url(frame), frame.page.url if target == MAIN else target)


def score_url_match(url: str, target: str) -> float:
    """How many parts of the query and the fragment the two share. Negative if they differ in more than those."""
    if strip_query(url) != strip_query(target):
        return -1
    ours, theirs = (set(re.split("[?#&]", it)[1:]) for it in (url, target))
    return math.inf if url == target else len(ours & theirs)


def is_same_site(one: str, other: str) -> bool:
    return one == other or _get_site(one) == _get_site(other)


def _get_site(address: str) -> str:
    try:
        url = URL(address.removeprefix("blob:"))
    except ValueError:
        return address
    if not url.hostname:
        return address
    domain = _load_public_suffixes().privatesuffix(url.hostname) if url.host_type == HostType.DEFAULT else None
    return f"{url.protocol}//{domain or url.hostname}"


def _get_effective_url(frame: Frame) -> str:
    """A frame that its parent wrote is of its parent's site."""
    is_written = not frame.url or frame.url.startswith("about:")
    return _get_effective_url(frame.parent_frame) if is_written and frame.parent_frame else frame.url


@cache
def _load_public_suffixes() -> PublicSuffixList:
    return PublicSuffixList()
