"""Parsing and validating a submitted job. No database access."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from pydantic import AfterValidator, AwareDatetime, BeforeValidator, Field, ValidationError

from apps.core.errors import ErrorDetail, Invalid, TooLarge
from apps.core.job_limits import JobLimits
from apps.core.units import MB
from apps.egress.url_parsing import parse_url
from apps.jobs.admission.job_json import DEFAULT_CLASS as DEFAULT_CLASS
from apps.jobs.admission.job_json import parse_json as parse_json
from apps.jobs.admission.job_json import wrap_recorder_export as wrap_recorder_export
from apps.jobspec import recording_redaction
from apps.jobspec.assets import normalize_name, require_uploads
from apps.jobspec.attempt import HtmlBundle
from apps.jobspec.outcome import TRACE_REFUSED
from apps.jobspec.outputs import Pdf, Screenshot
from apps.jobspec.recording import RecordedSecret, RecordedViewport, Recording
from apps.jobspec.validation import list_faults
from apps.jobspec.work import Work

_MAX_ASSETS = 1000
_NOT_WITH_PARAMS = ("url", "steps", "recording", "secrets", "wait_for", "headers", "auth", "origins")
_MAX_RECORDING_MB = 2
_SCRIPT = re.compile(rb"<(script|iframe|object|embed)\b|[\s\"']on[a-z]{3,30}\s{0,9}=", re.IGNORECASE)
_ABSOLUTE_URL = re.compile(rb"//(?<=[:\"'`=]//)(?!www\.w3\.org/)")

Name = Annotated[str, Field(min_length=1, max_length=63)]


def _reject_numeric_time(value: Any) -> Any:
    # Pydantic would read a number as seconds or milliseconds since 1970, depending on its size.
    if isinstance(value, int | float) or (isinstance(value, str) and ":" not in value):
        raise ValueError("Must be a time with its zone, such as 2027-01-01T09:00:00Z.")
    return value


def _stringify_keys(value: Any) -> Any:
    """Convert a mapping's keys to strings, because YAML parses a step's number as an integer."""
    return {str(key): name for key, name in value.items()} if isinstance(value, dict) else value


class JobRequest(Work):
    """A job. It needs only `url`, `html`, `steps` or `recording`."""

    class_: Name = Field(DEFAULT_CLASS, alias="class")
    """The workload class whose policy it runs under."""
    region: Name | None = None
    """By default, the region of the class's first route."""
    profile: Name | None = None
    """By default, the class's profile."""
    identity: Name | None = None
    """The account whose session and secrets it uses."""
    secrets: Annotated[dict[str, RecordedSecret], Field(max_length=100), BeforeValidator(_stringify_keys)] = {}
    """For a `recording`: the number or a selector of a `change` step, and the identity's secret to type there."""
    html: Annotated[str, Field(min_length=1)] | None = None
    """A document to open in place of `url`."""
    assets: dict[str, str] = {}
    """The files that `html` refers to, or that steps upload: a relative name, and the content in base64."""
    timeout_s: Annotated[float, Field(gt=0)] | None = None
    """How long it may run once it has started. By default, the class's."""
    start_within_s: Annotated[float, Field(gt=0)] | None = None
    """It expires if it has not started by then. The class's `queue.max_age_s` is the default, and caps it."""
    not_before: Annotated[AwareDatetime, Field(strict=False), BeforeValidator(_reject_numeric_time)] | None = None
    """It waits until this time."""
    repeatable: bool = False
    """It is safe to run again after an attempt that may have acted on the site."""
    webhook: Annotated[str, Field(max_length=4096), AfterValidator(parse_url)] | None = None
    """Is told when the job has ended, signed with its submitter's secret. The class's route must allow it."""


@dataclass(frozen=True)
class Upload:
    """A job before validation: its fields, and any files that were sent with them."""

    fields: Any
    size: int = 0
    html: bytes | None = None
    assets: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def class_name(self) -> str:
        if not isinstance(self.fields, dict):
            raise Invalid('A job is a JSON object, such as {"url": "https://example.com"}.')
        if not isinstance(name := self.fields.get("class", DEFAULT_CLASS), str):
            raise Invalid("Must be text.", "class")
        return name


