"""Terminates TLS in the gate, for the sites that need a route's `trusted_cas` or an identity's client certificate.

Chromium has one trust store for all its contexts, and its headless shell has no client certificates. So the gate
connects to such a site itself, verifies it, and shows the browser a certificate from the `GateAuthority`. Every other
connection is passed through, and Chromium verifies it.
"""

import asyncio
import ssl
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from apps.core.failures import ErrorKind, Failure, JobFailed
from apps.egress.guarded_socket import Stream, relay, run_until_first_ends
from apps.egress.route_rules import RouteRules
from apps.egress.tls import contexts, failures
from apps.egress.tls.client_certificate import ClientCertificate
from apps.egress.tls.failures import RefusedCertificate
from apps.egress.tls.stream import HANDSHAKE_RECORD, HTTP_PROTOCOLS, TlsStream, peek_protocols
from apps.egress.url_parsing import Target, get_target

if TYPE_CHECKING:  # the gates of webhooks issue no certificates, and need not load the library that does
    from apps.egress.tls.authority import GateAuthority

T = TypeVar("T")

HANDSHAKE_TIMEOUT_S = 12.0
INSPECT_TIMEOUT_S = 3.0
MAX_TARGETS = 1000

_ANY_HOST = "gate.invalid"  # for a certificate that is never sent


class _SiteStream(TlsStream):
    """Reports a site that refuses the client after the handshake, as it does in TLS 1.3 or by renegotiating."""

    on_refused: Callable[[OSError], None]
    _has_data = False

    async def _read_chunk(self) -> bytes:
        try:
            data = await super()._read_chunk()
        except OSError as error:
            if failures.is_client_certificate_alert(error) or not self._has_data:
                self.on_refused(error)
            raise
        if not (data or self._has_data):
            self.on_refused(ConnectionResetError())
        self._has_data = True
        return data


