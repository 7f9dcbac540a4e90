"""Reading and completing a job's JSON before it is validated. `loadline submit` uses it, so it imports no schema."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from apps.core.errors import Invalid, TooLarge
from apps.core.job_limits import JobLimits

DEFAULT_CLASS = "default"
_MAX_JSON_VALUES = 1_000_000
"""Per document. A value of three bytes, such as `[],`, takes over twenty times that in memory."""
_STRING_OR_SEPARATOR = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([,\[{])', re.DOTALL)
_RECORDER_EXPORT_FIELDS = ("title", "steps", "timeout", "selectorAttribute")


def parse_json(text: bytes | str, *place: str) -> Any:
    if isinstance(text, bytes) and len(text) > _MAX_JSON_VALUES:
        separators = (match for match in _STRING_OR_SEPARATOR.finditer(text) if match.lastindex)
        if next(itertools.islice(separators, _MAX_JSON_VALUES, None), None):
            raise TooLarge(f"The JSON is past the limit of {_MAX_JSON_VALUES:,} values.", *place)
    try:
        return json.loads(
            text, object_pairs_hook=_reject_duplicate_keys, parse_int=_parse_integer, parse_constant=_refuse_constant
        )
    except RecursionError:
        raise TooLarge(f"The JSON is nested past the limit of {JobLimits.json_depth} levels.", *place) from None
    except ValueError as error:
        raise Invalid(f"This is not valid JSON: {error}.", *place) from None


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f"the key {key[:100]!r} appears twice in one object")
        members[key] = value
    return members


def _parse_integer(text: str) -> int | float:
    try:
        return int(text)
    except ValueError:  # Python refuses thousands of digits. As infinity, the number is refused with its field's path
        return float(text)


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a number")


def with_output(fields: dict[str, Any], wanted: Mapping[str, str]) -> dict[str, Any]:
    """Return the fields with the output that an endpoint or a file name implies, keeping the job's own options."""
    output = fields.get("output") or {}
    if isinstance(output, str):
        output = {"type": output}
    if not isinstance(output, dict):
        return fields  # validation will report it
    for key, value in wanted.items():
        if output.get(key, value) != value:
            raise Invalid(f"Must be {value!r} here, or left out.", "output", key)
    return fields | {"output": output | dict(wanted)}


def wrap_recorder_export(fields: dict[str, Any]) -> dict[str, Any]:
    """Turn a bare export of Chrome's Recorder into a job with a `recording` field, keeping any other fields."""
    steps = fields.get("steps")
    if "title" not in fields or "recording" in fields or not isinstance(steps, list):
        return fields
    if steps and not any(isinstance(step, dict) and "type" in step and "do" not in step for step in steps[:100]):
        return fields
    export = {name: fields[name] for name in _RECORDER_EXPORT_FIELDS if name in fields}
    return {name: value for name, value in fields.items() if name not in export} | {"recording": export}