@dataclass(frozen=True)
class Submission:
    """A validated job, with its HTML and assets if it has them."""

    request: JobRequest
    html: bytes | None = None
    assets: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def bundle(self) -> HtmlBundle | None:
        return None if self.html is None else HtmlBundle(self.html, self.assets)

    @property
    def acts(self) -> bool:
        return self.request.acts or (self.bundle is not None and can_act(self.bundle))

    def work(self) -> dict[str, Any]:
        """Return the fields that the browser needs, as they are stored."""
        return self.request.model_dump(mode="json", by_alias=True, exclude_unset=True, include=set(Work.model_fields))

    def digest(self) -> str:
        """Return a hash of the job that does not depend on the order of its fields or on how its files were sent."""
        return self._hash({"wait_until": self.request.wait_until})

    def matching_digests(self) -> Iterator[str]:
        """Yield each digest under which this job may have been stored."""
        yield self.digest()
        # Version 0.1.0 left out `wait_until` if it was missing or "load", which was the default.
        if self.request.wait_until == "load" or "wait_until" not in self.request.model_fields_set:
            yield self._hash({})

    def _hash(self, wait_until: dict[str, str]) -> str:
        exclude = {"html", "assets", "wait_until"}
        fields = self.request.model_dump(mode="json", exclude_defaults=True, exclude=exclude) | wait_until
        files = self.assets if self.html is None else {"": self.html, **self.assets}
        hashes = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        return hashlib.sha256(json.dumps([fields, hashes], sort_keys=True).encode()).hexdigest()


def can_act(bundle: HtmlBundle) -> bool:
    """Return true if a submitted document has both a script and an absolute URL, so that it could post to a site."""
    # Removing zero bytes lets the patterns match UTF-16 too.
    files = (data.replace(b"\0", b"") for data in (bundle.html, *bundle.assets.values()))
    return bool(_SCRIPT.search(bundle.html.replace(b"\0", b""))) and any(map(_ABSOLUTE_URL.search, files))


def parse_submission(upload: Upload, limits: JobLimits) -> Submission:
    """Validate an upload against the class's limits and the job schema. Raise Invalid or TooLarge if it fails."""
    fields = wrap_recorder_export(upload.fields)
    _check_limits(replace(upload, fields=fields), limits)
    if "output" not in fields and not (fields.get("steps") or fields.get("recording") or "params" in fields):
        fields = fields | {"output": "screenshot"}
    try:
        request = JobRequest.model_validate(fields)
    except ValidationError as error:
        raise Invalid.of([_with_output_hint(fault) for fault in list_faults(error, fields)]) from None
    html, assets = _read_html(request, upload), _read_assets(request, upload)
    if html and request.url:
        raise Invalid("Give `url` or `html`, not both.", "html")
    if request.identity and "trace" in request.diagnostics:
        raise Invalid(TRACE_REFUSED.message, "diagnostics")
    if request.params is not None and "trace" in request.diagnostics:
        raise Invalid("A trace would show what the class's function types and sends, so it has none.", "diagnostics")
    if request.params is not None:
        if html or any(getattr(request, name) for name in _NOT_WITH_PARAMS):
            message = "A function opens its own pages, so the job takes no page, steps, `headers`, `auth` or `origins`."
            raise Invalid(message, "params")
        if assets:
            raise Invalid("A function gets no assets. Give it its data in `params`.", "assets")
        return Submission(request)
    if not (html or request.url or request.all_steps):
        raise Invalid("A job needs `url`, `html` or `steps`, a `recording`, or `params` for a function.", "url")
    if request.recording and not (html or request.urls):
        raise Invalid("No page is ever opened. It needs a `navigate` step, or the job a `url`.", "recording")
    if not (html or request.urls):
        raise Invalid("No page is ever opened. Give `url` or `html`, or begin with a `goto` step.", "steps")
    _check_viewports(request, limits)
    require_uploads(request, assets)
    return Submission(_with_secrets(request), html, assets)


