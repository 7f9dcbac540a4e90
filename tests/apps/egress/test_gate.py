"""The gate, with real sockets on loopback."""

import asyncio
import contextlib
import os
import socket
import time

import psutil
import pytest

from apps.core.failures import ErrorKind
from apps.core.local_lease import LEASE_LAPSED, LocalLease
from apps.egress import dialer
from apps.egress import gate as gate_module
from apps.egress.guarded_socket import GuardedSocket, wait_readable
from tests.support.gates import (
    CUT,
    Names,
    Refused,
    closed_port,
    exchange,
    failure_of,
    fetch,
    gate_for,
    port_of,
    rest_of,
    socks_request,
    tcp_server,
    tunnel,
)
from tests.support.servers.sites import Reply
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def nothing_logged(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call")] == []


def lapse(lease):
    lease.extend(time.monotonic() - 1)


async def test_a_listed_address_is_reached_and_counted(site):
    site.add("/", "hello")
    async with gate_for(site.address) as gate:
        assert await fetch(gate, site.address) == (200, b"hello")
    assert (gate.traffic.connected, gate.traffic.failed, gate.traffic.denied) == (1, 0, 0)
    assert gate.traffic.connect_ms > 0
    assert gate.get_failure(site.url()) is None


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "2130706433", "0177.0.0.1", "[::ffff:127.0.0.1]", "LocalHost.", "b.test"]
)
async def test_an_unlisted_port_sees_nothing_however_it_is_spelt(site, other_site, host):
    async with gate_for(site.address, resolve=Names({"b.test": [["127.0.0.1"]]})) as gate:
        failure = await failure_of(gate, f"{host}:{other_site.server_port}")
    assert (failure.kind, failure.code) == (ErrorKind.POLICY, "destination_denied")
    assert list(gate.denied.values()) == [failure.message]
    assert "`loadline allow " in failure.message
    assert (gate.traffic.denied, gate.traffic.connected, other_site.connections) == (1, 0, 0)


async def test_the_address_checked_is_the_address_used(site):
    site.add("/", "first answer")
    names = Names({"shifty.test": [["127.0.0.1"], ["::1"]]})
    async with gate_for(site.address, resolve=names) as gate:
        address = f"shifty.test:{site.server_port}"
        answers = [*await asyncio.gather(fetch(gate, address), fetch(gate, address)), await fetch(gate, address)]
    assert answers == [(200, b"first answer")] * 3
    assert names.asked == ["shifty.test"]


async def test_only_the_permitted_addresses_of_a_name_are_tried(site):
    names = Names({"both.test": [["127.0.0.1", "::1"]]})
    async with gate_for(f"[::1]:{site.server_port}", resolve=names) as gate:
        assert (await failure_of(gate, f"both.test:{site.server_port}")).kind is ErrorKind.NETWORK
    assert site.connections == 0


async def test_the_other_family_is_tried_when_one_is_down(site):
    site.add("/", "over IPv4")
    async with gate_for("both.test", resolve=Names({"both.test": [["::1", "127.0.0.1"]]})) as gate:
        assert await fetch(gate, f"both.test:{site.server_port}") == (200, b"over IPv4")
    assert gate.traffic.failed == 0


async def test_a_denied_name_is_not_even_looked_up():
    names = Names()
    async with gate_for(deny=("*.ads.test",), resolve=names) as gate:
        assert (await failure_of(gate, "x.ads.test:80")).code == "destination_denied"
    assert names.asked == []


async def test_an_unknown_name_is_named_until_it_resolves(site):
    address = f"late.test:{site.server_port}"
    async with gate_for(site.address, resolve=Names({"late.test": [None, ["127.0.0.1"]]})) as gate:
        assert (await failure_of(gate, address)).code == "name_not_resolved"
        await fetch(gate, address)
        assert gate.get_failure(f"http://{address}/") is None
        assert gate.get_failure("about:blank") is None


async def test_a_look_up_that_never_ends_is_given_up(monkeypatch):
    monkeypatch.setattr(dialer, "LOOKUP_TIMEOUT_S", 0.01)
    async with gate_for(resolve=lambda name: asyncio.Event().wait()) as gate:
        assert (await failure_of(gate, "slow.test:80")).code == "name_not_resolved"


