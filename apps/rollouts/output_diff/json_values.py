"""Compare the JSON values that jobs return: constant parts must stay equal, and varying parts must keep their type."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from apps.rollouts.output_diff.text import compare_words, count_words
from apps.rollouts.output_diff.variation import MIN_DIFFERING_RUNS, AspectResult, compare_by_count, is_beyond_chance

JsonPath = tuple[str | int | None, ...]
_MAX_CHILDREN = 1000


def compare_values(baseline: Sequence[Any], candidate: Sequence[Any]) -> list[AspectResult]:
    types = {_get_json_type(value) for value in baseline}
    retyped = [len(types) == 1 and _get_json_type(value) not in types for value in candidate]
    results = [compare_by_count("type", retyped, "Of another type")]
    if all(_is_equal(baseline[0], value) for value in baseline):
        changed = [not _is_equal(baseline[0], value) for value in candidate]
        return [*results, compare_by_count("value", changed, "Constant in baseline runs, and different")]
    emptied = [_is_empty(value) for value in candidate]
    if all(map(_has_content, baseline)) and sum(emptied) >= MIN_DIFFERING_RUNS:
        return [*results, compare_by_count("value", emptied, "Never empty in baseline runs, and empty")]
    if all(isinstance(value, str) for value in (*baseline, *candidate)):
        return [*results, compare_words(list(map(count_words, baseline)), list(map(count_words, candidate)))]
    if types not in ({list}, {dict}):
        return [*results, AspectResult("value", False, "Nothing can be told: it varies between baseline runs.")]
    faults = [_find_differing_paths(baseline, value) for value in candidate]
    summary = f"It varies between baseline runs; constant parts that differ: {max(map(len, faults)):,}."
    differs = is_beyond_chance(faults, baseline, _find_differing_paths, 0)
    return [*results, AspectResult("value", differs, summary, [bool(fault) for fault in faults])]


def _is_empty(value: Any) -> bool:
    return isinstance(value, str | list | dict) and not value


def _has_content(value: Any) -> bool:
    """Return true if the value is not expected ever to be empty, as a list of one or two items may be."""
    return isinstance(value, str | list | dict) and len(value) > (2 if isinstance(value, list) else 0)


def _get_json_type(value: Any) -> type:
    # JSON has one number type, and a random number is sometimes whole.
    return float if type(value) is int else type(value)


def _is_equal(one: Any, other: Any) -> bool:
    if _get_json_type(one) is not _get_json_type(other):
        return False
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_is_equal(one[key], other[key]) for key in one)
    if isinstance(one, list):
        return len(one) == len(other) and all(map(_is_equal, one, other))
    if isinstance(one, float) and isinstance(other, float):
        return math.isclose(one, other)  # versions of V8 round the last digit differently
    return bool(one == other)


def _find_differing_paths(baseline: Sequence[Any], value: Any) -> set[JsonPath]:
    return set(_walk(baseline, value, ()))


def _walk(baseline: Sequence[Any], value: Any, path: JsonPath) -> Iterator[JsonPath]:
    first = baseline[0]
    if any(_get_json_type(other) is not _get_json_type(first) for other in baseline):
        return
    if _get_json_type(value) is not _get_json_type(first) or (_is_empty(value) and all(map(_has_content, baseline))):
        yield path
    elif isinstance(first, dict):
        for key in [key for key in first if all(key in other for other in baseline)][:_MAX_CHILDREN]:
            if key in value:
                yield from _walk([other[key] for other in baseline], value[key], (*path, key))
            else:
                yield (*path, key)
    elif isinstance(first, list):
        yield from _walk_list(baseline, value, path)
    elif all(_is_equal(first, other) for other in baseline) and not _is_equal(first, value):
        yield path


def _walk_list(baseline: Sequence[list[Any]], value: list[Any], path: JsonPath) -> Iterator[JsonPath]:
    if len({len(other) for other in baseline}) == 1:
        if len(value) != len(baseline[0]):
            yield path
        for index, item in enumerate(value[: min(len(baseline[0]), _MAX_CHILDREN)]):
            yield from _walk([other[index] for other in baseline], item, (*path, index))
    else:
        # Positions mean nothing in lists of varying length, so compare each item with what all items have in common.
        items = [item for other in baseline for item in other[:10]]
        if len(items) >= len(baseline):
            for item in value[:10]:
                yield from _walk(items, item, (*path, None))