def require_origins(request: JobRequest) -> None:
    """Refuse `headers` or `auth` that no origin would get.

    This is for new jobs only. Stored jobs from 0.1.0 may have such headers, and must still run.
    """
    if (request.headers or request.auth) and not request.named_origins:
        name = "auth" if request.auth else "headers"
        message = f"The job opens no URL, so `{name}` would be sent nowhere. List the receivers in `origins`"
        raise Invalid(f'{message}, such as ["https://images.example.com"].', "origins")


def _check_viewports(request: JobRequest, limits: JobLimits) -> None:
    for index, step in enumerate(request.all_steps):
        if isinstance(step, RecordedViewport) and not request.viewport:
            pixels = step.width * step.height * (request.scale or step.device_scale_factor) ** 2
            if pixels > (limit := limits.screenshot_megapixels) * 1_000_000:
                message = f"Step {index + 1} ({step.type}): The window is past the limit of {limit} megapixels."
                raise TooLarge(message, "recording", "steps", index)


def _with_secrets(request: JobRequest) -> JobRequest:
    if not request.secrets:
        return request
    if not request.recording:
        raise Invalid("It belongs to a `recording`. A `fill` step names its own `secret`.", "secrets")
    swapped = recording_redaction.substitute_secrets(request.recording.to_stored_json(), request.secrets)
    return request.model_copy(update={"recording": Recording.model_validate(swapped), "secrets": {}})


def _with_output_hint(fault: ErrorDetail) -> ErrorDetail:
    name = fault.place[0] if len(fault.place) == 1 else None
    if name not in JobRequest.model_fields and (name in Screenshot.model_fields or name in Pdf.model_fields):
        return ErrorDetail(fault.place, f"Unknown field. It is an option of the output: `output.{name}`.")
    return fault


def _check_limits(upload: Upload, limits: JobLimits) -> None:
    """Check the size limits. This runs before validation, whose cost grows with the input."""
    if upload.size > limits.request_mb * MB:
        raise TooLarge(f"The request is past the limit of {limits.request_mb} MB.")
    for holder, place in ((upload.fields, ()), (upload.fields.get("recording"), ("recording",))):
        steps = holder.get("steps") if isinstance(holder, dict) else None
        if isinstance(steps, list) and len(steps) > limits.steps:
            raise TooLarge(f"{len(steps)} steps are past the limit of {limits.steps}.", *place, "steps")
    assets = upload.fields.get("assets")
    if len(upload.assets) + (len(assets) if isinstance(assets, dict) else 0) > _MAX_ASSETS:
        raise TooLarge(f"There are more than the limit of {_MAX_ASSETS} assets.", "assets")
    level = [upload.fields]
    for _ in range(limits.json_depth):
        contents = (outer.values() if isinstance(outer, dict) else outer for outer in level)
        level = [inner for values in contents for inner in values if isinstance(inner, dict | list)]
        if not level:
            break
    if level:
        raise TooLarge(f"The JSON is nested past the limit of {limits.json_depth} levels.")
    if len(json.dumps(upload.fields.get("recording"), default=str, skipkeys=True)) > _MAX_RECORDING_MB * MB:
        raise TooLarge(f"It is past the limit of {_MAX_RECORDING_MB} MB.", "recording")


def _read_html(request: JobRequest, upload: Upload) -> bytes | None:
    if request.html is not None and upload.html is not None:
        raise Invalid("It is given twice: as a field and as a file.", "html")
    if upload.html == b"":
        raise Invalid("Must not be empty.", "html")
    return upload.html if request.html is None else request.html.encode()


def _read_assets(request: JobRequest, upload: Upload) -> dict[str, bytes]:
    files = [*((name, _decode_asset(name, text)) for name, text in request.assets.items()), *upload.assets.items()]
    assets: dict[str, bytes] = {}
    for name, data in files:
        if assets.setdefault(normalize_name(name), data) != data:
            raise Invalid("Two different assets have this name.", "assets", name[:100])
    return assets


def _decode_asset(name: str, text: str) -> bytes:
    try:
        # The `base64` command and MIME encoders wrap their lines.
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise Invalid("Must be the file's content in base64.", "assets", name[:100]) from None
