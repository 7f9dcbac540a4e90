"""Finds the frames that a step's `target` and `frame` may refer to."""

import math
import re
from collections.abc import Sequence
from functools import cache

from ada_url import URL, HostType
from playwright.async_api import Frame
from publicsuffixlist import PublicSuffixList

from apps.browser.automation.attachment import Window
from apps.browser.recorder.frame_sessions import open_frame_session
from apps.jobspec.recording import MAIN, RecordedStep
from apps.jobspec.recording_redaction import strip_query

_load_public_suffixes = cache(PublicSuffixList)


class TargetFrames:
    def __init__(self, first: Window, steps: Sequence[RecordedStep]) -> None:
        self._first = first
        self._targets = {step.target for step in steps} - {MAIN}
        self._bound: dict[str, dict[Frame, str]] = {}
        """The frames that each target has referred to, the latest last, with the URL that each had at first."""

    async def find(self, step: RecordedStep) -> dict[Frame, Frame]:
        """Map each frame in which the step may run to the frame that its `target` then refers to."""
        roots = {}
        for root in self._find_roots(step.target):
            if frame := await self._descend(root, step.frame):
                roots[frame] = root
        return roots

    def bind(self, target: str, root: Frame) -> None:
        bound = self._bound.setdefault(target, {})
        bound[root] = bound.pop(root, root.url)

    def latest(self, target: str) -> Frame | None:
        return next(reversed(self._bound.get(target, {})), None)

    def _find_roots(self, target: str) -> list[Frame]:
        main = self._first.page.main_frame
        if target == MAIN:
            return [main]
        frames = [frame for page in main.page.context.pages for frame in page.frames]
        if exact := [frame for frame in frames if frame.url == target]:
            return [frame for frame in exact if frame is not main] or exact
        free = [frame for frame in frames if not self._belongs_to_other_target(frame, target)]
        if known := [frame for frame in frames if frame in self._bound.get(target, {})]:
            # Frames that share a URL shared one in the recording too, and so have the same target.
            urls = {frame.url for frame in known}
            return known + [frame for frame in free if frame not in known and frame.url in urls]
        # A login or payment window has a new token in its URL each time.
        alike = {frame: fit for frame in free if (fit := score_url_match(frame.url, target)) >= 0}
        best = [frame for frame, fit in alike.items() if fit == max(alike.values())]
        return [frame for frame in best if frame is not main] or best

    def _belongs_to_other_target(self, frame: Frame, target: str) -> bool:
        """Return true if another target fits the frame better. A frame that has navigated may have a new target."""
        if (fit := score_url_match(frame.url, target)) < 0:
            return True
        return any(
            self._bound.get(other, {}).get(frame) == frame.url or score_url_match(frame.url, other) > fit
            for other in self._targets - {target}
        )

    async def _descend(self, frame: Frame, positions: list[int]) -> Frame | None:
        """Follow a step's frame positions. Recorder skips out-of-process frames, which are targets of their own."""
        for position in positions:
            attached = (child for child in frame.child_frames if not child.is_detached())
            children = [child for child in attached if not await self._is_out_of_process(child, frame)]
            if position >= len(children):
                return None
            frame = children[position]
        return frame

    async def _is_out_of_process(self, child: Frame, parent: Frame) -> bool:
        if session := await open_frame_session(child):
            self._first.tab.monitor.spawn(session.detach())
            return True
        if child.url.startswith("http"):
            return False
        # A cross-site frame that has not loaded, or was blocked, is still in its parent's process.
        source = await (await child.frame_element()).evaluate("iframe => iframe.src ?? ''")
        return source.startswith("http") and not is_same_site(source, _get_effective_url(parent))


def is_on_target_site(frame: Frame, target: str) -> bool:
    return frame.url == target or is_same_site(_get_effective_url(frame), frame.page.url if target == MAIN else target)


def score_url_match(url: str, target: str) -> float:
    """Count the query and fragment parts that two URLs share. Return -1 if they differ elsewhere."""
    if strip_query(url) != strip_query(target):
        return -1
    ours, theirs = (set(re.split("[?#&]", address)[1:]) for address in (url, target))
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
    """Return the frame's URL, or its parent's for a frame that the parent wrote, such as about:blank."""
    is_written = not frame.url or frame.url.startswith("about:")
    return _get_effective_url(frame.parent_frame) if is_written and frame.parent_frame else frame.url