async def test_the_system_resolver_gives_addresses():
    assert await dialer.system_resolver("127.0.0.1") == ["127.0.0.1"]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_closed_port_is_a_refused_connection(host):
    with closed_port() as address:
        port = address.partition(":")[2]
        async with gate_for(f"localhost:{port}") as gate:
            failure = await failure_of(gate, f"{host}:{port}")
    assert (failure.kind, failure.code, gate.traffic.failed) == (ErrorKind.NETWORK, "connection_refused", 1)


async def test_a_server_that_accepts_nothing_times_out(monkeypatch):
    monkeypatch.setattr(dialer, "CONNECT_TIMEOUT_S", 0.2)
    with contextlib.ExitStack() as stack:
        full = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=1))
        for _ in range(8):
            waiting = stack.enter_context(socket.socket())
            waiting.setblocking(False)
            waiting.connect_ex(full.getsockname())
        address = f"127.0.0.1:{full.getsockname()[1]}"
        async with gate_for(address) as gate:
            assert (await failure_of(gate, address)).code == "connection_timed_out"


async def test_large_bodies_pass_both_ways_unchanged(site):
    body = os.urandom(8 << 20)
    site.add("/", lambda visit: Reply(visit.body[::-1]))
    async with gate_for(site.address) as gate:
        assert await fetch(gate, site.address, body=body) == (200, body[::-1])


async def test_an_answer_that_ends_with_its_connection_arrives_whole():
    async def serve(reader, writer):
        writer.write(bytes(4 << 20))

    async with tcp_server(serve) as address, gate_for(address) as gate, tunnel(gate, address) as (reader, _):
        assert await reader.read() == bytes(4 << 20)


async def test_a_site_that_never_hangs_up_keeps_no_connection_that_the_browser_left():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        async with gate_for(address) as gate, tunnel(gate, address) as (reader, writer):
            writer.write_eof()
            assert await rest_of(reader) == b""


async def test_a_reset_by_the_site_does_not_look_like_the_end_of_its_answer():
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
        async with gate_for(address) as gate, tunnel(gate, address) as (reader, _):
            server.close()  # resets the connection that it never accepted
            with pytest.raises(ConnectionResetError):
                await reader.read()


async def test_a_browser_that_does_not_read_holds_the_site_back():
    stalled = asyncio.Future()

    async def flood(reader, writer):
        for _ in range(256):
            writer.write(bytes(1 << 20))
            try:
                await asyncio.wait_for(writer.drain(), 0.5)
            except TimeoutError:
                return stalled.set_result(True)
        return stalled.set_result(False)

    async with tcp_server(flood) as address, gate_for(address) as gate, tunnel(gate, address):
        assert await stalled


@pytest.mark.parametrize("sender", ["browser", "site"])
async def test_no_byte_passes_after_the_lease_lapses_though_no_timer_has_fired(monkeypatch, sender):
    monkeypatch.setattr(gate_module, "WATCH_INTERVAL_S", 600)
    lease, accepted, received = LocalLease(time.monotonic() + 600), asyncio.Future(), asyncio.Future()

    async def serve(reader, writer):
        accepted.set_result(writer)
        received.set_result(await rest_of(reader))

    async with (
        tcp_server(serve) as address,
        gate_for(address, lease=lease) as gate,
        tunnel(gate, address) as (reader, writer),
    ):
        {"browser": writer, "site": await accepted}[sender].write(b"too late")
        lapse(lease)
        assert (await rest_of(reader), await received) == (b"", b"")
        assert gate.get_failure(f"http://{address}/") == LEASE_LAPSED


async def test_a_write_that_was_waiting_for_room_does_not_resume_once_forbidden():
    lapsed = asyncio.Event()

    def guard():
        if lapsed.is_set():
            raise PermissionError

    ours, theirs = socket.socketpair()
    with ours, theirs:
        writing = asyncio.create_task(GuardedSocket(ours, guard).write(bytes(32 << 20)))
        await wait_readable(theirs)
        lapsed.set()
        theirs.recv(32 << 20)
        with pytest.raises(PermissionError):
            await writing
        with pytest.raises(BlockingIOError):
            theirs.recv(1, socket.MSG_DONTWAIT)


