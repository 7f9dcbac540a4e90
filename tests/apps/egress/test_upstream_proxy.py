"""The gate of a route that has an HTTP or a SOCKS5 proxy."""

import asyncio
import os

import pytest

from apps.core.failures import ErrorKind
from apps.egress import upstream_proxy
from tests.apps.egress.test_gate import nothing_logged  # noqa: F401
from tests.support.gates import (
    Names,
    closed_port,
    exchange,
    failure_of,
    fetch,
    gate_for,
    rest_of,
    tcp_server,
    tunnel,
)
from tests.support.servers.proxies import PASSWORD, HttpProxy, SocksProxy
from tests.support.servers.sites import Reply

LOGIN = ("crawler", PASSWORD)
KINDS = {
    "socks5": lambda: SocksProxy(LOGIN, names=["inside.test"]),
    "http": lambda: HttpProxy(LOGIN, names=["inside.test"]),
    "http, CONNECT to 443 only": lambda: HttpProxy(LOGIN, names=["inside.test"], connect_ports={443}),
}


@pytest.fixture(params=KINDS)
def proxy(request):
    with KINDS[request.param]() as running:
        yield running


@pytest.fixture
def strict_proxy():
    with KINDS["http, CONNECT to 443 only"]() as running:
        yield running


def assert_names_the_route(failure, code):
    assert (failure.kind, failure.code) == (ErrorKind.NETWORK, code)
    assert "route 'eu'" in failure.message
    assert not any(secret in failure.message for secret in ("crawler", "p@ss", "p%40ss", "wrong", "Basic"))


async def test_a_page_loads_and_the_site_never_sees_the_password(site, proxy):
    site.add("/", Reply("who are you?", 401, headers={"WWW-Authenticate": "Basic"}))
    async with gate_for(site.address, proxy=proxy.url()) as gate:
        assert await fetch(gate, site.address, "/?q=1") == (401, b"who are you?")
    [visit] = site.visits
    assert (visit.target, dict(visit.headers)) == ("/?q=1", {"Host": site.address, "Content-Length": "0"})
    assert proxy.asked[0] == ("CONNECT", site.address)
    assert (gate.traffic.connected, gate.traffic.failed) == (1, 0)


async def test_one_connection_carries_several_large_requests(site, proxy):
    site.add("/", lambda visit: Reply(visit.body[::-1]))
    async with gate_for(site.address, proxy=proxy.url()) as gate, tunnel(gate, site.address) as streams:
        for body in (os.urandom(2 << 20), b"ab", os.urandom(300_000)):
            assert await exchange(streams, site.address, body=body) == (200, body[::-1])
    assert gate.traffic.connected == 1


async def test_the_proxy_is_asked_for_the_checked_address_and_the_site_for_its_name(site, proxy):
    site.add("/", lambda visit: visit.headers["Host"])
    address = f"inside.test:{site.server_port}"
    async with gate_for(site.address, proxy=proxy.url(), resolve=Names({"inside.test": [["127.0.0.1"]]})) as gate:
        assert await fetch(gate, address) == (200, address.encode())
    assert proxy.asked[0] == ("CONNECT", site.address)


async def test_a_denied_destination_never_reaches_the_proxy(site, other_site, proxy):
    async with gate_for(site.address, proxy=proxy.url()) as gate:
        assert (await failure_of(gate, other_site.address)).code == "destination_denied"
    assert (proxy.asked, other_site.connections) == ([], 0)


async def test_a_proxy_that_resolves_gets_listed_names_only(site, proxy):
    site.add("/", "inside")
    names = Names()
    async with gate_for(allow=("inside.test",), proxy=proxy.url(), proxy_resolves=True, resolve=names) as gate:
        assert await fetch(gate, f"inside.test:{site.server_port}") == (200, b"inside")
        for address in (f"other.test:{site.server_port}", site.address):
            assert (await failure_of(gate, address)).code == "destination_denied"
    assert names.asked == []
    assert all("inside.test" in target for _, target in proxy.asked)


async def test_a_wrong_password_names_the_route_and_nothing_goes_direct(site, proxy):
    async with gate_for(site.address, name="eu", proxy=proxy.url("wrong")) as gate:
        failure = await failure_of(gate, site.address)
    assert_names_the_route(failure, "proxy_auth_failed")
    assert (failure.permanent, site.connections, gate.traffic.connected, gate.traffic.failed) == (True, 0, 0, 1)


async def test_a_missing_password_is_named_too(site, proxy):
    async with gate_for(site.address, name="eu", proxy=f"{proxy.scheme}://{proxy.url().partition('@')[2]}") as gate:
        assert_names_the_route(await failure_of(gate, site.address), "proxy_auth_failed")


@pytest.mark.parametrize("scheme", ["http", "socks5"])
async def test_a_proxy_that_is_down_names_the_route_and_nothing_goes_direct(site, scheme):
    with closed_port() as closed:
        for address in (closed, "unknown.test:3128"):
            async with gate_for(site.address, name="eu", proxy=f"{scheme}://crawler:wrong@{address}") as gate:
                assert_names_the_route(await failure_of(gate, site.address), "proxy_unreachable")
    assert site.connections == 0


@pytest.mark.parametrize("scheme", ["http", "socks5"])
@pytest.mark.parametrize("said", [b"", b"SSH-2.0-crawler\r\n\r\n"])
async def test_something_that_is_not_a_proxy_is_an_error(site, scheme, said):
    async def babble(reader, writer):
        writer.write(said)

    async with tcp_server(babble) as address, gate_for(site.address, name="eu", proxy=f"{scheme}://{address}") as gate:
        assert_names_the_route(await failure_of(gate, site.address), "proxy_error")


