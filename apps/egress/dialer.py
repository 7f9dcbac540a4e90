"""Resolves names and opens TCP connections for one gate."""

import asyncio
import errno
import socket
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.egress.guarded_socket import Guard, GuardedSocket, cancel_tasks
from apps.egress.ip_ranges import Address, parse_address
from apps.egress.url_parsing import Target
from apps.machine import host_faults

LOOKUP_TIMEOUT_S = 12.0
CONNECT_TIMEOUT_S = 12.0
NEXT_ADDRESS_AFTER_S = 0.25
MAX_ADDRESSES = 8
MAX_NAMES = 1000
MAX_CONCURRENT_LOOKUPS = 8

Resolver = Callable[[str], Awaitable[Sequence[str]]]
"""Returns a name's addresses, best first, or raises OSError."""

# A lookup cannot be interrupted. In the event loop's small executor, one page's slow names would delay every job.
_lookup_threads = ThreadPoolExecutor(64, thread_name_prefix="lookup")


async def system_resolver(name: str) -> list[str]:
    records = await asyncio.get_running_loop().run_in_executor(
        _lookup_threads, socket.getaddrinfo, name, None, socket.AF_UNSPEC, socket.SOCK_STREAM
    )
    return [str(record[4][0]) for record in records]


def network_failure(code: str, message: str, *, permanent: bool = False) -> JobFailed:
    return JobFailed(Failure(ErrorKind.NETWORK, code, message, permanent=permanent))


class Dialer:
    def __init__(self, resolve: Resolver, guard: Guard) -> None:
        self._resolve = resolve
        self._guard = guard
        self._lookups: dict[str, asyncio.Task[list[Address]]] = {}
        self._lookup_slots = asyncio.Semaphore(MAX_CONCURRENT_LOOKUPS)

    async def get_addresses(self, target: Target) -> list[Address]:
        """Resolve the target. Connections share one lookup for each name, and a failed lookup is repeated."""
        if target.fixed_addresses:
            return list(target.fixed_addresses)
        name = str(target.host)
        lookup = self._lookups.get(name)
        if lookup is None or (lookup.done() and (lookup.exception() or not lookup.result())):
            if len(self._lookups) >= MAX_NAMES:
                self._lookups = {name: task for name, task in self._lookups.items() if not task.done()}
            lookup = self._lookups[name] = asyncio.create_task(self._look_up(name))
        if addresses := await asyncio.shield(lookup):
            return addresses
        raise network_failure("name_not_resolved", f"The name {name} could not be resolved.")

    async def connect(self, target: Target, addresses: Sequence[Address]) -> GuardedSocket:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_S):
                return await self._race_connections(interleave_families(addresses), target.port)
        except ConnectionRefusedError:
            raise network_failure("connection_refused", f"{target} refused the connection.") from None
        except TimeoutError:
            raise network_failure("connection_timed_out", f"{target} did not accept a connection in time.") from None
        except OSError as error:
            cause = errno.errorcode.get(error.errno or 0, "unknown cause")
            raise network_failure("address_unreachable", f"{target} cannot be reached ({cause}).") from None

    async def close(self) -> None:
        await cancel_tasks(*self._lookups.values())

    async def _look_up(self, name: str) -> list[Address]:
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT_S), self._lookup_slots:
                return list(dict.fromkeys(map(parse_address, await self._resolve(name))))
        except (OSError, RuntimeError) as error:
            # Some resolvers report an unknown name when they cannot open a socket.
            if fault := host_faults.from_exception(error) or host_faults.check_sockets():
                raise JobFailed(fault) from error
            if isinstance(error, RuntimeError):
                raise
            return []

    async def _connect_to(self, address: Address, port: int) -> GuardedSocket:
        try:
            return await GuardedSocket.connect(address, port, self._guard)
        except OSError as error:
            host_faults.raise_if_host_fault(error)
            if error.errno in (errno.EADDRNOTAVAIL, errno.EADDRINUSE) and _has_source_address(address, port):
                raise JobFailed(host_faults.OUT_OF_PORTS) from error
            raise

    async def _race_connections(self, addresses: list[Address], port: int) -> GuardedSocket:
        """Try the next address as soon as one fails or is slow, and return the first that connects (Happy Eyeballs)."""
        if len(addresses) == 1:
            return await self._connect_to(addresses[0], port)
        tries: list[asyncio.Task[GuardedSocket]] = []
        pending: set[asyncio.Task[GuardedSocket]] = set()
        winner = None
        try:
            while winner is None and (addresses or pending):
                if addresses:
                    tries.append(asyncio.create_task(self._connect_to(addresses.pop(0), port)))
                    pending.add(tries[-1])
                timeout = NEXT_ADDRESS_AFTER_S if addresses else None
                done, pending = await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
                winner = next((task for task in done if not task.exception()), None)
        finally:
            for loser in tries:
                if loser is not winner:
                    loser.cancel()
                    loser.add_done_callback(_close_if_connected)
        # Report a host fault first, as that address may work. A refusal says more than the other family's "no route".
        causes = (JobFailed, ConnectionRefusedError)
        failed = (task for cause in causes for task in tries if isinstance(task.exception(), cause))
        return (winner or next(failed, tries[0])).result()


def _has_source_address(address: Address, port: int) -> bool:
    """Tell a host that has no free port from one that has no IPv6 address. Both give EADDRNOTAVAIL."""
    try:
        with socket.socket(socket.AF_INET if address.version == 4 else socket.AF_INET6, socket.SOCK_DGRAM) as probe:
            probe.connect((str(address), port))  # for UDP this chooses a source address, and sends nothing
    except OSError:
        return False
    return True


def interleave_families(addresses: Sequence[Address]) -> list[Address]:
    """Return the addresses to try, alternating between IPv4 and IPv6."""
    first = [address for address in addresses if address.version == addresses[0].version]
    second = [address for address in addresses if address.version != addresses[0].version]
    return [address for pair in zip_longest(first, second) for address in pair if address is not None][:MAX_ADDRESSES]


def _close_if_connected(connecting: asyncio.Task[GuardedSocket]) -> None:
    if not connecting.cancelled() and not connecting.exception():
        connecting.result().close()
