"""Samples the memory of a browser's processes, and kills the renderer of a page that uses too much.

Chromium limits only the JavaScript heap. Under an rlimit an allocation would throw, and the page would continue half
rendered.
"""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import psutil

from apps.core.system import background, processes
from apps.core.system.processes import ProcessRef
from apps.core.units import MB
from apps.machine.resources import read_resources

MAX_RENDERER_BYTES = 2048 * MB
MAX_SHARED_BYTES = 1536 * MB
"""The limit for the processes that all pages share, which hold blobs, WebGL textures and storage."""
SHARED_BYTES_PER_JOB = 128 * MB
"""Added to that limit for each job after the first."""
HEAVY_BYTES = 512 * MB
"""The limit for a renderer once the host has lost its memory margin."""
VERDICT_S = 10

_NOTABLE_BYTES = 256 * MB
_CAPTURE_BYTES = 300 * MB
_SAMPLE_S = 0.25
_FAST_SAMPLE_S = 0.05
_CRASH_EVENT_S = 8
"""The longest that a job takes to receive the event that its renderer has died."""
_SETTLE_S = 1
_ACTIVE_S = 3
_MAX_WRONG_KILLS = 3
_GROWTH_BYTES = 64 * MB
_GROWTH_S = 2
"""A renderer is still growing if it has taken another `_GROWTH_BYTES` within this time."""

_captures: set[object] = set()


@contextlib.contextmanager
def large_capture() -> Iterator[None]:
    """Raise the shared limit during a large capture, whose image copies are no page's fault."""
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
    """How much the shared processes grew while this one was active."""
    baseline: int = 0
    grew_at: float = -math.inf
    is_killed: bool = False

    def record_sample(self, resident: int, private: int) -> None:
        self.resident, self.private, self.baseline = resident, private, min(self.baseline, resident)
        if resident > self.baseline + _GROWTH_BYTES:
            self.baseline, self.grew_at = resident, time.monotonic()

    @property
    def is_growing(self) -> bool:
        return time.monotonic() < self.grew_at + _GROWTH_S


@dataclass
class SuspectKill:
    """A renderer was killed on suspicion of filling the shared processes, whose memory Chromium does not attribute.

    The kill was right if the memory is freed afterwards.
    """

    killed_at: float
    shared_bytes: int
    ended: threading.Event = field(default_factory=threading.Event)
    was_wrong: bool = False
    is_inconclusive: bool = False
    """Another context closed meanwhile, so the freed memory may have been that context's."""


@dataclass
class _Death:
    blame: SuspectKill | bool
    report_until: float
    is_reported: bool = False


