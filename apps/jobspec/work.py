"""The part of a job that a browser runs: its page, steps, output and options."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from ada_url import URL
from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from apps.core.errors import FieldPath
from apps.jobspec.base import LoadState, Model, Selector, Url
from apps.jobspec.http_auth import HttpAuth, Origin
from apps.jobspec.outputs import Output
from apps.jobspec.recording import BLANK, RecordedChange, RecordedNavigate, RecordedStep, Recording
from apps.jobspec.steps import (
    Condition,
    Download,
    Evaluate,
    Extract,
    Fill,
    Goto,
    Step,
    UploadStep,
    validate_strict_json,
)

_FORBIDDEN_HEADERS = re.compile(
    r"host|connection|content-length|transfer-encoding|keep-alive|te|trailer|upgrade|cookie2|set-cookie|proxy-.*", re.I
)


def _validate_header_name(name: str) -> str:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
        raise ValueError("Is not a valid header name.")
    if _FORBIDDEN_HEADERS.fullmatch(name):
        raise ValueError("Only the browser may set this header.")
    return name


def _validate_header_value(value: str) -> str:
    if not re.fullmatch(r"[\t -~]*", value):
        raise ValueError("Must be printable ASCII on one line.")
    return value


def expand_selector(value: Any) -> Any:
    return {"selector": value} if isinstance(value, str) else value


HeaderName = Annotated[str, Field(max_length=256), AfterValidator(_validate_header_name)]
HeaderValue = Annotated[str, Field(max_length=16_384), AfterValidator(_validate_header_value)]
ResourceType = Literal["image", "media", "font", "stylesheet", "script", "xhr", "fetch", "ping"]
FatalWarning = Literal[
    "resource_failed",
    "denied",
    "console_error",
    "content_clipped",
    "page_truncated",
    "not_settled",
    "selector_outdated",
]
Wait = Annotated[Condition, BeforeValidator(expand_selector, json_schema_input_type=Selector | Condition)]


class Viewport(Model):
    """The size of the window in CSS pixels."""

    width: Annotated[int, Field(ge=1, le=16_384)]
    height: Annotated[int, Field(ge=1, le=16_384)]


class Work(Model):
    url: Url | None = None
    """The http or https page to open, read as an address bar reads it."""
    steps: list[Step] = []
    """What to do once the page has loaded, in order."""
    recording: Recording | None = None
    """In place of `steps`: an export of Chrome DevTools' Recorder, as it was saved."""
    params: Annotated[dict[str, Any], AfterValidator(validate_strict_json)] | None = None
    """For a class that has a Python function, in place of a page or steps: what the function is called with."""
    output: Output | None = None
    """What to capture at the end: "screenshot", "pdf", "content", or an object with `type` and options."""
    viewport: Viewport | None = None
    """In place of the profile's viewport."""
    scale: Annotated[float, Field(ge=0.1, le=8)] | None = None
    """Device pixels per CSS pixel, in place of the profile's."""
    wait_until: LoadState = "settled"
    """What a navigation waits for. "settled" is the load event, and before a capture also what the page has pending."""
    wait_for: Wait | None = None
    """A selector or a condition to wait for after the first page has loaded, before any step."""
    headers: Annotated[dict[HeaderName, HeaderValue], Field(max_length=100)] = {}
    """Extra request headers, sent only to the origins of the job's URLs and to its `origins`."""
    auth: HttpAuth | None = None
    """Answers HTTP authentication challenges, only from the origins of the job's URLs and from its `origins`."""
    origins: Annotated[list[Origin], Field(max_length=20)] = []
    """More origins that get `headers` and `auth`, such as an API's, or those of the images in `html`."""
    block: Annotated[list[ResourceType], Field(max_length=20)] = []
    """Types of resource that are not loaded."""
    javascript: bool = True
    """If false, the page's own scripts do not run, and its `<noscript>` elements are shown."""
    hide: Annotated[list[Selector], Field(max_length=100)] = []
    """Selectors of elements to leave out of every capture."""
    media: Literal["screen", "print"] | None = None
    """The CSS media type. By default print for a PDF, and screen for all else."""
    dialogs: Literal["dismiss", "accept"] = "dismiss"
    """The answer to every `confirm` and `prompt`."""
    accept_status: Annotated[list[Annotated[int, Field(ge=100, le=599)]], Field(max_length=500)] = []
    """HTTP statuses of 400 and above that a page may have without failing the job."""
    fail_on: Annotated[list[FatalWarning], Field(max_length=10)] = []
    """Warnings that fail the job."""
    diagnostics: Annotated[list[Literal["console", "failed_requests", "trace"]], Field(max_length=3)] = []
    """What to keep as artifacts, to find out why the job behaves as it does."""

    @field_validator("steps")
    @classmethod
    def _check_unique_result_names(cls, steps: list[Step]) -> list[Step]:
        named = [
            (index, step.as_) for index, step in enumerate(steps) if isinstance(step, Evaluate | Extract) and step.as_
        ]
        counts = Counter(name for _, name in named)
        if repeated := next((name for name, count in counts.items() if count > 1), None):
            first, second, *_ = (index for index, name in named if name == repeated)
            raise ValueError(f"steps[{first}] and steps[{second}] have the same `as`; one value would be lost.")
        return steps

    @field_validator("recording")
    @classmethod
    def _forbid_steps_with_recording(cls, recording: Recording | None, info: ValidationInfo) -> Recording | None:
        if recording and info.data.get("steps"):
            raise ValueError("Give `steps` or `recording`, not both.")
        return recording

    @property
    def all_steps(self) -> Sequence[Step | RecordedStep]:
        """Return the steps to run, whether they were written or recorded."""
        return self.recording.steps if self.recording else self.steps

    @property
    def acts(self) -> bool:
        """Return true if the job may change something at the site."""
        return self.params is not None or any(step.acts for step in self.all_steps)

    @property
    def urls(self) -> list[tuple[FieldPath, str]]:
        """Return every URL that the job opens, with its location in the job's JSON."""
        urls: list[tuple[FieldPath, str]] = [(("url",), self.url)] if self.url else []
        for index, step in enumerate(self.all_steps):
            if isinstance(step, Goto | Download) and step.url:
                urls.append((("steps", index, "url"), step.url))
            elif isinstance(step, RecordedNavigate) and step.url != BLANK:
                urls.append((("recording", "steps", index, "url"), step.url))
        return urls

    @property
    def uploads(self) -> list[tuple[FieldPath, str]]:
        """Return the name of every asset that the steps upload, with its location in the job's JSON."""
        names: list[tuple[FieldPath, str]] = []
        for index, step in enumerate(self.all_steps):
            if isinstance(step, UploadStep):
                names += [(("steps", index, "files", number), name) for number, name in enumerate(step.files)]
            elif isinstance(step, RecordedChange) and step.file_name:
                names.append((("recording", "steps", index, "value"), step.file_name))
        return names

    @property
    def named_origins(self) -> set[str]:
        """Return the origins that `headers` and `auth` are for."""
        return {URL(url).origin for _, url in self.urls} | set(self.origins)

    @property
    def secret_names(self) -> set[str]:
        return {name for _, name in (*self.sent_secrets, *self.totp_secrets)}

    @property
    def sent_secrets(self) -> list[tuple[FieldPath, str]]:
        """Return the secrets whose values go to the site, each as its location in the job's JSON and its name."""
        in_auth = [(("auth", "secret"), self.auth.secret)] if self.auth and self.auth.secret else []
        return [*self._find_in_steps("secret"), *in_auth]

    @property
    def totp_secrets(self) -> list[tuple[FieldPath, str]]:
        """Return the secrets that one-time codes are made from, in the same form."""
        return self._find_in_steps("totp")

    def _find_in_steps(self, field: str) -> list[tuple[FieldPath, str]]:
        place = ("recording", "steps") if self.recording else ("steps",)
        names = (getattr(step, field) if isinstance(step, Fill | RecordedChange) else None for step in self.all_steps)
        return [((*place, index, field), name) for index, name in enumerate(names) if name]
