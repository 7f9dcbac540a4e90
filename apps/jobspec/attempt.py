"""The input of one attempt: the work, with its route, profile, limits and identity."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from apps.core.job_limits import JobLimits
from apps.egress.route_rules import RouteRules
from apps.egress.tls.client_certificate import ClientCertificate

if TYPE_CHECKING:  # Django's models import this module, and most commands need no schema of a job
    from apps.jobspec.login import Login
    from apps.jobspec.work import Work

GRACE_S = 25
"""The most by which an attempt may outlast the job's timeout."""


@dataclass(frozen=True)
class DeviceProfile:
    """What a page sees of the device."""

    locale: str = "en-US"
    timezone: str = "UTC"
    width: int = 1280
    height: int = 720
    scale: float = 1
    color_scheme: str = "light"
    user_agent: str = ""
    """Empty for the browser's own."""
    latitude: float | None = None
    longitude: float | None = None
    mobile: bool = False
    """Pages are laid out as on a phone, by their `<meta name="viewport">`."""
    touch: bool = False

    def to_json(self) -> dict[str, Any]:
        """Return the form that is stored in assignments and digested in evidence. It omits flags that are off."""
        return {name: value for name, value in asdict(self).items() if value is not False}


@dataclass(frozen=True)
class HtmlBundle:
    """A submitted document, with the files that it refers to by relative name."""

    html: bytes
    assets: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class ReuseLimits:
    """When a warm context is closed, and not given another job."""

    max_jobs: int = 200
    max_age_s: int = 600
    max_memory_mb: int = 256
    """For the JavaScript heap, buffers and DOM that its page still holds after a job."""


@dataclass(frozen=True)
class ContextReuse:
    """Allows an attempt to run in a context that has served other jobs, and to leave it for the next."""

    owner: tuple[int | None, ...]
    """The ids of the class, submitter, region, route, profile and identity, which those jobs must have in common."""
    limits: ReuseLimits = ReuseLimits()


@dataclass(frozen=True)
class AttemptSpec:
    work: "Work"
    route: RouteRules
    timeout_s: float = 30
    bundle: HtmlBundle | None = None
    uploads: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    """The assets that `upload` steps name."""
    device: DeviceProfile = field(default_factory=DeviceProfile)
    limits: JobLimits = field(default_factory=JobLimits)
    session: dict[str, Any] | None = field(default=None, repr=False)
    """An identity's storage, empty before its first login; None for a job without an identity."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    client_certificates: tuple[ClientCertificate, ...] = field(default=(), repr=False)
    login: "Login | None" = field(default=None, repr=False)
    is_session_in_doubt: bool = False
    """The session is new, or the site may have issued a newer one."""
    function: str = ""
    """The import path of the class's Python function, if it has one."""
    reuse: ContextReuse | None = None

    @property
    def works(self) -> tuple["Work", ...]:
        """Return the job's work, and its login's if it has one."""
        return (self.work, self.login.work) if self.login else (self.work,)


def get_effective_device(spec: AttemptSpec) -> DeviceProfile:
    """Return the profile with the job's own viewport and scale applied."""
    work = spec.work
    return replace(spec.device, scale=work.scale or spec.device.scale, **dict(work.viewport or {}))