class TlsInterceptor:
    """Relays one gate's connections. Until `enable` is called it passes all of them through."""

    def __init__(self, rules: RouteRules, connect: Callable[[Target], Awaitable[Stream]]) -> None:
        self._rules = rules
        self._connect = connect
        self._authority: GateAuthority | None = None
        self._client_certificates: dict[Target, ClientCertificate] = {}
        self._passed_through: dict[Target, RefusedCertificate | Failure] = {}
        """The sites that the gate could not verify, and why. A site whose certificate it refused is not tried again."""
        self._inspected: dict[Target, RefusedCertificate] = {}
        self._failures: dict[Target, Failure] = {}
        """Why a site's last connection ended without a response."""

    def enable(self, authority: "GateAuthority", client_certificates: Sequence[ClientCertificate] = ()) -> None:
        self._authority = authority
        self._client_certificates = {
            get_target(origin): certificate for certificate in client_certificates for origin in certificate.origins
        }

    async def relay(self, browser: Stream, site: Stream, target: Target) -> None:
        """Copy between the browser and a site that has just been connected, until the browser disconnects."""
        is_refused = isinstance(self._passed_through.get(target), RefusedCertificate)
        may_be_private = self._rules.trusted_cas and not is_refused
        is_candidate = may_be_private or target in self._client_certificates
        if not (self._authority and is_candidate and await _starts_tls(browser, site)):
            await relay(browser, site)
            return
        get_context = partial(asyncio.to_thread, self._authority.get_server_context)
        protocols = await peek_protocols(browser, await get_context(_ANY_HOST, HTTP_PROTOCOLS))
        try:
            verified_site = await self._verify(site, target, protocols)
        except JobFailed as error:
            if error.failure.kind is not ErrorKind.NETWORK:
                raise
            self._record_failure(target, error.failure)
            return
        if verified_site:
            chosen = tuple(protocol for protocol in protocols if protocol == verified_site.protocol)
            decrypted_browser = TlsStream(browser, await get_context(target.host, chosen))
            await decrypted_browser.handshake()
            await relay(decrypted_browser, verified_site)
            return
        site.close()
        site = await self._connect(target)
        try:
            await relay(browser, site)
        finally:
            site.abort()

    def needs_inspection(self, url: str, browser_error: str) -> bool:
        """Return true if a certificate may be the cause of one of Chromium's errors, and the gate has not seen why."""
        if not (url.startswith("https:") and (target := _parse_target(url))):
            return False
        if failures.is_certificate_error(browser_error):
            return target not in self._passed_through
        return failures.is_disconnect(browser_error) and target not in self._failures

    async def inspect(self, target: Target) -> None:
        """Do a handshake, and send no request, to see a site's certificate and whether it demands the client's.

        CDP reports no certificate that the browser has refused, and the browser can miss an alert after the handshake.
        """
        async with asyncio.timeout(INSPECT_TIMEOUT_S):
            context = await asyncio.to_thread(contexts.get_inspection_context)
            stream = TlsStream.to_server(await self._connect(target), context, target.host, ())
            try:
                await stream.handshake()
                with suppress(OSError):
                    stream.finish()
                await stream.read()
            except ssl.SSLError as error:
                is_demanded = stream.get_peer_certificate() and failures.is_client_certificate_alert(error)
                if is_demanded and target not in self._client_certificates:
                    self._record_failure(target, failures.client_certificate_required(_describe(target), error.reason))
            finally:
                stream.close()
                _remember(self._inspected, target, RefusedCertificate(stream.get_peer_certificate()))

    def explain_browser_error(self, url: str, error: str) -> Failure | None:
        """Return the failure behind one of Chromium's network errors, if a certificate is the cause."""
        if not (target := _parse_target(url)):
            return None
        if failures.is_certificate_error(error):
            known = self._passed_through.get(target) or self._inspected.get(target)
            if isinstance(known, Failure):  # the route may well trust this site, but the gate's handshake failed
                return known
            return failures.bad_certificate(url, self._rules.name, known or RefusedCertificate(None), error)
        if failures.is_client_certificate_error(error):
            return failures.client_certificate_required(url, error)
        return self._failures.get(target) if failures.is_disconnect(error) else None

    async def _verify(self, site: Stream, target: Target, protocols: Sequence[str]) -> TlsStream | None:
        """Do the handshake with a site. Return None if the site is left for the browser to verify."""
        server, certificate = _describe(target), self._client_certificates.get(target)
        stream = _SiteStream.to_server(site, await self._get_context(server, certificate), target.host, protocols)
        stream.on_refused = lambda error: self._record_failure(
            target, failures.from_error(server, error, certificate, is_verified=True)
        )
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT_S):
                await stream.handshake()
        except ssl.SSLCertVerificationError as error:
            refused = RefusedCertificate(stream.get_peer_certificate(), error.verify_code, error.verify_message)
            if certificate:
                raise JobFailed(failures.bad_certificate(server, self._rules.name, refused)) from None
            _remember(self._passed_through, target, refused)
        except OSError as error:
            is_verified = stream.get_peer_certificate() is not None  # OpenSSL verifies it as soon as it arrives
            failure = failures.from_error(server, error, certificate, is_verified=is_verified)
            if certificate or is_verified:
                raise JobFailed(failure) from None
            _remember(self._passed_through, target, failure)
        else:
            self._passed_through.pop(target, None)
            return stream
        return None

    async def _get_context(self, server: str, certificate: ClientCertificate | None) -> ssl.SSLContext:
        """Only the gate can offer a client certificate, so it must then verify a site with a public one too."""
        if not certificate:
            return await asyncio.to_thread(contexts.get_client_context, self._rules.trusted_cas)
        if failure := failures.check_dates(server, certificate):
            raise JobFailed(failure)
        try:
            return await asyncio.to_thread(
                contexts.get_client_context, self._rules.trusted_cas, certificate, with_public_cas=True
            )
        except ssl.SSLError as error:
            problem = f"OpenSSL refuses it ({error.reason or 'unknown cause'})"
            raise JobFailed(failures.bad_client_certificate(server, certificate, problem)) from None

    def _record_failure(self, target: Target, failure: Failure) -> None:
        if failure.permanent or target not in self._failures:  # an idle connection's end says less than an alert
            _remember(self._failures, target, failure)


async def _starts_tls(browser: Stream, site: Stream) -> bool:
    """Wait for the browser's first byte, since SOCKS does not name the protocol. A site may close before that."""
    first = b""

    async def peek_browser() -> None:
        nonlocal first
        first = await browser.peek()

    async def wait_for_site() -> None:
        await site.peek()

    await run_until_first_ends(peek_browser(), wait_for_site())
    return first.startswith(HANDSHAKE_RECORD)


def _parse_target(url: str) -> Target | None:
    with suppress(ValueError):
        return get_target(url)
    return None


def _describe(target: Target) -> str:
    return f"https://{target}".removesuffix(":443")


def _remember(latest: dict[Target, T], target: Target, value: T) -> None:
    latest[target] = value
    if len(latest) > MAX_TARGETS:
        del latest[next(iter(latest))]
