"""Format counts, lists, durations, times and commands for messages."""

import shlex
from collections.abc import Sequence
from datetime import UTC, datetime

_UNITS = ((86_400, "days"), (3600, "h"), (60, "min"))


def pluralize(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def join_truncated(names: Sequence[str], limit: int = 5) -> str:
    """Join the first few names and count the rest, as in `a, b and 3 more`."""
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit of which it has at least two, as in `119 s` or `2.5 min`."""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    size, unit = next((pair for pair in _UNITS if seconds >= 2 * pair[0]), (1, "s"))
    return f"{round(seconds / size, 1 if size == 1 or seconds < 10 * size else 0):g} {unit}"


def format_utc(time: datetime) -> str:
    """Format a time to the minute, as in `2030-01-31 09:05 UTC`."""
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def format_command(*words: object) -> str:
    return shlex.join(["loadline", *map(str, words)])


def escape_unprintable(text: str) -> str:
    """Replace control characters with their escaped form, so that a terminal does not interpret them."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
