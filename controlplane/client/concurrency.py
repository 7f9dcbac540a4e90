"""Run many jobs concurrently, with a limit on how many are in flight."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from controlplane.client.errors import LoadlineError, Unreachable
from controlplane.client.jobs import Job

Item = TypeVar("Item")
_FATAL_ERROR_CODES = ("unauthenticated", "redirected")


@dataclass(eq=False)
class _Submission(Generic[Item]):
    item: Item
    identity: object
    job: Job | None = None
    """The job as last seen, or None if it was not accepted."""
    error: Exception | None = None
    sent: threading.Event = field(default_factory=threading.Event)


def run_concurrently(
    items: Iterable[Item],
    send: Callable[[Item], Job],
    collect: Callable[[Item, Job], Job],
    get_identity: Callable[[Item], object],
    in_flight: int,
) -> Iterator[tuple[Item, Job | None, LoadlineError | None]]:
    """Yield each item with its job and error, as it ends.

    An error that every remaining item would also get is raised, after those in flight have been yielded.
    """
    finished: queue.SimpleQueue[_Submission[Item]] = queue.SimpleQueue()
    active: set[_Submission[Item]] = set()
    fatal: Exception | None = None
    remaining = iter(items)

    def follow(submission: _Submission[Item], predecessors: list[threading.Event]) -> None:
        try:
            for sent in predecessors:
                sent.wait()
            submission.job = send(submission.item)
            submission.sent.set()
            submission.job = collect(submission.item, submission.job)
        except Exception as error:
            submission.error = error
        finally:
            submission.sent.set()
            finished.put(submission)

    while True:
        while not fatal and len(active) < in_flight:
            try:
                item = next(remaining)
                submission = _Submission(item, get_identity(item))
            except StopIteration:
                break
            except Exception as error:
                fatal = error
                break
            # An identity's jobs run in the order of submission, and one may depend on the one before.
            earlier = [other.sent for other in active if submission.identity and other.identity == submission.identity]
            active.add(submission)
            # A daemon thread, or Ctrl-C would wait for every long poll.
            threading.Thread(target=follow, args=(submission, earlier), daemon=True).start()
        if not active:
            break
        active.remove(submission := finished.get())
        if submission.error and _is_fatal(submission.error):
            fatal = fatal or submission.error
        if submission.error is None or isinstance(submission.error, LoadlineError):
            yield submission.item, submission.job, submission.error
    if fatal:
        raise fatal


def _is_fatal(error: Exception) -> bool:
    return not isinstance(error, LoadlineError) or isinstance(error, Unreachable) or error.code in _FATAL_ERROR_CODES
