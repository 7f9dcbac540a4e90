"""Opens tunnels through a route's proxy, and classifies its errors.

Messages hold only our own text and status codes, since a proxy's text may echo the credentials that it was sent.
"""

import asyncio
import re
import ssl
from base64 import b64encode
from collections.abc import Sequence

import h11

from apps.core.failures import ErrorKind, JobFailed
from apps.egress import socks
from apps.egress.dialer import Dialer, interleave_families, network_failure
from apps.egress.guarded_socket import Stream
from apps.egress.ip_ranges import Address
from apps.egress.proxy_url import parse_proxy
from apps.egress.route_rules import RouteRules
from apps.egress.tls import contexts, failures
from apps.egress.tls.stream import TlsStream
from apps.egress.url_parsing import Target, parse_host

HANDSHAKE_TIMEOUT_S = 12.0
MAX_HEAD_BYTES = 256 * 1024  # Chromium's own limit

_MESSAGES = {
    "proxy_auth_failed": "wants a user name and password, or did not accept the route's",
    "proxy_refused": "refused to connect to {target}",
    "proxy_error": "broke off, or does not speak the protocol that its URL names",
    "name_not_resolved": "could not resolve the name of {target}",
    "connection_refused": "was refused a connection by {target}",
    "connection_timed_out": "made no connection to {target} in time",
    "address_unreachable": "could not reach {target}",
}
_SOCKS_CODES: dict[int, str] = {
    socks.Reply.NOT_ALLOWED: "proxy_refused",
    socks.Reply.COMMAND_NOT_SUPPORTED: "proxy_refused",
    socks.Reply.CONNECTION_REFUSED: "connection_refused",
    socks.Reply.TIMED_OUT: "connection_timed_out",
}
_PROXY_FAILURE_CODES = ("proxy_unreachable", "proxy_auth_failed", "proxy_error", "bad_certificate")
# The headers by which Squid, tinyproxy and proxies that follow RFC 9209 mark their own errors.
_ERROR_HEADERS = {
    b"x-squid-error": re.compile(rb"ERR_"),
    b"server": re.compile(rb"^tinyproxy"),
    b"proxy-status": re.compile(rb"error=(dns_|destination_|connection_|http_request_denied|proxy_)[^,]*$"),
}


class TunnelRefused(JobFailed):
    """An HTTP proxy will not CONNECT to this port. It may still fetch plain HTTP from it."""


