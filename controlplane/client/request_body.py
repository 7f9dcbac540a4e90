"""Encode a job as the body of an HTTP request."""

import base64
import json
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from controlplane.client.errors import LoadlineError

Request = Mapping[str, Any] | str
"""A job's fields, or only its `url`. `html` and the values of `assets` may also be bytes or a Path."""


def to_fields(request: Request) -> dict[str, Any]:
    if isinstance(request, str):
        return {"url": request}
    if not isinstance(request, Mapping):
        raise LoadlineError("invalid", f"A job is a dict or a URL, and this is of type {type(request).__name__}.")
    return dict(request)


def build_body(request: Request) -> dict[str, Any]:
    """Return the body as httpx arguments. Files go as multipart, since base64 would use a third of the size limit."""
    fields = to_fields(request)
    files: list[tuple[str, tuple[str, bytes]]] = []
    if isinstance(fields.get("html"), bytes | Path):
        files.append(("html", ("html", _read_file(fields.pop("html"), "html"))))
    if isinstance(assets := fields.get("assets"), Mapping):
        fields["assets"] = {}
        for name, asset in assets.items():
            if not isinstance(asset, bytes | Path):
                fields["assets"][name] = asset
            elif _is_safe_multipart_filename(name):
                files.append(("assets", (name, _read_file(asset, "assets"))))
            else:
                fields["assets"][name] = base64.b64encode(_read_file(asset, "assets")).decode()
    try:
        text = json.dumps(fields, allow_nan=False, default=_json_default)
    except (TypeError, ValueError, RecursionError) as error:
        raise LoadlineError("invalid", f"The job cannot be written as JSON: {error}.") from None
    return {"data": {"job": text}, "files": files} if files else {"content": text}


def _is_safe_multipart_filename(name: str) -> bool:
    return bool(name) and name == name.strip() and name.isprintable() and not {'"', "\\"} & set(name)


def _read_file(file: bytes | Path, field: str) -> bytes:
    try:
        return file if isinstance(file, bytes) else file.read_bytes()
    except OSError as error:
        raise LoadlineError("invalid", f"Cannot read {error.filename}: {error.strerror}.", field) from None


def _json_default(value: object) -> str:
    if isinstance(value, datetime):
        return value.isoformat()
    raise TypeError(f"it holds a value of type {type(value).__name__}")
