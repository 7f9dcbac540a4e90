"""Counting refused submissions in memory. Under overload there are too many to store each one."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from apps.core.errors import Refusal

_lock = threading.Lock()
_counts: Counter[tuple[str, str]] = Counter()


def count(class_name: str, refusal: Refusal) -> None:
    with _lock:
        _counts[class_name, refusal.code] += 1


@contextmanager
def count_refusals(class_name: str) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        count(class_name, refusal)
        raise


@contextmanager
def take_counts() -> Iterator[Counter[tuple[str, str]]]:
    """Yield and reset this process's counts, by class and error code. They are restored if the caller raises."""
    with _lock:
        taken = _counts.copy()
        _counts.clear()
    try:
        yield taken
    except BaseException:
        with _lock:
            _counts.update(taken)
        raise
