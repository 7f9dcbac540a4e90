"""The JSON that comparisons and canaries store. Old documents must still load, so a new field needs a default."""

from enum import StrEnum

from apps.capacity.evidence import ReportModel, Step
from apps.rollouts.output_diff.samples import Difference


class Verdict(StrEnum):
    """From best to worst."""

    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    BLOCKED = "blocked"


class Side(StrEnum):
    BASELINE = "baseline"
    CANDIDATE = "candidate"


class Tolerances(ReportModel):
    throughput: float
    p95: float
    """Also for the times of creation and cleanup."""
    memory: float
    completion: float


class Block(ReportModel):
    """A fresh browser of one release, with every slot kept busy."""

    side: Side
    launch_s: float
    step: Step


class Figure(ReportModel):
    name: str
    unit: str
    baseline: float
    candidate: float
    worse_by: float
    """In its unit, as are the next three. Below 0, the candidate is better."""
    low: float
    high: float
    tolerated: float
    verdict: Verdict


class Findings(ReportModel):
    tolerances: Tolerances
    concurrency: int = 0
    per_group: int = 0
    settles_alone: bool | None = None
    """Whether the job ran alone on the baseline without the warning `not_settled`. If so, jobs with that warning count
    as failed on both sides. Null if that was not tried."""
    blocks: list[Block] = []
    figures: list[Figure] = []
    """As of the latest look."""
    output: list[Difference] | None = None
    """Null until there are enough samples."""


class Traffic(ReportModel):
    """Live jobs on one release."""

    jobs: int
    failed: int
    unsettled: int = 0
    """Those that succeeded with the warning `not_settled`."""
    p50_s: float | None
    p95_s: float | None


class LiveFigures(ReportModel):
    baseline: Traffic
    candidate: Traffic
    slow: int
    """The candidate's jobs that took longer than the baseline's p95 and the slowdown that is allowed."""
    crossed: str | None
    """Why it is past the rollback threshold."""
    is_within: bool
    """Its figures themselves are within the threshold, which is more than not being provably past it."""
    jobs_by_shape: dict[str, int] = {}
    """The candidate's jobs that succeeded."""
