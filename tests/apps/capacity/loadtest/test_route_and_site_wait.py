"""The time for which a job waited for its route and site, as the gate sees it."""

import asyncio
import time

from tests.support.gates import exchange, fetch, gate_for, tunnel

SLOW_S = 0.2


def slow(visit):
    time.sleep(SLOW_S)
    return "late"


def since_ms(moment):
    return (time.monotonic() - moment) * 1000


async def test_the_sites_time_counts_and_the_browsers_own_does_not(site):
    site.add("/", slow)
    began = time.monotonic()
    async with gate_for(site.address) as gate:
        await asyncio.sleep(SLOW_S)
        async with tunnel(gate, site.address) as streams:
            for _ in range(2):
                assert await exchange(streams, site.address) == (200, b"late")
                await asyncio.sleep(SLOW_S)
    assert gate.traffic.waited_ms >= 2000 * SLOW_S
    assert since_ms(began) - gate.traffic.waited_ms >= 3000 * SLOW_S


async def test_waits_that_overlap_count_once(site):
    site.add("/", slow)
    began = time.monotonic()
    async with gate_for(site.address) as gate:
        await asyncio.gather(*(fetch(gate, site.address) for _ in range(6)))
    assert 0 < gate.traffic.waited_ms <= since_ms(began)


async def test_a_slow_route_to_the_site_counts(site):
    async def resolve(name):
        await asyncio.sleep(SLOW_S)
        return ["127.0.0.1"]

    async with gate_for(site.address, resolve=resolve) as gate, tunnel(gate, f"site.test:{site.server_port}"):
        assert gate.traffic.waited_ms >= 1000 * SLOW_S
