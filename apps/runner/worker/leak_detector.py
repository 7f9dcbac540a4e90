"""Comparing a browser's live contexts with those that its worker opened, for a lease or ahead of one."""

from collections.abc import Hashable, Set


class ContextLeakDetector:
    """Contexts open and close between the question and the answer, so only those seen twice in a row are judged."""

    def __init__(self) -> None:
        self._contexts: Set[str] = frozenset()
        self._ours: Set[Hashable] = frozenset()

    def has_leak(self, contexts: Set[str], ours: Set[Hashable]) -> bool:
        """`ours` are all that were open at any time while the browser was asked."""
        stray = len(contexts & self._contexts) > len(ours & self._ours)
        self._contexts, self._ours = contexts, ours
        return stray
