"""Cache database reads for the length of one operation."""

from collections.abc import Callable, Hashable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class ReadCache:
    """`read(function, *arguments)` calls the function once for equal arguments. An exception is not cached."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def __call__(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        key = function, args, *kwargs.items()
        if key not in self._results:
            self._results[key] = function(*args, **kwargs)
        result: T = self._results[key]
        return result
