"""Comparing a browser's live contexts with its group's leases."""

from collections.abc import Set


class Census:
    """Contexts open and close between the question and the answer, so only those seen twice in a row are judged."""

    def __init__(self) -> None:
        self._contexts: Set[str] = frozenset()
        self._leases: Set[int] = frozenset()

    def has_stray(self, contexts: Set[str], leases: Set[int]) -> bool:
        """`leases` are all that were held at any time while the browser was asked."""
        stray = len(contexts & self._contexts) > len(leases & self._leases)
        self._contexts, self._leases = contexts, leases
        return stray
