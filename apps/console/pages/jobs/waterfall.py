"""The waterfall chart of a job's attempts and their phases."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from apps.console.components import cells
from apps.core.rendering.sections import Section
from apps.jobs.models import Attempt

PHASES = {
    "context": "Opening its context",
    "navigation": "Loading the page",
    "work": "Steps and output",
    "close": "Closing its context",
}


class Span(NamedTuple):
    name: str
    kind: str
    start_s: float
    length_s: float


class Bar(NamedTuple):
    name: str
    kind: str
    left: str
    width: str
    took: str


@dataclass
class Waterfall(Section):
    template = "console/sections/waterfall.html"
    attempts: list[tuple[Attempt, list[Bar]]]
    total: str


def _get_spans(attempt: Attempt, now: datetime) -> Iterator[Span]:
    took = {phase: ms / 1000 for phase, ms in attempt.timings_ms.items()}
    at, end = attempt.started_at.timestamp(), (attempt.finished_at or now).timestamp()
    queued = took.get("queued", 0)
    yield Span("Queued", "waiting", at - queued, queued)
    if took.get("identity_wait"):
        yield Span("Waiting for its identity", "waiting", at - queued, took["identity_wait"])
    if not took.keys() & PHASES.keys():
        # Phase timings are reported when an attempt ends, and never by a worker that was lost.
        yield Span("Until it was lost" if attempt.finished_at else "Running", "unknown", at, max(0, end - at))
        return
    for phase, name in PHASES.items():
        if took.get(phase):
            yield Span(name, phase, at, took[phase])
            at += took[phase]
    if end > at:
        yield Span("Storing, and the rest", "waiting", at, end - at)


def build_waterfall(attempts: Sequence[Attempt], now: datetime) -> Waterfall:
    spans = [list(_get_spans(attempt, now)) for attempt in attempts]
    first = min(span.start_s for span in chain(*spans))
    total = max(0.001, max(span.start_s + span.length_s for span in chain(*spans)) - first)

    def bar(span: Span) -> Bar:
        left, width = (f"{100 * seconds / total:.1f}" for seconds in (span.start_s - first, span.length_s))
        return Bar(span.name, span.kind, left, width, cells.duration(span.length_s))

    bars = [(attempt, list(map(bar, attempt_spans))) for attempt, attempt_spans in zip(attempts, spans, strict=True)]
    return Waterfall("Where the time went", bars, cells.duration(total))