class MemoryWatchdog:
    """Runs in its own thread, since a page can take a gigabyte while the event loop is busy."""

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
        background.start_thread("memory", self._run)

    def stop(self) -> None:
        self._stopped.set()

    @property
    def pending_kill(self) -> SuspectKill | None:
        return suspect_kill if (suspect_kill := self._suspect_kill) and not suspect_kill.ended.is_set() else None

    @contextlib.contextmanager
    def closing(self, own_kill: SuspectKill | None) -> Iterator[None]:
        """Wrap the closing of a context. That ends renderers and frees memory, which can confuse a verdict."""
        self._closing += 1
        if (suspect_kill := self.pending_kill) and suspect_kill is not own_kill:
            suspect_kill.is_inconclusive = True
        try:
            yield
        finally:
            self._closed_at = time.monotonic()
            self._closing -= 1

    def blame(self) -> SuspectKill | bool:
        """For a renderer that was just killed, return its `SuspectKill`, or whether its own memory use caused it."""
        now = time.monotonic()
        recent = [death for death in list(self._deaths) if now < death.report_until]
        # Chromium does not say which process died, but reports deaths in order, once for each frame.
        if death := next((death for death in recent if not death.is_reported), None):
            death.is_reported, death.report_until = True, now + _SETTLE_S
            return death.blame
        if recent:
            return recent[-1].blame
        sampled = list(self._processes.values())
        return any(self._is_to_blame_if_dead(tracked) and _has_died(tracked) for tracked in sampled)

    def _is_to_blame_if_dead(self, tracked: _BrowserProcess) -> bool:
        """Return true if this process is large and growing, so that a kill by the kernel would be its page's fault."""
        is_heavy = tracked.is_renderer and tracked.resident > self._heavy_bytes
        return is_heavy and tracked.is_growing and not tracked.is_killed and not self._follows_close()

    def _follows_close(self) -> bool:
        return self._closing > 0 or time.monotonic() < self._closed_at + _SETTLE_S

    def _kill_renderer(self, tracked: _BrowserProcess, blame: SuspectKill | bool) -> None:
        self._deaths.append(_Death(blame, time.monotonic() + _CRASH_EVENT_S))
        tracked.is_killed = True
        _kill(tracked.process)

    def _run(self) -> None:
        pause = _SAMPLE_S
        while not self._stopped.wait(pause):
            pause = _SAMPLE_S
            if self._jobs():
                self._sample()
                self._enforce_limits()
                if any(tracked.private > _NOTABLE_BYTES for tracked in self._processes.values()):
                    pause = _FAST_SAMPLE_S

    def _sample(self) -> None:
        sampled = {}
        # The browser is a session leader. Finding its descendants would read a file of every process.
        for pid in processes.list_session(self._browser.pid):
            with contextlib.suppress(psutil.Error, OSError):
                tracked = self._processes.get(pid) or _BrowserProcess(psutil.Process(pid))
                if (memory := tracked.process.memory_info()).rss:
                    tracked.record_sample(memory.rss, memory.rss - getattr(memory, "shared", 0))
                    sampled[pid] = tracked
                    if tracked.resident > _NOTABLE_BYTES:
                        _classify(tracked)
        for pid, tracked in self._processes.items():
            if pid not in sampled and self._is_to_blame_if_dead(tracked):
                self._deaths.append(_Death(True, time.monotonic() + _CRASH_EVENT_S))
        self._processes = sampled
        before = self._shared
        sizes = (tracked.private for tracked in sampled.values() if not tracked.is_renderer)
        self._shared = sum(size for size in sizes if size > _NOTABLE_BYTES)
        if self._shared > before + MB:
            self._grew_at = time.monotonic()
        if self._shared or before:
            self._attribute_growth(self._shared - before)

    def _attribute_growth(self, growth: int) -> None:
        for tracked in self._processes.values():
            with contextlib.suppress(psutil.Error):
                _classify(tracked)
                # Voluntary context switches show activity: neither an idle page nor a spinning one waits for IPC.
                wakes, tracked.wakes = tracked.wakes, tracked.process.num_ctx_switches().voluntary
                if tracked.wakes > wakes:
                    tracked.woke_at = time.monotonic()
                if growth < 0 or time.monotonic() < tracked.woke_at + _ACTIVE_S:
                    tracked.attributed_bytes = max(0, tracked.attributed_bytes + growth)

    def _enforce_limits(self) -> None:
        if suspect_kill := self.pending_kill:
            self._verify_kill(suspect_kill)
        renderers = [tracked for tracked in self._processes.values() if tracked.is_renderer and not tracked.is_killed]
        largest = max((renderer.resident for renderer in renderers), default=0)
        shared = self._shared - len(_captures) * _CAPTURE_BYTES
        if not renderers or max(largest, shared) <= self._heavy_bytes:
            return
        host = read_resources()
        shortfall = host.memory_bytes * self._margin - host.memory_available_bytes
        shared_limit = MAX_SHARED_BYTES + (self._jobs() - 1) * SHARED_BYTES_PER_JOB
        allowed = 2 * self._heavy_bytes if shortfall > 0 else shared_limit
        if largest > (self._heavy_bytes if shortfall > 0 else MAX_RENDERER_BYTES):
            tracked = max(renderers, key=lambda renderer: renderer.resident)
            # A page is not to blame if it has stopped growing, or if the host would be short without it too.
            self._kill_renderer(tracked, largest > MAX_RENDERER_BYTES or (tracked.is_growing and shortfall < largest))
            with contextlib.suppress(psutil.Error):  # until its memory is freed, the host looks as short as before
                tracked.process.wait(_SETTLE_S)
        elif shared > allowed and self._may_kill_suspect():
            self._suspect_kill, self._no_suspect_kill_before = SuspectKill(time.monotonic(), self._shared), math.inf
            self._kill_renderer(_pick_suspect(renderers), self._suspect_kill)

    def _may_kill_suspect(self) -> bool:
        """Return false just after a context closed, whose memory it may be, unless the memory has grown since."""
        if self._closing or time.monotonic() < self._no_suspect_kill_before:
            return False
        return not self._follows_close() or self._grew_at > self._closed_at

    def _verify_kill(self, suspect_kill: SuspectKill) -> None:
        """Decide whether the kill freed the memory. After several wrong kills the browser is leaking, so kill it."""
        suspect_kill.was_wrong = self._shared > suspect_kill.shared_bytes * 0.7
        is_still_growing = self._shared >= suspect_kill.shared_bytes + 2 * HEAVY_BYTES
        if suspect_kill.was_wrong and not is_still_growing and time.monotonic() < suspect_kill.killed_at + VERDICT_S:
            return
        suspect_kill.ended.set()
        self._no_suspect_kill_before = time.monotonic() + (0 if suspect_kill.was_wrong else _SETTLE_S)
        self._wrong_kills = self._wrong_kills + 1 if suspect_kill.was_wrong else 0
        if self._wrong_kills == _MAX_WRONG_KILLS and (browser := self._browser.find()):
            _kill(browser)


def _classify(tracked: _BrowserProcess) -> None:
    """Detect a renderer. It starts as a fork of another process, and changes its command line a moment later."""
    tracked.is_renderer = tracked.is_renderer or "--type=renderer" in " ".join(tracked.process.cmdline())


def _has_died(tracked: _BrowserProcess) -> bool:
    with contextlib.suppress(psutil.Error):
        return not tracked.process.memory_info().rss
    return True


def _pick_suspect(renderers: list[_BrowserProcess]) -> _BrowserProcess:
    """Return the largest renderer that was active for most of the growth. A page allocates data before it shares it."""
    highest = max(renderer.attributed_bytes for renderer in renderers)
    return max(renderers, key=lambda renderer: (renderer.attributed_bytes >= highest * 0.75, renderer.private))


def _kill(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.Error):
        process.kill()
