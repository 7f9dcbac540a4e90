"""Watches a browser's processes, and ends the page that takes too much memory.

Chromium limits only the JavaScript heap. Under an rlimit an allocation would throw, and the page go on half drawn.
"""

import contextlib
import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import psutil

from apps.core.system import background
from apps.core.system.processes import ProcessRef
from apps.jobspec.attempt import MB
from apps.machine.resources import read_resources

MAX_RENDERER_BYTES = 2048 * MB
MAX_SHARED_BYTES = 1536 * MB
"""For the processes that all pages use: they hold blobs, WebGL's textures and storage."""
SHARED_BYTES_PER_JOB = 128 * MB
"""They may hold this much more for each job after the first."""
HEAVY_BYTES = 512 * MB
"""This much is too much once the host has lost its margin."""
VERDICT_S = 10

_NOTABLE_BYTES = 256 * MB
_CAPTURE_BYTES = 300 * MB
_SAMPLE_S = 0.25
_FAST_SAMPLE_S = 0.05
_CRASH_EVENT_S = 8
"""The longest that a job takes to hear that its renderer has died."""
_SETTLE_S = 1
_ACTIVE_S = 3
_MAX_WRONG_KILLS = 3
_GROWTH_BYTES = 64 * MB
_GROWTH_S = 2
"""A renderer is still growing if it has taken another `_SPURT_BYTES` within this time."""

_captures: set[object] = set()


@contextlib.contextmanager
def large_capture() -> Iterator[None]:
    """Meanwhile the shared processes hold copies of a picture, which is no page's fault."""
    _captures.add(token := object())
    try:
        yield
    finally:
        _captures.discard(token)


@dataclass
class _BrowserProcess:
    process: psutil.Process
    is_renderer: bool = False
    resident: int = 0
    private: int = 0
    wakes: int = 0
    woke_at: float = 0
    attributed_bytes: int = 0
    """By how much the shared processes grew while it was active."""
    mark: int = 0
    grew_at: float = -math.inf
    is_killed: bool = False

    def note(self, resident: int, private: int) -> None:
        self.resident, self.private, self.mark = resident, private, min(self.mark, resident)
        if resident > self.mark + _GROWTH_BYTES:
            self.mark, self.grew_at = resident, time.monotonic()

    @property
    def is_growing(self) -> bool:
        return time.monotonic() < self.grew_at + _GROWTH_S


@dataclass
class SuspectKill:
    """A renderer was killed for what the shared processes hold. Chromium does not say whose that is."""

    at: float
    held: int
    ended: threading.Event = field(default_factory=threading.Event)
    was_wrong: bool = False
    is_inconclusive: bool = False
    """Another context closed meanwhile, so memory that comes back may have been its own."""


@dataclass
class _Death:
    blame: SuspectKill | bool
    report_until: float
    is_reported: bool = False


