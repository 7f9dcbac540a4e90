"""What one attempt returns: its result, captures, warnings and session, or its failure."""

from dataclasses import dataclass, field
from typing import Any

from apps.core.failures import ErrorKind, Failure
from apps.egress.traffic import Traffic
from apps.jobspec.artifact_files import ArtifactContent

FAILURE_CAPTURE = "failure.png"
LOGIN_REQUIRED = "login_required"
TRACE_REFUSED = Failure(
    ErrorKind.POLICY,
    "trace_refused",
    "A job with an identity cannot have a `trace`, which would hold its cookies and secrets. "
    "Ask for `console` and `failed_requests`.",
    permanent=True,
)


@dataclass(frozen=True)
class JobWarning:
    code: str
    message: str


@dataclass(frozen=True)
class Capture:
    name: str
    """Unique within the job, and never a path."""
    content_type: str
    data: ArtifactContent
    """A large download or trace is in a file. `open_content` reads either kind."""
    is_output: bool = False
    """This is the job's `output`, and not the product of a step or a failure."""
    is_diagnostic: bool = False
    """The job's `diagnostics` asked for it."""


@dataclass
class AttemptOutcome:
    failure: Failure | None = None
    result: dict[str, Any] = field(default_factory=dict)
    """Values by their `as`, in strict JSON: no NaN, no infinity, no dates."""
    warnings: list[JobWarning] = field(default_factory=list)
    captures: list[Capture] = field(default_factory=list)
    timings_ms: dict[str, float] = field(default_factory=dict)
    """`context`, `navigation`, `work` and `close`."""
    traffic: Traffic = field(default_factory=Traffic)
    acted: bool = False
    """A step that can change something at the site had begun."""
    is_warm: bool = False
    """The context had served an earlier job."""
    closed: bool = True
    """The context is known to be closed. If not, its slot stays taken until the browser is dead."""
    session: dict[str, Any] | None = None
    """The storage to keep for the job's identity; None if there is no identity or it could not be read."""
    logged_in: bool = False
    """The class's login steps were run, and the site accepted them."""
    login_failed: bool = False
    playwright_lost: bool = False
    """It failed as `browser_lost` because of Playwright's driver, while the browser itself still responds."""
    left_running: bool = False
    """The class's function, or one of its threads, has outlived the job."""
    session_uncertain: bool = False
    """The site may have changed the session, and it could not be read back."""
