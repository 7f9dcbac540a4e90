"""Build the curl command that submits a job."""

import json
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

MAX_INLINE_BYTES = 4000
_EXTENSIONS = {"screenshot": "png", "pdf": "pdf", "content": "html"}
_FORMAT_EXTENSIONS = {"jpeg": "jpg", "webp": "webp", "text": "txt", "markdown": "md"}
_WAIT_S = 60


class CurlCommand(NamedTuple):
    text: str
    files: list[str]
    """The files that the command reads from the current folder."""


def build_command(api_url: str, job: dict[str, Any], html: bytes | None, assets: Sequence[str]) -> CurlCommand:
    """Build a command that uses `$TOKEN`. Its JSON is ASCII, so a terminal neither interprets nor hides any of it."""
    output = job.get("output") or {}
    output = {"type": output} if isinstance(output, str) else output
    is_capture = bool(output) and not job.keys() & {"steps", "recording", "params", "diagnostics"}
    endpoint = output["type"] if is_capture else "jobs"
    parts = [f"curl --fail-with-body {shlex.quote(api_url + endpoint)}", '-H "Authorization: Bearer $TOKEN"']
    if not is_capture:
        parts.append(f"-H 'Prefer: wait={_WAIT_S}'")
    files = []
    if html is not None and len(html) <= MAX_INLINE_BYTES:
        job = job | {"html": html.decode(errors="replace")}
    elif html is not None:
        files.append("page.html")
    body, is_multipart = json.dumps(job), bool(files or assets)
    if len(body) > 10 * MAX_INLINE_BYTES:
        parts.append("-F job=@job.json" if is_multipart else "-d @job.json")
        files.append("job.json")
    else:
        parts.append(f"--form-string {shlex.quote('job=' + body)}" if is_multipart else f"-d {shlex.quote(body)}")
    if "page.html" in files:
        parts.append("-F html=@page.html")
    for name in assets:
        quoted = '"' + name.replace('"', r"\"") + '"'
        parts.append(f"-F {shlex.quote(f'assets=@{quoted};filename={quoted}')}")
    if is_capture:
        parts.append(f"-o output.{_FORMAT_EXTENSIONS.get(output.get('format', ''), _EXTENSIONS[output['type']])}")
    return CurlCommand(" \\\n  ".join(parts), files)
