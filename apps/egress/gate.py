"""The gate: a SOCKS5 proxy on loopback that applies a route's rules to all of one context's traffic."""

import asyncio
import logging
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import h11

from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.core.local_lease import LEASE_LAPSED, LocalLease
from apps.egress import socks
from apps.egress.dialer import Dialer, Resolver, system_resolver
from apps.egress.guarded_socket import Guard, GuardedSocket, Stream, cancel_tasks, wait_readable
from apps.egress.http_forwarder import HttpForwarder
from apps.egress.ip_ranges import Address
from apps.egress.listed_destinations import DestinationUnlisted, check_listed, unlisted_failure
from apps.egress.route_rules import SUBMITTED_HOST, DestinationDenied, RouteRules, check_addresses, check_target
from apps.egress.tls.interceptor import TlsInterceptor
from apps.egress.tls.stream import HANDSHAKE_RECORD
from apps.egress.traffic import Traffic
from apps.egress.upstream_proxy import TunnelRefused, UpstreamProxy
from apps.egress.url_parsing import Target, get_target, parse_host, parse_port
from apps.machine import host_faults

logger = logging.getLogger(__name__)

MAX_CONNECTIONS = 512
MAX_DENIED = 100
MAX_FAILURES = 1000
GREETING_TIMEOUT_S = 30.0
WATCH_INTERVAL_S = 0.25


class _GateShut(Exception):
    """Not an OSError, so that no handler mistakes it for a fault of the site or the proxy."""


