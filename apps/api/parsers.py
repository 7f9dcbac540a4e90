"""Parse a request's query parameters, and its JSON or multipart body."""

import io
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, TypeVar

from django.core.files.uploadedfile import UploadedFile
from django.core.files.uploadhandler import FileUploadHandler
from django.http import multipartparser
from drf_spectacular.utils import OpenApiParameter
from pydantic import BaseModel
from rest_framework.negotiation import BaseContentNegotiation
from rest_framework.renderers import BaseRenderer
from rest_framework.request import Request

from apps.core.errors import Invalid
from apps.jobs.admission.inline_html import parse_jobs, split_html
from apps.jobs.admission.job_json import parse_json
from apps.jobs.admission.parsing import Upload
from apps.jobspec.validation import validate_model

Body = TypeVar("Body", bound=BaseModel)
REASON = OpenApiParameter("reason", str, description="Why, for the log.")
_NON_ASSET_PARTS = ("job", "html")
_RAW_ENCODING = "latin-1"
"""Round-trips any bytes. With UTF-8, Django would replace the invalid bytes in a text part."""


class SingleFormatNegotiation(BaseContentNegotiation):
    """Ignore Accept: each endpoint has one format. Views parse `request.body`, so `curl -d` needs no Content-Type."""

    def select_renderer(
        self, request: Request, renderers: Iterable[BaseRenderer], format_suffix: str | None = None
    ) -> tuple[BaseRenderer, str]:
        renderer = next(iter(renderers))
        return renderer, renderer.media_type


def parse_query(request: Request, *known: str) -> dict[str, str]:
    """Return the query parameters, and reject unknown ones: ignoring a misspelt `profile` deletes every session."""
    for name, value in request.query_params.items():
        if name not in known:
            raise Invalid(f"Unknown parameter. This request takes: {', '.join(known) or 'none'}.", name[:100])
        if not value and name != "reason":
            raise Invalid("Must not be empty.", name)
    return request.query_params.dict()


def require_empty_request(request: Request) -> None:
    parse_query(request)
    if request.body and (body := parse_json(request.body)) != {}:
        raise Invalid("This request takes no body.", *([next(iter(body))[:100]] if isinstance(body, dict) else []))


def parse_confirm(request: Request, *other_params: str) -> bool:
    """Return `?confirm`, and reject any parameter but that and `other_params`."""
    value = parse_query(request, "confirm", *other_params).get("confirm", "false").lower()
    if value not in ("true", "false"):
        raise Invalid("Must be true or false.", "confirm")
    return value == "true"


def parse_confirm_and_reason(request: Request) -> tuple[bool, str]:
    return parse_confirm(request, "reason"), request.query_params.get("reason", "")


def parse_body(model: type[Body], request: Request) -> Body:
    return validate_model(model, parse_json(request.body or b"{}"))


class _InMemoryUploadHandler(FileUploadHandler):
    """Collect each uploaded file in memory under its original name. Names are never used as paths."""

    def __init__(self) -> None:
        super().__init__()
        self.files: list[tuple[str, str, io.BytesIO]] = []

    def new_file(self, field_name: str, file_name: str, *args: Any, **kwargs: Any) -> None:
        self.files.append((_decode_name(field_name), _decode_name(file_name), io.BytesIO()))

    def receive_data_chunk(self, raw_data: bytes, start: int) -> None:
        self.files[-1][2].write(raw_data)

    def file_complete(self, file_size: int) -> UploadedFile:
        return UploadedFile(name="collected")


class _PathPreservingParser(multipartparser.MultiPartParser):
    def sanitize_file_name(self, file_name: str) -> str:
        return file_name


def read_upload(request: Request) -> Upload:
    body = request.body
    if not request.content_type.lower().startswith("multipart/"):
        fields, html = split_html(parse_jobs(body) if body else None)
        return Upload(fields, len(body), html)
    return _read_multipart(request.content_type, body)


def _read_multipart(content_type: str, body: bytes) -> Upload:
    parts = _InMemoryUploadHandler()
    try:
        # A chunked request has no Content-Length, and Django reads nothing from a body without one.
        meta = {"CONTENT_TYPE": content_type, "CONTENT_LENGTH": len(body)}
        texts, complete = _PathPreservingParser(meta, io.BytesIO(body), [parts], _RAW_ENCODING).parse()
    except multipartparser.MultiPartParserError as error:
        raise Invalid(f"This is not a valid multipart body: {error}") from None
    if sum(len(files) for _, files in complete.lists()) != len(parts.files):
        raise Invalid("The multipart body ends in the middle of a file.")

    fields: dict[str, Any] = {}
    files: dict[str, bytes] = {}
    assets: dict[str, bytes] = {}
    for sent_name, values in texts.lists():
        for value in values:
            name, data = _decode_name(sent_name), value.encode(_RAW_ENCODING)
            if name in _NON_ASSET_PARTS:
                _set_once(files, name, data)
            else:
                _set_once(fields, name, _parse_field(name, data))
    for field, file_name, content in parts.files:
        target = files if field in _NON_ASSET_PARTS else assets
        _set_once(target, file_name if field == "assets" else field, content.getvalue())
    job = parse_json(files.get("job", b"{}"), "job")
    if not isinstance(job, dict):
        raise Invalid("Must be a JSON object.", "job")
    for name, value in fields.items():
        _set_once(job, name, value)
    return Upload(job, len(body), files.get("html"), assets)


def _parse_field(name: str, data: bytes) -> Any:
    """Parse a form field such as `timeout_s=10` or `output=pdf`. Names stay strings even if they look like numbers."""
    text = _decode_utf8(data, name[:100])
    with suppress(Invalid):
        return text if name in ("class", "region", "profile", "identity") else parse_json(text)
    return text


def _decode_name(name: str) -> str:
    return _decode_utf8(name.encode(_RAW_ENCODING))


def _decode_utf8(data: bytes, *place: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise Invalid("A multipart body's names and fields must be UTF-8.", *place) from None


def _set_once(target: dict[str, Any], name: str, value: Any) -> None:
    if name in target:
        raise Invalid("It is given twice.", name[:100])
    target[name] = value
