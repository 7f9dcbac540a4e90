"""Reading the `html` of jobs in a large JSON body straight into UTF-8.

Python stores a string that has one emoji at four bytes a character, so parsing 45 MB of HTML would take 360 MB or more.
"""

import io
import json
import re
import secrets
from contextlib import suppress
from typing import Any

from apps.core.errors import Invalid
from apps.core.units import MB
from apps.jobs.admission.job_json import parse_json

_MIN_HTML_BYTES = 1024
_HTML_MEMBER = re.compile(rb'"html"\s*+:\s*+"((?:[^"\\]++|\\.)*+)"', re.DOTALL)
# Up to 1 MB of a JSON string, which does not end inside a character, an escape or a surrogate pair.
_STRING_CHUNK = re.compile(
    rb"(?:[^\\]{1,4096}+[\x80-\xbf]{0,3}+|\\u[dD][89abAB]..\\u....|\\u....|\\.){1,256}+", re.DOTALL
)


def parse_jobs(data: bytes) -> Any:
    """Parse a job or a list of jobs as `parse_json` does, except that a job's `html` may be bytes."""
    if len(data) > MB:
        # After an error the original is parsed, so that the message has the right position.
        with suppress(ValueError, Invalid):
            return _parse_with_placeholders(data)
    return parse_json(data)


def split_html(fields: Any) -> tuple[Any, bytes | None]:
    """Return the job's other fields and its `html`, if `parse_jobs` gave that as bytes."""
    if isinstance(fields, dict) and isinstance(fields.get("html"), bytes):
        return {name: value for name, value in fields.items() if name != "html"}, fields["html"]
    return fields, None


def _parse_with_placeholders(data: bytes) -> Any:
    spans: dict[str, tuple[int, int]] = {}
    rest, position = [], 0
    for member in _HTML_MEMBER.finditer(data):
        start, end = member.span(1)
        if end - start >= _MIN_HTML_BYTES:
            spans[placeholder := secrets.token_hex(16)] = start, end
            rest += [data[position:start], placeholder.encode()]
            position = end
    parsed = parse_json(b"".join([*rest, data[position:]]))
    for job in parsed if isinstance(parsed, list) else [parsed]:
        if isinstance(job, dict) and isinstance(html := job.get("html"), str) and html in spans:
            job["html"] = _unescape(data, *spans.pop(html))
    if spans:
        raise ValueError("Something other than a job has a member named `html`.")
    return parsed


def _unescape(data: bytes, start: int, end: int) -> bytes:
    html = io.BytesIO()
    for chunk in _STRING_CHUNK.finditer(data, start, end):
        html.write(json.loads(f'"{chunk[0].decode()}"').encode())
    return html.getvalue()