class _WaitTimer:
    """Measures time spent waiting for the site, without reading TLS: idle time counts if incoming data ends it."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self._since = time.monotonic()

    def end(self, *, from_outside: bool) -> None:
        now = time.monotonic()
        if from_outside:
            self._traffic.waited_ms += (now - self._since) * 1000
        self._since = now


class _BrowserSocket(GuardedSocket):
    def __init__(self, sock: socket.socket, guard: Guard, wait_timer: _WaitTimer) -> None:
        super().__init__(sock, guard)
        self._wait_timer = wait_timer
        self._is_behind = False

    def receive(self) -> bytes:
        if data := super().receive():
            self._wait_timer.end(from_outside=False)
        return data

    def send(self, data: bytes | memoryview) -> memoryview:
        self._wait_timer.end(from_outside=not self._is_behind)  # a browser that reads slowly is not the site's delay
        rest = super().send(data)
        self._is_behind = bool(rest)
        return rest


class Gate:
    """Refuses every connection until `admit` is called, and again after `shut`."""

    def __init__(self, rules: RouteRules, resolve: Resolver = system_resolver, *, listed_only: bool = False) -> None:
        """With `listed_only`, for a browser without the sandbox, a destination that is not listed ends the job."""
        self._rules = rules
        self._resolve = resolve
        self._listed_only = listed_only
        self._resolves_names = not (rules.proxy and rules.proxy_resolves)
        self._connections: set[asyncio.Task[None]] = set()
        self._begin_job()
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=MAX_CONNECTIONS)
        self._listener.setblocking(False)
        self.proxy_url = f"socks5://127.0.0.1:{self._listener.getsockname()[1]}"
        self._accepting = asyncio.create_task(self._accept())

    def _begin_job(self) -> None:
        """Set all the state that belongs to one job."""
        self.traffic = Traffic()
        self.denied: dict[str, str] = {}
        """The reason by "host:port", for the first MAX_DENIED destinations. `traffic.denied` counts all connections."""
        self.on_host_fault: Callable[[Failure], None] = lambda _: None
        """Called when a connection fails because the host lacks a resource or the sandbox. The page is incomplete."""
        self.tls = TlsInterceptor(self._rules, self._connect)
        self._lease: LocalLease | None = None
        self._lease_watchers: list[asyncio.Task[None]] = []
        self._dialer = Dialer(self._resolve, self._guard)
        self._upstream = UpstreamProxy(self._rules, self._dialer) if self._rules.proxy else None
        self._failures: dict[Target, Failure] = {}
        self._is_shut = False
        self._wait_timer = _WaitTimer(self.traffic)

    def admit(self, lease: LocalLease) -> None:
        assert self._lease is None
        self._lease = lease
        self._wait_timer = _WaitTimer(self.traffic)
        self._lease_watchers.append(asyncio.create_task(self._watch_lease(lease)))

    def shut(self) -> None:
        """Cut every connection and refuse new ones. The port stays bound, so that no other job's gate inherits it."""
        if not self._is_shut:
            self._is_shut = True
            for connection in self._connections:
                connection.cancel()

    async def close(self) -> None:
        """Free the port. Call this only after the context is gone."""
        self.shut()
        try:
            await cancel_tasks(self._accepting)
        finally:
            self._listener.close()
        await self._end_job()

    async def reset(self) -> None:
        """Forget the last job, and refuse connections until the next one's lease is admitted. The port stays."""
        self.shut()
        await self._end_job()
        self._begin_job()

    async def _end_job(self) -> None:
        await cancel_tasks(*self._lease_watchers)
        await asyncio.gather(*self._connections, self._dialer.close(), return_exceptions=True)

    def get_failure(self, url: str) -> Failure | None:
        """Return why the last connection to this URL's host and port failed. The browser is never told."""
        if self._lease and self._lease.lapsed:
            return LEASE_LAPSED
        try:
            return self._failures.get(get_target(url))
        except ValueError:
            return None

    async def inspect_certificate(self, url: str) -> None:
        """Connect to a site that the browser could not load, so that `tls.explain_browser_error` can say more."""
        with suppress(OSError, ValueError, _GateShut, DestinationDenied, DestinationUnlisted, JobFailed):
            await self.tls.inspect(get_target(url))

    def _guard(self) -> None:
        if self._lease is None or self._lease.lapsed:
            self.shut()
        if self._is_shut:
            raise _GateShut

    async def _watch_lease(self, lease: LocalLease) -> None:
        """Shut the gate when the lease lapses, to cut idle connections too. Busy ones are stopped by `_guard`."""
        while not lease.lapsed:
            await asyncio.sleep(WATCH_INTERVAL_S)
        self.shut()

    async def _accept(self) -> None:
        while True:
            await wait_readable(self._listener)
            try:
                browser = _BrowserSocket(self._listener.accept()[0], self._guard, self._wait_timer)
            except (BlockingIOError, ConnectionError):
                continue
            except OSError as error:
                logger.warning("The gate could not accept a connection: %s", error)
                if fault := host_faults.from_exception(error):
                    self.on_host_fault(fault)
                await asyncio.sleep(WATCH_INTERVAL_S)  # out of descriptors, the listener stays readable
                continue
            if self._is_shut or self._lease is None or len(self._connections) >= MAX_CONNECTIONS:
                browser.abort()
                continue
            connection = asyncio.create_task(self._serve(browser))
            self._connections.add(connection)
            connection.add_done_callback(partial(self._on_connection_done, browser))

    def _on_connection_done(self, browser: GuardedSocket, connection: asyncio.Task[None]) -> None:
        """Clean up in a callback, since a task that is cancelled before it starts runs no `finally`."""
        self._connections.discard(connection)
        browser.abort()
        if not connection.cancelled() and (error := connection.exception()):
            if fault := error.failure if isinstance(error, JobFailed) else host_faults.from_exception(error):
                self.on_host_fault(fault)
            else:
                logger.error("A connection through the gate failed", exc_info=error)

    async def _serve(self, browser: GuardedSocket) -> None:
        with suppress(OSError, _GateShut, socks.ProtocolError, h11.ProtocolError):
            async with asyncio.timeout(GREETING_TIMEOUT_S):
                host, port = await socks.read_request(browser)
            try:
                target = Target(parse_host(host), parse_port(str(port)))
            except ValueError:
                self.traffic.failed += 1
                await socks.send_reply(browser, socks.Reply.FAILED)
            else:
                await self._proxy_connection(browser, target)
            browser.close()

    async def _proxy_connection(self, browser: GuardedSocket, target: Target) -> None:
        began = time.monotonic()
        try:
            site = await self._connect(target)
        except TunnelRefused as refused:
            await self._forward(browser, target, refused, time.monotonic() - began)
        except (DestinationDenied, DestinationUnlisted, JobFailed) as error:
            self._record_error(target, error)
            reply = socks.Reply.FAILED if isinstance(error, JobFailed) else socks.Reply.NOT_ALLOWED
            await socks.send_reply(browser, reply)
        else:
            self._record_success(target, time.monotonic() - began)
            try:
                await socks.send_reply(browser, socks.Reply.SUCCEEDED)
                await self.tls.relay(browser, site, target)
            except (DestinationDenied, DestinationUnlisted, JobFailed) as error:  # from a second connection to the site
                self._record_error(target, error)
            except OSError as error:
                host_faults.raise_if_host_fault(error)  # loading a certificate needs file descriptors
                raise
            finally:
                site.abort()

    async def _connect(self, target: Target) -> Stream:
        self._guard()
        addresses = self._check_listed(target, check_target(self._rules, target))
        if not addresses and self._resolves_names:
            addresses = self._check_addresses(target, await self._dialer.get_addresses(target))
        if self._upstream:
            return await self._upstream.tunnel(target, addresses)
        return await self._dialer.connect(target, addresses)

    async def _forward(self, browser: GuardedSocket, target: Target, refused: TunnelRefused, waited_s: float) -> None:
        """Forward plain HTTP after a refused CONNECT. SOCKS does not name the protocol, so the first byte decides."""
        assert self._upstream is not None
        await socks.send_reply(browser, socks.Reply.SUCCEEDED)
        if (await browser.peek()).startswith(HANDSHAKE_RECORD):
            self._record_error(target, refused)
            return
        count_once = cache(partial(self._record_success, target, waited_s))
        try:
            if self._resolves_names or target.fixed_addresses:
                # The proxy gets the name and picks the address, so one permitted address is not enough.
                for address in await self._dialer.get_addresses(target):
                    self._check_addresses(target, [address])
            await HttpForwarder(browser, self._upstream, target, count_once).run()
        except (DestinationDenied, DestinationUnlisted, JobFailed) as error:
            self._record_error(target, error)

    def _check_addresses(self, target: Target, addresses: list[Address]) -> list[Address]:
        return self._check_listed(target, check_addresses(self._rules, target, addresses))

    def _check_listed(self, target: Target, addresses: list[Address]) -> list[Address]:
        return check_listed(self._rules, target, addresses) if self._listed_only else addresses

    def _record_success(self, target: Target, waited_s: float) -> None:
        self.traffic.connected += 1
        self.traffic.connect_ms += waited_s * 1000
        self._failures.pop(target, None)

    def _record_error(self, target: Target, error: DestinationDenied | DestinationUnlisted | JobFailed) -> None:
        if isinstance(error, JobFailed):
            self.traffic.failed += 1
            failure = error.failure
        elif isinstance(error, DestinationUnlisted):
            self.traffic.denied += 1
            failure = unlisted_failure(self._rules, target)
        else:
            self.traffic.denied += 1
            failure = Failure(ErrorKind.POLICY, "destination_denied", str(error), permanent=True)
            # The full build connects to a submitted document's host by itself, and the job must not be warned of that.
            if len(self.denied) < MAX_DENIED and target.host != SUBMITTED_HOST:
                self.denied[str(target)] = failure.message
        self._failures.pop(target, None)
        self._failures[target] = failure
        if len(self._failures) > MAX_FAILURES:
            del self._failures[next(iter(self._failures))]
        # An unlisted destination fails the job even for a subresource, which a host with the sandbox would have loaded.
        if isinstance(error, DestinationUnlisted) or failure.kind is ErrorKind.INFRASTRUCTURE:
            self.on_host_fault(failure)