async def test_a_lease_that_lapses_during_a_look_up_makes_no_connection(site):
    lease = LocalLease(time.monotonic() + 600)

    async def resolve(name):
        lapse(lease)
        return ["127.0.0.1"]

    async with gate_for(site.address, lease=lease, resolve=resolve) as gate:
        assert await failure_of(gate, f"a.test:{site.server_port}") == LEASE_LAPSED
    assert (gate.traffic.connected, site.connections) == (0, 0)


async def test_a_lapse_cuts_idle_connections(site):
    lease = LocalLease(time.monotonic() + 600)
    async with gate_for(site.address, lease=lease) as gate, tunnel(gate, site.address) as (reader, _):
        lapse(lease)
        assert await rest_of(reader) == b""


async def test_a_shut_gate_cuts_and_refuses_but_keeps_its_port_until_closed(site):
    async with gate_for(site.address) as gate, tunnel(gate, site.address) as streams:
        gate.shut()
        with pytest.raises(CUT):
            await exchange(streams, site.address)
        with pytest.raises(CUT):
            await fetch(gate, site.address)
        with pytest.raises(OSError, match="in use"):
            socket.create_server(("127.0.0.1", port_of(gate)))
    assert site.visits == []
    socket.create_server(("127.0.0.1", port_of(gate))).close()


async def test_closing_leaves_no_task_and_no_socket(site):
    tasks, descriptors = asyncio.all_tasks(), psutil.Process().num_fds()
    async with (
        gate_for(site.address, resolve=lambda name: asyncio.Event().wait()) as gate,
        contextlib.AsyncExitStack() as stack,
    ):
        for sent in (b"", b"\x05", socks_request("slow.test:80")):
            _, writer = await asyncio.open_connection("127.0.0.1", port_of(gate))
            stack.callback(writer.close)
            writer.write(sent)
        await stack.enter_async_context(tunnel(gate, site.address))
        await gate.close()
    assert asyncio.all_tasks() <= tasks
    await asyncio.to_thread(until, lambda: psutil.Process().num_fds() <= descriptors)


@pytest.mark.parametrize("sent", [b"GET / HTTP/1.1\r\n\r\n", b"\x05\x01\x02", b"\x05\x01\x00\x05\x01\x00\x09"])
async def test_a_client_that_breaks_the_protocol_is_cut_and_the_next_is_served(site, sent):
    site.add("/", "fine")
    async with gate_for(site.address) as gate:
        reader, writer = await asyncio.open_connection("127.0.0.1", port_of(gate))
        writer.write(sent)
        assert len(await rest_of(reader)) <= 2
        writer.close()
        assert await fetch(gate, site.address) == (200, b"fine")


@pytest.mark.parametrize(("host", "command"), [("127.0.0.1", 2), ("127.0.0.1", 3), ("a\r\nb", 1), ("x@127.0.0.1", 1)])
async def test_only_connections_to_well_formed_hosts_are_made(site, host, command):
    async with gate_for(site.address) as gate:
        with pytest.raises((Refused, *CUT)):
            async with tunnel(gate, f"{host}:{site.server_port}", command):
                pass
    assert site.connections == 0


async def test_what_a_page_can_make_the_gate_hold_is_bounded(site, monkeypatch):
    monkeypatch.setattr(gate_module, "MAX_DENIED", 3)
    async with gate_for(site.address, deny=("*.test",)) as gate:
        for number in range(10):
            assert (await failure_of(gate, f"n{number}.test:80")).code == "destination_denied"
    assert (list(gate.denied), gate.traffic.denied) == (["n0.test:80", "n1.test:80", "n2.test:80"], 10)

    monkeypatch.setattr(gate_module, "MAX_CONNECTIONS", 1)
    async with gate_for(site.address) as gate, tunnel(gate, site.address):
        with pytest.raises(CUT):
            await fetch(gate, site.address)
