"""The progress bar, status lines and summary of `loadline submit`."""

import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from typing import Any

from apps.core.rendering.formats import escape_unprintable
from controlplane.client import LoadlineError

_REPEAT_S = 30


def print_line(text: str) -> None:
    # One write, since several threads print. The progress bar replaces sys.stderr, to keep these lines above itself.
    sys.stderr.write(f"{escape_unprintable(text)}\n")


def print_warnings(result: dict[str, Any], prefix: str = "") -> None:
    for warning in result["warnings"]:
        print_line(f"{prefix}warning: {warning['code']}: {warning['message']}")


class RetryReporter:
    """Prints why the client is waiting to retry, at most once in 30 s for each error code."""

    def __init__(self) -> None:
        self._reported_at: dict[str, float] = {}

    def __call__(self, error: LoadlineError, delay_s: float) -> None:
        if error.code not in self._reported_at or time.monotonic() - self._reported_at[error.code] > _REPEAT_S:
            self._reported_at[error.code] = time.monotonic()
            print_line(f"Waiting to try again. {error}")


def show_progress(rows: Iterator[dict[str, Any]], done: int, total: int) -> None:
    """Consume the results, showing a progress bar on a terminal and otherwise a line for each job."""
    # Imported here, since a single job has no progress bar.
    from rich.console import Console  # noqa: PLC0415
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn  # noqa: PLC0415

    is_terminal = sys.stderr.isatty()
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeRemainingColumn()
    bar = Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    task, failed = bar.add_task("", total=total, completed=done), 0
    with bar if is_terminal else nullcontext():
        for count, row in enumerate(rows, done + 1):
            failed += bool(row["error"])
            bar.update(task, completed=count, description=f"{failed} failed" if failed else "")
            prefix = f"line {row['line']}" if is_terminal else f"[{count}/{total}] line {row['line']}"
            print_warnings(row, f"{prefix}: ")
            if row["error"]:
                print_line(f"{prefix}: {row['error']['code']}: {row['error']['message']}")
            elif not is_terminal:
                note = " (may be incomplete)" if row["incomplete"] else ""
                print_line(f"{prefix}: {', '.join(row['files']) or 'succeeded'}{note}")


def count_results(rows: Iterable[dict[str, Any]]) -> dict[str, Any]:
    total, succeeded, incomplete, errors = 0, 0, 0, Counter[str]()
    for row in rows:
        total += 1
        if row["error"]:
            errors[row["error"]["code"]] += 1
        elif row["state"]:
            succeeded += 1
            incomplete += row["incomplete"]
    failed = errors.total()
    left = total - succeeded - failed
    counts = {"total": total, "succeeded": succeeded, "incomplete": incomplete, "failed": failed, "left": left}
    return {**counts, "errors": dict(errors)}


def format_summary(counts: dict[str, Any]) -> str:
    causes = ", ".join(f"{count} {code}" for code, count in Counter(counts["errors"]).most_common())
    parts = [
        f"{counts['succeeded']} of {counts['total']} succeeded",
        counts["incomplete"] and f"{counts['incomplete']} of them may be incomplete",
        counts["failed"] and f"{counts['failed']} failed ({causes})",
        counts["left"] and f"{counts['left']} left",
    ]
    return f"{', '.join(filter(None, parts))}."
