"""Holding a Python function to its deadline from outside. One that blocks its worker cannot be stopped from within."""

from pathlib import Path

from apps.browser.steps import function_marker
from apps.core.failures import ErrorKind, Failure
from apps.fleet.models import Group
from apps.jobs.lifecycle import leases

REASON = "function_blocked"
MIN_SILENCE_S = 4
"""Two heartbeats missed."""
MAX_SILENCE_S = 10
"""Soon after, the leases of all of the worker's jobs would lapse, and nobody would learn why."""


def find_blocking_leases(group: Group, silent_s: float) -> dict[int, Failure] | None:
    """If a function has blocked the worker for too long: the leases that are to blame, which may be unknown."""
    if silent_s < MIN_SILENCE_S:
        return None
    running = leases.get_function_leases(group)
    marked = function_marker.read_marker(Path(group.folder))
    is_overdue = bool(marked and running.get(marked))
    if not (running or marked) or (silent_s < MAX_SILENCE_S and not is_overdue):
        return None
    # A task or a callback that a function made by itself is not marked.
    blamed = [marked] if marked else [it for it, is_late in running.items() if is_late or len(running) == 1]
    message = (
        f"The function kept its worker busy {'past the timeout' if is_overdue else f'for {MAX_SILENCE_S} s'} without an "
        "`await`, so the worker was killed. Run what blocks with `asyncio.to_thread`."
    )
    return {it: Failure(ErrorKind.TIMEOUT, "timeout", message, permanent=True) for it in blamed if it}
