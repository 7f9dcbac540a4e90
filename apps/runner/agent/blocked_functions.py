"""Detect a Python function that blocks its worker's event loop. The worker cannot enforce that timeout itself."""

from pathlib import Path

from apps.browser.steps import function_marker
from apps.core.failures import ErrorKind, Failure
from apps.fleet.models import Group
from apps.jobs.lifecycle import leases

REASON = "function_blocked"
MIN_SILENCE_S = 4
"""Two missed heartbeats."""
MAX_SILENCE_S = 10
"""Soon after this, the leases of all the worker's jobs would lapse without a recorded cause."""


def find_blocking_leases(group: Group, silent_s: float) -> dict[int, Failure] | None:
    """Return a failure for each lease whose function has blocked the worker for too long, or None if none has.

    The result is empty if the worker is blocked but it is not known by which job.
    """
    if silent_s < MIN_SILENCE_S:
        return None
    running = leases.get_function_leases(group)
    marked = function_marker.read_marker(Path(group.folder))
    is_overdue = bool(marked and running.get(marked))
    if not (running or marked) or (silent_s < MAX_SILENCE_S and not is_overdue):
        return None
    # A task or a callback that the function started itself is not marked.
    suspects = [lease_id for lease_id, is_late in running.items() if is_late or len(running) == 1]
    blamed = [marked] if marked else suspects
    how_long = "past the timeout" if is_overdue else f"for {MAX_SILENCE_S} s"
    message = (
        f"The function kept its worker busy {how_long} without an `await`, so the worker was killed. "
        "Run what blocks with `asyncio.to_thread`."
    )
    return dict.fromkeys(blamed, Failure(ErrorKind.TIMEOUT, "timeout", message, permanent=True))