class MemoryWatchdog:
    """It has a thread of its own, since a page can take a gigabyte while the loop is busy."""

    def __init__(self, browser: ProcessRef, margin: float, jobs: Callable[[], int]) -> None:
        self._browser = browser
        self._margin = margin
        self._jobs = jobs
        self._processes: dict[int, _BrowserProcess] = {}
        self._heavy_bytes = min(HEAVY_BYTES, read_resources().memory_bytes // 4)
        self._shared = 0
        self._suspect_kill: SuspectKill | None = None
        self._wrong_kills = 0
        self._no_suspect_kill_before = 0.0
        self._deaths: deque[_Death] = deque(maxlen=20)
        self._closing = 0
        self._closed_at = self._grew_at = -math.inf
        self._stopped = threading.Event()
        background.start_thread("memory", self._watch)

    def stop(self) -> None:
        self._stopped.set()

    @property
    def pending_kill(self) -> SuspectKill | None:
        return trial if (trial := self._suspect_kill) and not trial.ended.is_set() else None

    @contextlib.contextmanager
    def closing(self, own: SuspectKill | None) -> Iterator[None]:
        """Around the close of a context, which ends renderers and frees memory. `own` is the trial that it is under."""
        self._closing += 1
        if (trial := self.pending_kill) and trial is not own:
            trial.is_inconclusive = True
        try:
            yield
        finally:
            self._closed_at = time.monotonic()
            self._closing -= 1

    def blame(self) -> SuspectKill | bool:
        """For a renderer just killed: its trial, or whether it brought that on itself, by our hand or the kernel's."""
        now = time.monotonic()
        recent = [it for it in list(self._deaths) if now < it.report_until]
        # Chromium does not say which process died, but tells of deaths in their order, once for each frame.
        if death := next((it for it in recent if not it.is_reported), None):
            death.is_reported, death.report_until = True, now + _SETTLE_S
            return death.blame
        if recent:
            return recent[-1].blame
        return any(self._is_to_blame_if_dead(it) and _has_died(it) for it in list(self._processes.values()))

    def _is_to_blame_if_dead(self, member: _BrowserProcess) -> bool:
        """Of an end that is not our doing."""
        is_heavy = member.is_renderer and member.resident > self._heavy_bytes
        return is_heavy and member.is_growing and not member.is_killed and not self._follows_close()

    def _follows_close(self) -> bool:
        return self._closing > 0 or time.monotonic() < self._closed_at + _SETTLE_S

    def _kill_renderer(self, member: _BrowserProcess, blame: SuspectKill | bool) -> None:
        self._deaths.append(_Death(blame, time.monotonic() + _CRASH_EVENT_S))
        member.is_killed = True
        _kill(member.process)

    def _watch(self) -> None:
        pause = _SAMPLE_S
        while not self._stopped.wait(pause):
            pause = _SAMPLE_S
            if self._jobs():
                self._sample()
                self._enforce_limits()
                if any(it.private > _NOTABLE_BYTES for it in self._processes.values()):
                    pause = _FAST_SAMPLE_S

    def _sample(self) -> None:
        members = {}
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                # The browser leads a session. Finding its descendants would read a file of every process.
                if os.getsid(pid) == self._browser.pid:
                    member = self._processes.get(pid) or _BrowserProcess(psutil.Process(pid))
                    if (memory := member.process.memory_info()).rss:
                        member.note(memory.rss, memory.rss - getattr(memory, "shared", 0))
                        members[pid] = member
                        if member.resident > _NOTABLE_BYTES:
                            _classify(member)
        for pid, member in self._processes.items():
            if pid not in members and self._is_to_blame_if_dead(member):
                self._deaths.append(_Death(True, time.monotonic() + _CRASH_EVENT_S))
        self._processes = members
        before = self._shared
        self._shared = sum(it.private for it in members.values() if not it.is_renderer and it.private > _NOTABLE_BYTES)
        if self._shared > before + MB:
            self._grew_at = time.monotonic()
        if self._shared or before:
            self._attribute_growth(self._shared - before)

    def _attribute_growth(self, growth: int) -> None:
        for member in self._processes.values():
            with contextlib.suppress(psutil.Error):
                _classify(member)
                # Neither an idle page nor a spinning one ever waits for an answer.
                wakes, member.wakes = member.wakes, member.process.num_ctx_switches().voluntary
                if member.wakes > wakes:
                    member.woke_at = time.monotonic()
                if growth < 0 or time.monotonic() < member.woke_at + _ACTIVE_S:
                    member.attributed_bytes = max(0, member.attributed_bytes + growth)

    def _enforce_limits(self) -> None:
        if trial := self.pending_kill:
            self._verify_kill(trial)
        renderers = [it for it in self._processes.values() if it.is_renderer and not it.is_killed]
        largest = max((it.resident for it in renderers), default=0)
        shared = self._shared - len(_captures) * _CAPTURE_BYTES
        if not renderers or max(largest, shared) <= self._heavy_bytes:
            return
        host = read_resources()
        lack = host.memory_bytes * self._margin - host.memory_available_bytes
        allowed = 2 * self._heavy_bytes if lack > 0 else MAX_SHARED_BYTES + (self._jobs() - 1) * SHARED_BYTES_PER_JOB
        if largest > (self._heavy_bytes if lack > 0 else MAX_RENDERER_BYTES):
            member = max(renderers, key=lambda it: it.resident)
            # One that has stopped growing, or without which the host would be short too, only makes room for another.
            self._kill_renderer(member, largest > MAX_RENDERER_BYTES or (member.is_growing and lack < largest))
            with contextlib.suppress(psutil.Error):  # until its memory is back, the host looks as short as before
                member.process.wait(_SETTLE_S)
        elif shared > allowed and self._may_kill_suspect():
            self._suspect_kill, self._no_suspect_kill_before = SuspectKill(time.monotonic(), self._shared), math.inf
            self._kill_renderer(_pick_suspect(renderers), self._suspect_kill)

    def _may_kill_suspect(self) -> bool:
        """The memory may be that of a context which has just closed, unless it has grown since."""
        if self._closing or time.monotonic() < self._no_suspect_kill_before:
            return False
        return not self._follows_close() or self._grew_at > self._closed_at

    def _verify_kill(self, trial: SuspectKill) -> None:
        """It was the right one if memory comes back. When it never is, the browser itself leaks."""
        trial.was_wrong = self._shared > trial.held * 0.7
        if trial.was_wrong and self._shared < trial.held + 2 * HEAVY_BYTES and time.monotonic() < trial.at + VERDICT_S:
            return
        trial.ended.set()
        self._no_suspect_kill_before = time.monotonic() + (0 if trial.was_wrong else _SETTLE_S)
        self._wrong_kills = self._wrong_kills + 1 if trial.was_wrong else 0
        if self._wrong_kills == _MAX_WRONG_KILLS and (browser := self._browser.find()):
            _kill(browser)


def _classify(member: _BrowserProcess) -> None:
    """A renderer begins as a copy of the process that forks it, and takes its own name a moment later."""
    member.is_renderer = member.is_renderer or "--type=renderer" in " ".join(member.process.cmdline())


def _has_died(member: _BrowserProcess) -> bool:
    with contextlib.suppress(psutil.Error):
        return not member.process.memory_info().rss
    return True


def _pick_suspect(renderers: list[_BrowserProcess]) -> _BrowserProcess:
    """The largest of those that were active for most of the growth: what a page hands over, it has first made."""
    most = max(it.attributed_bytes for it in renderers)
    return max(renderers, key=lambda it: (it.attributed_bytes >= most * 0.75, it.private))


def _kill(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        process.kill()
