"""Turn the URL or file and the options of `loadline submit` into a job or a list of jobs."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from apps.core.errors import Invalid, Refusal
from apps.jobs.admission.job_json import parse_json, with_output
from controlplane.submit import list_parsing
from controlplane.submit.asset_folder import with_assets
from controlplane.submit.list_parsing import ListedJob

OUTPUTS: dict[str, dict[str, str]] = {
    "png": {"type": "screenshot", "format": "png"},
    "jpg": {"type": "screenshot", "format": "jpeg"},
    "jpeg": {"type": "screenshot", "format": "jpeg"},
    "webp": {"type": "screenshot", "format": "webp"},
    "pdf": {"type": "pdf"},
    "html": {"type": "content"},
    "htm": {"type": "content"},
    "txt": {"type": "content", "format": "text"},
    "text": {"type": "content", "format": "text"},
    "md": {"type": "content", "format": "markdown"},
    "markdown": {"type": "content", "format": "markdown"},
}
_HTML_SUFFIXES = (".html", ".htm", ".xhtml")
_LIST_PARSERS = {
    ".txt": list_parsing.parse_text,
    ".csv": list_parsing.parse_csv,
    ".jsonl": list_parsing.parse_json_lines,
    ".ndjson": list_parsing.parse_json_lines,
}
_SUFFIXES = (*_HTML_SUFFIXES, ".json", *_LIST_PARSERS)


def read(source: str) -> dict[str, Any] | list[ListedJob]:
    if source == "-":
        return list_parsing.parse_text(sys.stdin.buffer.read(), "standard input")
    path = Path(source)
    suffix = path.suffix.lower()
    if not os.path.isfile(source):  # noqa: PTH113 (Path.is_file raises on an address too long for a file name)
        # `page.html` would pass for a host name, while `example.com/page.html` is an address.
        looks_local = source.startswith((".", "/", "~")) or "." not in path.parent.as_posix().strip(".")
        if suffix in _SUFFIXES and ":" not in source and looks_local:
            raise Invalid(f"There is no file {source}.")
        return {"url": source}
    if suffix not in _SUFFIXES:
        raise Invalid(f"{source} is none of {', '.join(_SUFFIXES)}. A list under another name can go to `submit -`.")
    if suffix in _HTML_SUFFIXES:
        return {"html": path}
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Invalid(f"Cannot read {source}: {error.strerror}.") from None
    if suffix in _LIST_PARSERS:
        return _LIST_PARSERS[suffix](data, source)
    value = parse_json(data, source)
    return list_parsing.parse_json_list(value, source) if isinstance(value, list) else list_parsing.parse_job(value)


def get_extension(path: Path) -> str:
    return path.suffix.lower().removeprefix(".")


def apply_options(job: dict[str, Any], overrides: dict[str, Any], output_type: str | None) -> dict[str, Any]:
    """Return the job with the command line's options applied. They override the file's fields."""
    job = job | overrides
    if output_type in ("html", "htm"):
        # This only refuses another format. Adding the default one would make a list's journal see a new job.
        with_output(job, {"type": "content", "format": "html"})
    return with_output(job, OUTPUTS[output_type]) if output_type else job


def apply_options_to_list(
    entries: list[ListedJob], overrides: dict[str, Any], output_type: str | None, assets: Path | None
) -> Iterator[ListedJob]:
    for line, job in entries:
        try:
            yield ListedJob(line, with_assets(apply_options(job, overrides, output_type), assets))
        except Refusal as refusal:
            raise Invalid(str(refusal), f"line {line}") from None
