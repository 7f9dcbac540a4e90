"""Detect browser contexts that the worker did not open, or that failed to close."""

from collections.abc import Hashable, Set


class ContextLeakDetector:
    """Counts only contexts seen in two consecutive checks, since contexts open and close during a check."""

    def __init__(self) -> None:
        self._contexts: Set[str] = frozenset()
        self._ours: Set[Hashable] = frozenset()

    def has_leak(self, contexts: Set[str], ours: Set[Hashable]) -> bool:
        """Return true if the browser has more contexts than `ours`: those open at any time during this check."""
        is_leaking = len(contexts & self._contexts) > len(ours & self._ours)
        self._contexts, self._ours = contexts, ours
        return is_leaking
