"""Everything that a browser needs to run one attempt."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from apps.core.failures import AttemptOutcome
from apps.egress.route_rules import RouteRules
from apps.jobspec import Work
from apps.jobspec.login import Login

MB = 1024 * 1024
GRACE_S = 25
"""The most by which a run outlasts the job's own time."""


@dataclass(frozen=True)
class JobLimits:
    request_mb: int = 50
    json_depth: int = 64
    steps: int = 500
    pages: int = 10
    screenshot_megapixels: int = 120
    result_mb: int = 5
    artifacts_mb: int = 200


@dataclass(frozen=True)
class DeviceProfile:
    """A profile: what a page sees of the device."""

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


@dataclass(frozen=True)
class HtmlBundle:
    """A submitted document, with the files that it refers to by relative name."""

    html: bytes
    assets: Mapping[str, bytes] = field(default_factory=dict)


@dataclass(frozen=True)
class AttemptSpec:
    work: Work
    route: RouteRules
    timeout_s: float = 30
    bundle: HtmlBundle | None = None
    device: DeviceProfile = field(default_factory=DeviceProfile)
    limits: JobLimits = field(default_factory=JobLimits)
    session: dict[str, Any] | None = field(default=None, repr=False)
    """An identity's storage, empty before its first login; None for a job without an identity."""
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    login: Login | None = field(default=None, repr=False)
    is_session_in_doubt: bool = False
    """It is new, or the site may know a newer one."""
    before_login: Callable[[], Awaitable[None]] | None = None
    """Puts on record that a password is about to be sent, in case the worker does not live to tell."""
    before_close: Callable[[AttemptOutcome], None] | None = None
    """Is given a job that has succeeded, with all its captures, while its context has yet to close."""
    function: str = ""
    """The import path of the Python that does the work."""


def get_effective_device(order: AttemptSpec) -> DeviceProfile:
    """The profile, with what the job sets in its place."""
    work = order.work
    return replace(order.device, scale=work.scale or order.device.scale, **dict(work.viewport or {}))
