"""Parse lists of URLs or jobs from text, CSV, JSON and JSON Lines files."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from apps.core.errors import ErrorDetail, Invalid, Refusal
from apps.egress.url_parsing import parse_url
from apps.jobs.admission.job_json import parse_json, wrap_recorder_export

_MAX_ERRORS = 10
_LINE_BREAK = re.compile(r"\r\n|\r|\n")
# Whitespace, plus zero-width characters from pasting, byte order marks of concatenated files, and DOS's end of file.
_PADDING = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\u200b\u200e\u200f\u2060\ufeff\x1a"
_HEADING = re.compile(r"((page|site|web) ?)?(url|link|address|page|site|website|domain)(s|es)?:?", re.IGNORECASE)
# Stricter than an address bar, which takes any word for a host and any number for an IPv4 address.
_HOST = re.compile(r"(localhost|[^/@]+\.[^\W\d][\w-]+\.?|\d+(\.\d+){3}|\[.+\]|[^/@]+:\d+)([/?#]|$)", re.IGNORECASE)


class ListedJob(NamedTuple):
    line: int
    """Counted from 1. In a JSON list, the item's position."""
    job: dict[str, Any]


def parse_job(value: Any) -> dict[str, Any]:
    """Return the job for a JSON value, which may also be an export of Chrome's Recorder."""
    if not isinstance(value, dict):
        raise Invalid('A job is a JSON object, such as {"url": "https://example.com"}.')
    return wrap_recorder_export(value)


def parse_json_list(values: list[Any], name: str) -> list[ListedJob]:
    return _parse_all(enumerate(values, 1), _parse_job_or_url, name, "item")


def parse_json_lines(data: bytes, name: str) -> list[ListedJob]:
    return _parse_all(_read_lines(data, name), lambda line: _parse_job_or_url(parse_json(line)), name, "line")


def parse_text(data: bytes, name: str) -> list[ListedJob]:
    lines = list(_read_lines(data, name))
    if lines and lines[0][1].startswith("{"):
        return parse_json_lines(data, name)
    if lines and _HEADING.fullmatch(lines[0][1]):
        del lines[0]
    return _parse_all(lines, lambda line: _parse_url_job(re.split(r"\s#", line)[0]), name, "line")


def parse_csv(data: bytes, name: str) -> list[ListedJob]:
    # A spreadsheet pads each row to the widest that it ever had, and may name its separator on the first line.
    rows = [(number, row) for number, line in _read_lines(data, name) if (row := _without_empty_cells(line))]
    rows = [(number, row) for number, row in rows if row != "sep=" and not row.lstrip('"').startswith("#")]
    # A heading must have no URL punctuation, so that a mistyped first URL is not skipped as a heading.
    if rows and re.fullmatch(r"[^\W\d][\w ()-]*", heading := rows[0][1].strip('"')) and not _HOST.match(heading):
        del rows[0]
    return _parse_all(rows, lambda row: _parse_url_job(_parse_single_cell(row)), name, "line")


def _read_lines(data: bytes, name: str) -> Iterator[tuple[int, str]]:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = len(error.object[: error.start + 1].splitlines())
        raise Invalid("This is not UTF-8. Save the file as that.", f"{name}, line {number}") from None
    for number, padded in enumerate(_LINE_BREAK.split(text), 1):
        if (line := padded.strip(_PADDING)) and not line.startswith("#"):
            yield number, line


def _without_empty_cells(line: str) -> str:
    if not line.strip(_PADDING + ',;"'):
        return ""
    row = line.strip(_PADDING + ",;")
    while row.endswith((',""', ';""')):
        row = row[:-3]
    return row


def _parse_single_cell(row: str) -> str:
    try:
        cells = next(csv.reader([row], strict=True))
    except csv.Error:
        cells = []
    if len(cells) != 1 or (not row.startswith('"') and re.search("[;\t|]", row)):
        raise Invalid("This is not one column. Keep only the URLs, and put quotes around one that has `,` or `;`.")
    return cells[0]


def _parse_job_or_url(value: Any) -> dict[str, Any]:
    return _parse_url_job(value) if isinstance(value, str) else parse_job(value)


def _parse_url_job(text: str) -> dict[str, Any]:
    url = text.strip(_PADDING)
    if re.search(r"\s", url):
        raise Invalid("This is not one URL. Write a space in a URL as %20, and begin a comment with #.")
    try:
        parsed = parse_url(url)
    except ValueError as error:
        raise Invalid(str(error)) from None
    if not (re.match("https?://", url, re.IGNORECASE) or _HOST.match(url)):
        raise Invalid("This is not a URL. Begin one with https://, and a comment with #.")
    return {"url": parsed}


def _parse_all(
    numbered: Iterable[tuple[int, Any]], parse: Callable[[Any], dict[str, Any]], name: str, unit: str
) -> list[ListedJob]:
    """Parse every item before any job runs, and report the invalid ones together."""
    entries, errors = [], []
    for number, value in numbered:
        try:
            entries.append(ListedJob(number, parse(value)))
        except Refusal as refusal:
            errors.append(ErrorDetail((f"{name}, {unit} {number}",), str(refusal)))
            if len(errors) == _MAX_ERRORS:
                break
    if errors:
        raise Invalid.of(errors)
    if not entries:
        raise Invalid(f"There is no URL or job in {name}.")
    return entries
