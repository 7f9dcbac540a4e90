"""The gate's own TLS, with a bare client in the browser's place."""

import asyncio
import contextlib
import ssl
import time

import pytest

from apps.core.local_lease import LocalLease
from apps.egress import gate as gate_module
from apps.egress.tls import contexts
from apps.egress.tls.authority import GateAuthority
from tests.support.gates import CUT, exchange, gate_for, rest_of, tcp_server, tunnel
from tests.support.servers.tls import HttpsSite, make_ca, make_self_signed, server_context

CA, AUTHORITY = make_ca(), GateAuthority()
GATE_CA = AUTHORITY.build_ca_pem().decode()


@contextlib.asynccontextmanager
async def intercepting_gate(*client_certificates, trusted_cas=CA.pem, **options):
    async with gate_for("localhost", trusted_cas=trusted_cas, **options) as gate:
        gate.tls.enable(AUTHORITY, client_certificates)
        yield gate


@contextlib.asynccontextmanager
async def tls_tunnel(gate, address, protocols=(), trusted=GATE_CA):
    """By default the handshake succeeds only if it is the gate that answers."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=trusted)
    context.set_alpn_protocols(protocols)
    async with tunnel(gate, address) as (reader, writer):
        await writer.start_tls(context, server_hostname="127.0.0.1")
        yield reader, writer


@contextlib.asynccontextmanager
async def tls_server(serve):
    async def serve_over_tls(reader, writer):
        await writer.start_tls(server_context(CA.issue_server()))
        await serve(reader, writer)

    async with tcp_server(serve_over_tls) as address:
        yield address


async def test_a_site_under_another_authority_is_passed_through_and_tried_only_once():
    public = make_ca("Public CA")
    with HttpsSite(public.issue_server()) as site:
        site.add("/", "outside")
        for trusted_cas, extra_connections in [("", 0), (CA.pem, 1)]:
            site.connections = 0
            async with intercepting_gate(trusted_cas=trusted_cas) as gate:
                for _ in range(3):
                    async with tls_tunnel(gate, site.address, trusted=public.pem) as streams:
                        assert await exchange(streams, site.address) == (200, b"outside")
            assert site.connections == 3 + extra_connections


async def test_a_site_that_drops_one_handshake_is_verified_at_the_next():
    with HttpsSite(CA.issue_server()) as site:
        site.add("/", "inside")
        answers = iter([False])
        site.verify_request = lambda *_: next(answers, True)
        async with intercepting_gate() as gate:
            with pytest.raises(OSError):
                async with tls_tunnel(gate, site.address):
                    pass
            async with tls_tunnel(gate, site.address) as streams:
                assert await exchange(streams, site.address) == (200, b"inside")


async def test_a_listed_server_certificate_cannot_vouch_for_another():
    listed = make_self_signed("printer.test")
    with HttpsSite(listed.issue_server()) as site:
        async with intercepting_gate(trusted_cas=listed.pem) as gate:
            with pytest.raises(ssl.SSLCertVerificationError):
                async with tls_tunnel(gate, site.address):
                    pass


@pytest.mark.parametrize(
    ("browser_offers", "site_supports", "expected"),
    [
        (["h2", "http/1.1"], ["h2", "http/1.1"], "h2"),
        (["h2", "http/1.1"], ["http/1.1"], "http/1.1"),
        (["h2", "http/1.1"], [], None),
        (["http/1.1"], ["h2", "http/1.1"], "http/1.1"),
        ([], ["h2", "http/1.1"], None),
    ],
)
async def test_both_sides_agree_on_the_protocol(browser_offers, site_supports, expected):
    with HttpsSite(CA.issue_server()) as site:
        site.context.set_alpn_protocols(site_supports)
        site.add("/", lambda visit: str(visit.handler.request.selected_alpn_protocol()))
        async with intercepting_gate() as gate, tls_tunnel(gate, site.address, browser_offers) as streams:
            assert streams[1].get_extra_info("ssl_object").selected_alpn_protocol() == expected
            assert await exchange(streams, site.address) == (200, str(expected).encode())


async def test_a_site_with_only_the_older_cipher_suites_of_chromium_is_reached():
    with HttpsSite(CA.issue_server()) as site:
        site.context.maximum_version = ssl.TLSVersion.TLSv1_2
        site.context.set_ciphers("ECDHE-ECDSA-AES128-SHA:ECDHE-RSA-AES128-SHA")
        site.add("/", "old")
        async with intercepting_gate() as gate, tls_tunnel(gate, site.address) as streams:
            assert await exchange(streams, site.address) == (200, b"old")


async def test_a_browser_that_does_not_read_holds_the_site_back():
    stalled = asyncio.Future()

    async def flood(reader, writer):
        await reader.read(1)
        for _ in range(256):
            writer.write(bytes(1 << 20))
            try:
                await asyncio.wait_for(writer.drain(), 0.5)
            except TimeoutError:
                return stalled.set_result(True)
        return stalled.set_result(False)

    async with tls_server(flood) as address, intercepting_gate() as gate, tls_tunnel(gate, address) as (_, writer):
        writer.write(b"?")
        assert await stalled


@pytest.mark.parametrize("sender", ["browser", "site"])
async def test_no_byte_passes_after_the_lease_lapses_though_no_timer_has_fired(monkeypatch, sender):
    monkeypatch.setattr(gate_module, "WATCH_INTERVAL_S", 600)
    lease, accepted, received = LocalLease(time.monotonic() + 600), asyncio.Future(), asyncio.Future()

    async def serve(reader, writer):
        await reader.readexactly(7)
        accepted.set_result(writer)
        received.set_result(await rest_of(reader))

    async with (
        tls_server(serve) as address,
        intercepting_gate(lease=lease) as gate,
        tls_tunnel(gate, address) as (reader, writer),
    ):
        writer.write(b"in time")
        {"browser": writer, "site": await accepted}[sender].write(b"too late")
        lease.extend(time.monotonic() - 1)
        assert (await rest_of(reader), await received) == (b"", b"")


async def test_a_site_that_closes_without_an_alert_is_not_a_permanent_failure():
    async def hang_up(reader, writer):
        await reader.read(1)

    async with tls_server(hang_up) as address, intercepting_gate() as gate:
        with pytest.raises(CUT):
            async with tls_tunnel(gate, address) as streams:
                await exchange(streams, address)
        failure = gate.tls.explain_browser_error(f"https://{address}/", "net::ERR_EMPTY_RESPONSE")
        assert (failure.code, failure.permanent) == ("connection_reset", False)
        assert "client certificate" in failure.message
        assert gate.tls.explain_browser_error(f"https://{address}/", "net::ERR_TOO_MANY_REDIRECTS") is None


def test_a_chain_that_is_larger_than_a_pipe_is_loaded_and_a_bad_one_does_not_block():
    client, context = CA.issue_client(), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    chain = (client.pem + CA.pem * 200).encode()
    contexts.load_key_pair(context, chain, client.key_pem.encode())
    with pytest.raises(ssl.SSLError):
        contexts.load_key_pair(context, chain.replace(b"MII", b"AAA", 1), client.key_pem.encode())
