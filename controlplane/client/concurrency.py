"""Many jobs at once, with a bound on those in flight."""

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
    """As last seen. None if it was not accepted."""
    error: Exception | None = None
    sent: threading.Event = field(default_factory=threading.Event)


def run_concurrently(
    items: Iterable[Item],
    send: Callable[[Item], Job],
    collect: Callable[[Item, Job], Job],
    get_identity: Callable[[Item], object],
    in_flight: int,
) -> Iterator[tuple[Item, Job | None, LoadlineError | None]]:
    """Gives each item as it ends. What all the rest would meet too is raised, once those in flight have been given."""
    landed: queue.SimpleQueue[_Submission[Item]] = queue.SimpleQueue()
    flying: set[_Submission[Item]] = set()
    fatal: Exception | None = None
    waiting = iter(items)

    def follow(flight: _Submission[Item], ahead: list[threading.Event]) -> None:
        try:
            for sent in ahead:
                sent.wait()
            flight.job = send(flight.item)
            flight.sent.set()
            flight.job = collect(flight.item, flight.job)
        except Exception as error:
            flight.error = error
        finally:
            flight.sent.set()
            landed.put(flight)

    while True:
        while not fatal and len(flying) < in_flight:
            try:
                item = next(waiting)
                flight = _Submission(item, get_identity(item))
            except StopIteration:
                break
            except Exception as error:
                fatal = error
                break
            # An identity's jobs run in the order that the server gets them, and one may depend on the last.
            ahead = [it.sent for it in flying if flight.identity and it.identity == flight.identity]
            flying.add(flight)
            # A daemon, or Ctrl-C would wait for every long poll.
            threading.Thread(target=follow, args=(flight, ahead), daemon=True).start()
        if not flying:
            break
        flying.remove(flight := landed.get())
        if flight.error is None or isinstance(flight.error, LoadlineError):
            if flight.error and (isinstance(flight.error, Unreachable) or flight.error.code in _FATAL_ERROR_CODES):
                fatal = fatal or flight.error
            yield flight.item, flight.job, flight.error
        else:
            fatal = fatal or flight.error
    if fatal:
        raise fatal
