"""The JSON document that a measurement stores. Old documents must stay valid, so a new field needs a default."""

from enum import StrEnum

from pydantic import BaseModel, ConfigDict


class ReportModel(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True, defer_build=True)  # most processes use few of these


class Distribution(ReportModel):
    """In milliseconds."""

    mean: float
    p50: float
    p95: float
    p99: float
    max: float


class PidsUsage(ReportModel):
    """Processes and threads, under the `pids.max` of the host's cgroup."""

    limit: int
    margin: int
    """A step fails with fewer available, which is where a host begins to slow its starts."""
    available_at_rest: int
    available_at_peak: int


class Usage(ReportModel):
    """The host during one step. A figure that its system does not give is null."""

    available_at_rest_bytes: int
    available_at_peak_bytes: int
    """The least memory that was available."""
    pss_at_rest_bytes: int
    """Of its workers, drivers and browsers, with shared memory counted once."""
    pss_at_peak_bytes: int
    cpu: float
    """The share in use, from 0 to 1."""
    cpu_of_others: float = 0
    """The part of that which the agent and its groups did not use."""
    cpu_pressure: float | None
    """The share of the time in which some process was waiting for a CPU."""
    open_files: int
    disk_free_bytes: int
    disk_bytes_per_s: float | None
    network_bytes_per_s: float
    pids: PidsUsage | None = None


class Miss(StrEnum):
    """Why a step failed."""

    P95 = "p95"
    SUCCESS_RATE = "success_rate"
    MARGIN = "margin"
    PIDS_MARGIN = "pids_margin"
    DROPPED = "dropped"
    NO_GROWTH = "no_growth"


LOST_MARGINS = {Miss.MARGIN: "memory", Miss.PIDS_MARGIN: "processes and threads"}
"""The misses that stop a step immediately, each with the resource that ran short."""


class Arrivals(ReportModel):
    rate: float
    """Jobs offered a second, whatever became of the earlier ones."""
    offered: int
    started: int
    completed: int
    dropped: int
    """They could not start in time."""


class Cuts(ReportModel):
    """Jobs that were stopped on purpose."""

    cancelled: int
    timed_out: int
    close_ms: Distribution | None
    released: bool
    """Their contexts were closed, their leases returned, and no file of theirs was left."""


class Step(ReportModel):
    concurrency: int
    per_group: int
    groups: int
    seconds: float
    """For which it was observed, once it was warm."""
    busy: float
    """The mean number of slots in use."""
    completed: int
    jobs_per_s: float
    """Correctly completed."""
    failures: dict[str, int]
    """By the kind of error."""
    error_codes: dict[str, int]
    warm_jobs: int = 0
    """The observed jobs whose context had served an earlier job."""
    unobserved_jobs: int = 0
    """Those that ended while it warmed up or ran down. They are in no other figure."""
    unobserved_failures: int = 0
    phases_ms: dict[str, Distribution]
    """`queued`; `total`, from claim to end; its parts `context`, `navigation`, `work` and `close`; `outside`, the wait
    for route and site, and its part `connect`. At a fixed rate also `response`, which is `queued` and `total`."""
    usage: Usage
    spread: float
    """How far its first and second half differed, as a share."""
    missed: Miss | None = None
    arrivals: Arrivals | None = None
    cuts: Cuts | None = None

    @property
    def slot_cycle_s(self) -> float:
        """The time between two starts in one slot. It exceeds a job's time if slots are idle."""
        return max(self.mean_s(), self.concurrency / self.jobs_per_s if self.jobs_per_s else 0)

    def mean_s(self, phase: str = "total") -> float:
        return self.phases_ms[phase].mean / 1000 if phase in self.phases_ms else 0


class Lifecycle(ReportModel):
    """In seconds, unless named otherwise."""

    launch_s: float | None = None
    """From asking for a group to its browser being ready."""
    cold_job_s: float | None = None
    warm_job_s: float | None = None
    idle_s: float | None = None
    cpu_when_idle: float | None = None
    job_after_idle_s: float | None = None
    shutdown_s: float | None = None


class Cause(StrEnum):
    CPU = "cpu"
    MEMORY = "memory"
    PROCESSES = "processes"
    HOST = "host"
    """Any other infrastructure failure, such as running out of sockets or disk space."""
    SITE = "site"
    ROUTE = "route"
    IDENTITY = "identity"
    NONE = "none"
    """Throughput was still growing at the last step."""

    @property
    def is_outside_host(self) -> bool:
        return self in (Cause.SITE, Cause.ROUTE, Cause.IDENTITY)


class Bottleneck(ReportModel):
    cause: Cause
    explanation: str


class Recommendation(ReportModel):
    per_host: int
    per_group: int
    carried: int
    """Each job takes one part in this many of a host. Above `per_host`, it is an estimate."""
    ceiling: int | None
    """Jobs at once in the whole fleet, where the bottleneck is outside the host."""
    jobs_per_s: float
    """With every slot busy."""
    confirmed_rate: float
    """The fixed arrival rate that one host held. Plans use this."""
    mean_s: float
    p95_s: float
    share_of_best: float
    """Of the highest throughput that any step gave within the objectives."""
    failed_at: int | None
    """The lowest step above it that failed."""
    memory_margin: float
    """The least share of memory that was available at this limit."""
    margin: str
    """The three above, in words."""
    slot_bytes: int
    """What one more job adds."""
    rest_bytes: int
    """What its groups take with no job."""
    timeouts_s: dict[str, int]
    """Suggested for the `job`, and for any one `step` of it."""


class Soak(ReportModel):
    rounds: list[Step] = []
    residual_bytes: list[int] = []
    """PSS at rest after each round."""
    residual_growth_bytes_per_job: float | None = None
    """Null where it did not keep growing, or there were too few rounds to tell."""
    close_growth: float | None = None
    """The last round's median close time over the first's, if it kept growing."""


class WarmComparison(ReportModel):
    """The same load with fresh contexts and with warm ones. It is never evidence for a limit."""

    fresh: Step
    warm: Step


class Objectives(ReportModel):
    p95_s: float | None
    success_rate: float


class Evidence(ReportModel):
    objectives: Objectives
    memory_bytes: int
    emergency_memory: float
    """The host's own threshold."""
    identities: int = 0
    """How many the class had."""
    settles_alone: bool | None = None
    """Whether the job ran alone without the warning `not_settled`. If so, jobs with that warning count as failed.
    Null if that was not tried, and where classes were confirmed together."""
    steps: list[Step] = []
    """In the order in which they ran."""
    layouts: list[Step] = []
    """The recommended concurrency, with different numbers of contexts per group."""
    fixed_rate: list[Step] = []
    """The last is the one that counts."""
    soak: Soak = Soak()
    together: dict[str, Step] = {}
    """By class, where classes were confirmed together."""
    lifecycle: Lifecycle = Lifecycle()
    bottleneck: Bottleneck | None = None
    recommendation: Recommendation | None = None
    warm_comparison: WarmComparison | None = None
    """What warm contexts would gain, if `compare_warm` asked for it."""
    notes: list[str] = []
    left_out: list[str] = []

    @property
    def margin_share(self) -> float:
        return compute_margin_share(self.emergency_memory)


def compute_margin_share(emergency_memory: float) -> float:
    """Return the share of available memory below which a step fails. A host begins to slow its starts there."""
    return emergency_memory + min(emergency_memory, 0.1)