async def test_a_silent_proxy_times_out(site, monkeypatch):
    monkeypatch.setattr(upstream_proxy, "HANDSHAKE_TIMEOUT_S", 0.05)
    async with (
        tcp_server(lambda reader, writer: reader.read()) as address,
        gate_for(site.address, name="eu", proxy=f"http://{address}") as gate,
    ):
        assert_names_the_route(await failure_of(gate, site.address), "connection_timed_out")


async def test_a_site_that_is_down_behind_the_proxy(proxy):
    with closed_port() as address:
        async with gate_for(address, name="eu", proxy=proxy.url()) as gate:
            assert_names_the_route(await failure_of(gate, address), "connection_refused")


@pytest.mark.parametrize("status", [403, 502, 503])
async def test_the_sites_own_errors_reach_the_page(site, proxy, status):
    site.add("/", Reply("from the site", status))
    async with gate_for(site.address, proxy=proxy.url()) as gate:
        assert await fetch(gate, site.address) == (status, b"from the site")
        assert gate.get_failure(site.url()) is None


async def test_the_proxys_own_errors_do_not(site, strict_proxy):
    strict_proxy.forbidden_paths.add("/secret")
    async with gate_for(site.address, "*.test", name="eu", proxy=strict_proxy.url(), proxy_resolves=True) as gate:
        assert_names_the_route(await failure_of(gate, site.address, "/secret"), "proxy_refused")
        assert_names_the_route(await failure_of(gate, "unknown.test:81"), "name_not_resolved")
        await fetch(gate, site.address)
        assert gate.get_failure(site.url()) is None


async def test_tls_to_a_port_that_the_proxy_will_not_tunnel_is_refused(site, strict_proxy):
    async with (
        gate_for(site.address, name="eu", proxy=strict_proxy.url()) as gate,
        tunnel(gate, site.address) as (reader, writer),
    ):
        writer.write(b"\x16\x03\x01")
        assert await rest_of(reader) == b""
        assert_names_the_route(gate.get_failure(f"https://{site.address}/"), "proxy_refused")


async def test_a_request_cannot_name_another_host_than_the_one_checked(site, other_site, strict_proxy):
    site.add("/", "checked")
    async with gate_for(site.address, proxy=strict_proxy.url()) as gate:
        async with tunnel(gate, site.address) as streams:
            assert await exchange(streams, other_site.address) == (200, b"checked")
        for target in (other_site.url(), f"@{other_site.address}/"):
            async with tunnel(gate, site.address) as (reader, writer):
                writer.write(f"GET {target} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
                assert await rest_of(reader) == b""
    assert other_site.connections == 0


async def test_a_name_is_not_forwarded_if_the_proxy_could_pick_an_address_that_is_not_permitted(site, strict_proxy):
    names = Names({"inside.test": [["127.0.0.1", "::1"]]})
    async with gate_for(site.address, proxy=strict_proxy.url(), resolve=names) as gate:
        assert (await failure_of(gate, f"inside.test:{site.server_port}")).code == "destination_denied"
    assert (strict_proxy.asked, site.connections) == ([("CONNECT", site.address)], 0)


@pytest.mark.parametrize(
    ("answer", "code"),
    [
        ("401 No\r\nServer: tinyproxy/1.11.1", "proxy_auth_failed"),
        ("500 No\r\nServer: tinyproxy/1.11.1", "address_unreachable"),
        ("502 No\r\nProxy-Status: edge; error=dns_error", "name_not_resolved"),
        ("504 No\r\nProxy-Status: edge; error=connection_timeout", "connection_timed_out"),
    ],
)
async def test_other_proxies_errors_are_recognised(site, answer, code):
    async def refuse(reader, writer):
        tunnelling = (await reader.readuntil(b"\r\n\r\n")).startswith(b"CONNECT")
        writer.write(f"HTTP/1.1 {'403 No' if tunnelling else answer}\r\n\r\n".encode())

    async with tcp_server(refuse) as address, gate_for(site.address, name="eu", proxy=f"http://{address}") as gate:
        assert_names_the_route(await failure_of(gate, site.address), code)


async def test_forwarded_requests_share_a_connection_to_the_proxy(site, strict_proxy):
    async with gate_for(site.address, proxy=strict_proxy.url()) as gate, tunnel(gate, site.address) as streams:
        for _ in range(3):
            await exchange(streams, site.address)
    assert [method for method, _ in strict_proxy.asked] == ["CONNECT", "GET", "GET", "GET"]
    assert strict_proxy.connections == 2


async def test_a_websocket_upgrade_passes(proxy):
    async def upgrade(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nearly ")
        writer.write((await reader.readexactly(4)).upper())

    async with (
        tcp_server(upgrade) as address,
        gate_for(address, proxy=proxy.url()) as gate,
        tunnel(gate, address) as (reader, writer),
    ):
        writer.write(f"GET / HTTP/1.1\r\nHost: {address}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n".encode())
        assert (await reader.readuntil(b"\r\n\r\n")).startswith(b"HTTP/1.1 101")
        writer.write(b"ping")
        assert await reader.readexactly(10) == b"early PING"


async def test_a_forwarded_request_that_the_browser_gives_up_is_ended_at_the_proxy(site):
    asked, ended = asyncio.Event(), asyncio.Event()

    async def never_answer(reader, writer):
        if (await reader.readuntil(b"\r\n\r\n")).startswith(b"CONNECT"):
            writer.write(b"HTTP/1.1 403 No\r\n\r\n")
            return
        asked.set()
        await rest_of(reader)
        ended.set()

    async with tcp_server(never_answer) as address, gate_for(site.address, proxy=f"http://{address}") as gate:
        async with tunnel(gate, site.address) as (_, writer):
            writer.write(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
            await asked.wait()
        await ended.wait()
        assert gate.traffic.failed == 0
