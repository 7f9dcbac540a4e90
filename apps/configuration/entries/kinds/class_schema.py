"""The schema of a workload class's entry."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from apps.configuration.entries.fields import FieldGroup, Name, PolicyEntry, UserName, deduplicate
from apps.core.job_limits import JobLimits
from apps.policies.models.classes import MAX_JOB_TIMEOUT_S, default_remeasure_on, default_retry_on

JobSeconds = Annotated[float, Field(gt=0, le=MAX_JOB_TIMEOUT_S)]
Share = Annotated[float, Field(ge=0, le=1)]
Growth = Annotated[float, Field(ge=0, le=10)]
Days = Annotated[float, Field(gt=0, le=36_500)]
RetryableErrorKind = Literal["infrastructure", "network", "timeout", "capacity"]
RemeasureCause = Literal["release", "host_shape", "representative", "profile", "route", "isolation"]


def _validate_import_path(text: str) -> str:
    module, _, name = text.strip().partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), name)):
        raise ValueError("Must be a module and a function in it, as in `reports.monthly:run`.")
    return f"{module}:{name}"


ImportPath = Annotated[str, Field(max_length=200), AfterValidator(_validate_import_path)]


class Retry(FieldGroup):
    errors: Annotated[list[RetryableErrorKind], AfterValidator(deduplicate)] = default_retry_on()  # type: ignore[assignment]
    """The kinds of error that get another attempt."""
    backoff_s: Annotated[float, Field(ge=0, le=60)] = 0.5
    """The wait before the second attempt. It doubles after each."""
    max_age_s: Annotated[float, Field(gt=0, le=7 * 24 * 3600)] = 3600
    """No attempt starts later than this after the first one failed."""


class Queue(FieldGroup):
    max_jobs: Annotated[int, Field(ge=1, le=10_000_000)] = 1000
    """More are refused."""
    max_age_s: Annotated[float, Field(gt=0, le=366 * 24 * 3600)] = 600
    """A job that has waited this long expires."""


class Objectives(FieldGroup):
    p95_s: Annotated[float, Field(gt=0, le=24 * 3600)] | None = None
    success_rate: Share = 0.99


class Tolerances(FieldGroup):
    """How much worse a release may be before it is blocked, as fractions."""

    throughput: Share = 0.10
    p95: Growth = 0.20
    memory: Growth = 0.15


class Retention(FieldGroup):
    """How long the parts of a job are kept after its end."""

    artifacts_days: Days = 30
    inputs_days: Days = 30
    diagnostics_days: Days = 7
    # A webhook is retried for a day, and is deleted with its job.
    jobs_days: Annotated[float, Field(ge=2, le=36_500)] = 90


class InIncidents(FieldGroup):
    """What an incident may do with the class's jobs, and who ends it."""

    finish_within_s: JobSeconds | None = None
    """Running jobs are cancelled this long after it opens. By default each has until its own timeout."""
    queued: Literal["keep", "cancel"] = "keep"
    """What becomes of queued jobs when it stops the class's admission."""
    unattended: bool = False
    """The owner authorises the normal limit beforehand, for when recovery has passed its checks."""


class ClassLimits(FieldGroup):
    """What one job may ask for and produce."""

    request_mb: Annotated[int, Field(ge=1, le=500)] = JobLimits.request_mb
    json_depth: Annotated[int, Field(ge=8, le=200)] = JobLimits.json_depth
    steps: Annotated[int, Field(ge=1, le=10_000)] = JobLimits.steps
    pages: Annotated[int, Field(ge=1, le=100)] = JobLimits.pages
    screenshot_megapixels: Annotated[int, Field(ge=1, le=1000)] = JobLimits.screenshot_megapixels
    result_mb: Annotated[int, Field(ge=1, le=100)] = JobLimits.result_mb
    artifacts_mb: Annotated[int, Field(ge=1, le=2000)] = JobLimits.artifacts_mb
    max_timeout_s: JobSeconds = MAX_JOB_TIMEOUT_S


class ClassEntry(PolicyEntry):
    """A kind of work."""

    never_null = {"owner", "isolation", "route", "routes", "profile"}

    owner: UserName = Field(default_factory=str)
    """By default, the user who creates it."""
    isolation: Name = "context"
    """An isolation policy."""
    route: Name = Field(default_factory=str)
    """Short for `routes` with one route."""
    routes: Annotated[list[Name], Field(min_length=1, max_length=100)] = ["default"]
    """One for each region. The first is for jobs that name no region."""
    profile: Name = "default"
    """For jobs that name none."""
    weight: Annotated[int, Field(ge=1, le=1000)] = 1
    """Its share of the slots when classes compete."""
    timeout_s: JobSeconds = 30
    """For jobs that give none."""
    attempts: Annotated[int, Field(ge=1, le=20)] = 3
    """The first one included."""
    retry: Retry = Retry()
    queue: Queue = Queue()
    objectives: Objectives = Objectives()
    storage: Literal["save", "discard"] = "save"
    """What becomes of an identity's storage when a job ends."""
    remeasure_on: Annotated[list[RemeasureCause], AfterValidator(deduplicate)] = default_remeasure_on()  # type: ignore[assignment]
    """The changes that call for a new measurement."""
    remeasure_after_days: Days = 90
    """The age at which a measurement goes stale."""
    tolerances: Tolerances = Tolerances()
    incidents: InIncidents = InIncidents()
    retention: Retention = Retention()
    limits: ClassLimits = ClassLimits()
    representative: dict[str, Any] | None = None
    """A typical job, replaced as a whole. Only the owner and admins see it."""
    login: dict[str, Any] | None = None
    """How to tell that a session is logged in, and the steps that log in. Only the owner and admins see it."""
    function: ImportPath | None = None
    """The `async def run(page, params)` that does its jobs, as `module:name`. An operator or an admin sets it."""
    safe_to_rehearse: bool = False
    """The representative job may run thousands of times, though it acts on the site. Replacing the job clears this."""
