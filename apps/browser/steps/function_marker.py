"""The marker file, in which a worker records whose Python function it is running.

The agent reads it to find the job at fault when a function blocks the worker's event loop.
"""

import os
import types
from collections.abc import Callable, Coroutine, Generator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

_FILE_NAME = "running"
_NO_LEASE = bytes(8)
_mark: ContextVar[tuple[int, bytes] | None] = ContextVar("mark", default=None)


def read_marker(folder: Path) -> int | None:
    """Return the id of the lease whose function is running on the worker's event loop now."""
    with suppress(OSError):
        return int.from_bytes((folder / _FILE_NAME).read_bytes()) or None
    return None


def open_marker(folder: Path) -> int:
    return os.open(folder / _FILE_NAME, os.O_WRONLY | os.O_CREAT, 0o600)


def set_marker(file: int, lease_id: int) -> None:
    """Set the lease that the marker file names while the calling task runs its function."""
    _mark.set((file, lease_id.to_bytes(len(_NO_LEASE))))


@types.coroutine
def await_with_marker(coroutine: Coroutine[Any, Any, T]) -> Generator[Any, Any, T]:
    """Await a coroutine, with the lease's id in the marker file whenever the coroutine is running and not waiting."""
    mark = _mark.get()
    resume: Callable[[Any], Any] = coroutine.send
    sent: Any = None
    while True:
        if mark:
            os.pwrite(*mark, 0)
        try:
            waits_for = resume(sent)
        except StopIteration as end:
            result: T = end.value
            return result
        finally:
            if mark:
                os.pwrite(mark[0], _NO_LEASE, 0)
        try:
            resume, sent = coroutine.send, (yield waits_for)
        except BaseException as error:
            resume, sent = coroutine.throw, error
