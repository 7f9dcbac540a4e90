"""The gate of a browser without the sandbox. Its proxy is on loopback, and connects to nothing else."""

import pytest

from tests.support.gates import Names, failure_of, fetch, gate_for
from tests.support.servers.proxies import HttpProxy

PUBLIC = "93.184.216.34"


@pytest.fixture
def proxy():
    with HttpProxy() as running:
        yield running


@pytest.mark.parametrize("target", ["example.com:443", f"{PUBLIC}:443"])
@pytest.mark.parametrize("allow", [(), ("*.com", "0.0.0.0/0")], ids=["default", "wildcards"])
async def test_an_unlisted_destination_is_refused_before_any_lookup_or_connection(proxy, target, allow):
    names, faults = Names({"example.com": [[PUBLIC]]}), []
    async with gate_for("localhost:3000", allow=allow, proxy=proxy.url(), resolve=names, listed_only=True) as gate:
        gate.on_host_fault = faults.append
        failure = await failure_of(gate, target)
    assert (failure.code, faults) == ("sandbox_unavailable", [failure])
    assert (names.asked, proxy.connections) == ([], 0)


async def test_a_name_is_listed_by_the_range_that_it_resolves_into(proxy, site):
    site.add("/", "Wiki")
    names = Names({"wiki.corp.example": [[PUBLIC, "127.0.0.1"]], "example.com": [[PUBLIC]]})
    async with gate_for("127.0.0.0/8", proxy=proxy.url(), resolve=names, listed_only=True) as gate:
        assert await fetch(gate, f"wiki.corp.example:{site.server_port}") == (200, b"Wiki")
        assert (await failure_of(gate, "example.com:443")).code == "sandbox_unavailable"
    assert proxy.asked == [("CONNECT", site.address)]


async def test_a_proxy_that_picks_the_address_needs_every_address_listed(site):
    names = Names({"wiki.corp.example": [["127.0.0.1", PUBLIC]]})
    with HttpProxy(connect_ports={443}) as proxy:
        async with gate_for("127.0.0.0/8", proxy=proxy.url(), resolve=names, listed_only=True) as gate:
            assert (await failure_of(gate, f"wiki.corp.example:{site.server_port}")).code == "sandbox_unavailable"
    assert [method for method, _ in proxy.asked] == ["CONNECT"]