class UpstreamProxy:
    def __init__(self, rules: RouteRules, dialer: Dialer) -> None:
        self._route = rules.name
        self._trusted_cas = rules.trusted_cas
        self._proxy = parse_proxy(rules.proxy)
        self._dialer = dialer

    @property
    def auth_headers(self) -> list[tuple[bytes, bytes]]:
        login = b64encode(f"{self._proxy.username}:{self._proxy.password}".encode())
        return [(b"Proxy-Authorization", b"Basic " + login)] if self._proxy.username else []

    async def dial(self) -> Stream:
        """Connect to the proxy itself, to which the route's lists do not apply."""
        proxy = Target(parse_host(self._proxy.host), self._proxy.port)
        try:
            sock = await self._dialer.connect(proxy, await self._dialer.get_addresses(proxy))
        except JobFailed as error:
            if error.failure.kind is not ErrorKind.NETWORK:
                raise
            message = f"The proxy of route '{self._route}' cannot be reached. {error.failure.message}"
            raise network_failure("proxy_unreachable", message) from None
        try:
            return await self._start_tls(sock, proxy) if self._proxy.scheme == "https" else sock
        except BaseException:
            sock.close()
            raise

    async def _start_tls(self, sock: Stream, proxy: Target) -> TlsStream:
        context = await asyncio.to_thread(contexts.get_client_context, self._trusted_cas, with_public_cas=True)
        stream = TlsStream.to_server(sock, context, proxy.host, ["http/1.1"])
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                await stream.handshake()
        except ssl.SSLCertVerificationError as error:
            refused = failures.RefusedCertificate(
                stream.get_peer_certificate(), error.verify_code, error.verify_message
            )
            subject = f"The proxy {self._proxy.address}"
            raise JobFailed(failures.bad_certificate(subject, self._route, refused)) from None
        except OSError:
            raise self.failure("proxy_error", proxy) from None
        return stream

    async def tunnel(self, target: Target, addresses: Sequence[Address]) -> Stream:
        """Request a tunnel to each checked address in turn, or to the name if the proxy resolves it."""
        # IPv4 first: our own preference says nothing about the proxy's network.
        hosts = interleave_families(sorted(addresses, key=lambda address: address.version))
        errors: list[JobFailed] = []
        for requested in [Target(host, target.port) for host in hosts] or [target]:
            try:
                return await self._tunnel_to(requested, target)
            except JobFailed as error:
                if error.failure.code in _PROXY_FAILURE_CODES or error.failure.kind is ErrorKind.INFRASTRUCTURE:
                    raise
                errors.append(error)
        raise errors[0]

    def failure(self, code: str, target: Target, status: int | None = None) -> JobFailed:
        problem = _MESSAGES[code].format(target=target) + (f" (HTTP {status})" if status else "")
        message = f"The proxy of route '{self._route}', {self._proxy.address}, {problem}."
        permanent = code in ("proxy_auth_failed", "proxy_refused") and status not in (408, 429)
        return network_failure(code, message, permanent=permanent)

    def failure_from_response(self, response: h11.Response, target: Target) -> JobFailed:
        status = response.status_code
        detail = b" ".join(value for name, value in response.headers if name in _ERROR_HEADERS).lower()
        if status in (401, 407):  # tinyproxy answers a wrong password with 401
            code = "proxy_auth_failed"
        elif b"dns_" in detail:
            code = "name_not_resolved"
        elif status < 500 or status == 501:
            code = "proxy_refused"
        elif re.search(rb"connection_refused|err_connect_fail (111|61)\b", detail):  # Linux's errno, and BSD's
            code = "connection_refused"
        else:
            code = "connection_timed_out" if status == 504 else "address_unreachable"
        return self.failure(code, target, status)

    async def _tunnel_to(self, requested: Target, target: Target) -> Stream:
        sock = await self.dial()
        handshake = self._socks_handshake if self._proxy.scheme == "socks5" else self._http_handshake
        try:
            try:
                async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                    await handshake(sock, requested, target)
            except TimeoutError:
                raise self.failure("connection_timed_out", target) from None
            except socks.AuthenticationFailed:
                raise self.failure("proxy_auth_failed", target) from None
            except (OSError, socks.ProtocolError, h11.RemoteProtocolError):
                raise self.failure("proxy_error", target) from None
        except BaseException:
            sock.close()
            raise
        return sock

    async def _socks_handshake(self, sock: Stream, requested: Target, target: Target) -> None:
        if reply := await socks.request_connection(sock, self._proxy, requested):
            raise self.failure(_SOCKS_CODES.get(reply, "address_unreachable"), target)

    async def _http_handshake(self, sock: Stream, requested: Target, target: Target) -> None:
        http = HttpConnection(h11.CLIENT, sock)
        headers = [(b"Host", str(requested).encode()), *self.auth_headers]
        await http.send(h11.Request(method="CONNECT", target=str(requested), headers=headers))
        await http.send(h11.EndOfMessage())
        while not isinstance(response := await http.receive(), h11.Response):
            pass
        if response.status_code < 300:
            http.detach()
            return
        error = self.failure_from_response(response, target)
        if error.failure.code == "proxy_refused" and error.failure.permanent and target.port != 443:
            raise TunnelRefused(error.failure)
        raise error


def is_proxy_error(response: h11.Response) -> bool:
    """Return true if the response to a forwarded request is the proxy's own error, and not the site's."""
    signed = any(name in _ERROR_HEADERS and _ERROR_HEADERS[name].search(value) for name, value in response.headers)
    return response.status_code == 407 or (response.status_code >= 400 and signed)


class HttpConnection:
    """One side of an HTTP/1.1 connection."""

    def __init__(self, role: type[h11.CLIENT] | type[h11.SERVER], sock: Stream) -> None:
        self.sock = sock
        self.state = h11.Connection(role, max_incomplete_event_size=MAX_HEAD_BYTES)

    async def send(self, event: h11.Event) -> None:
        await self.sock.write(self.state.send(event) or b"")

    async def receive(self) -> h11.Event:
        while not isinstance(event := self.state.next_event(), h11.Event):
            self.state.receive_data(await self.sock.read())
        return event

    def detach(self) -> Stream:
        """Return the socket for use by another protocol, with the bytes that were read past the last message."""
        self.sock.unread(self.state.trailing_data[0])
        return self.sock

    def start_next_cycle(self) -> bool:
        """Prepare for another request. Return false if the connection cannot be reused."""
        reusable = self.state.our_state is h11.DONE and self.state.their_state is h11.DONE
        if reusable:
            self.state.start_next_cycle()
        return reusable
