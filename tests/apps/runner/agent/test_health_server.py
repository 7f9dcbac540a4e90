"""A host's `/healthz` and `/readyz`."""

import contextlib
import itertools
import socket
import threading
import time

import httpx
import pytest
from django import db

from apps.fleet import hosts, readiness
from apps.runner.agent.health_server import MAX_CONNECTIONS, STUCK_AFTER_S, HealthServer
from tests.support.web import readable, send_slowly

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def probe(host):
    with HealthServer(socket.create_server(("127.0.0.1", 0)), host.name).serving() as running:
        yield running


def answers(probe):
    url = f"http://127.0.0.1:{probe.server_address[1]}"
    return [httpx.get(f"{url}/{path}", trust_env=False).status_code for path in ("healthz", "readyz")]


def test_a_worker_is_ready_from_its_registration_until_it_stops(probe, host):
    assert answers(probe) == [200, 503]
    probe.last_tick_at = time.monotonic
    assert answers(probe) == [200, 200]
    hosts.mark_stopping(host)
    assert answers(probe) == [200, 503]


def test_a_stuck_agent_asks_for_a_restart_and_an_outage_of_the_database_does_not(probe, monkeypatch):
    def fail(name):
        raise db.OperationalError

    monkeypatch.setattr(readiness, "get_host_problem", fail)
    probe.last_tick_at = time.monotonic
    assert answers(probe) == [200, 503]
    probe.last_tick_at = lambda: time.monotonic() - STUCK_AFTER_S - 1
    assert answers(probe)[0] == 503


def test_a_request_whose_headers_never_end_is_dropped(probe, monkeypatch):
    monkeypatch.setattr("apps.runner.agent.health_server.REQUEST_TIMEOUT_S", 0.5)
    with socket.create_connection(probe.server_address) as client:
        client.sendall(b"GET /healthz HTTP/1.1\r\nCookie: ")
        send_slowly(client, itertools.repeat(b"x", 600), 0.05)
        assert readable([client])


def test_silent_connections_take_no_threads_and_leave_room_for_a_probe(probe, monkeypatch):
    monkeypatch.setattr("apps.runner.agent.health_server.REQUEST_TIMEOUT_S", 600)
    threads = threading.active_count()
    with contextlib.ExitStack() as stack:
        connections = range(MAX_CONNECTIONS + 20)
        silent = [stack.enter_context(socket.create_connection(probe.server_address, 60)) for _ in connections]
        assert answers(probe) == [200, 503]
        assert threading.active_count() <= threads + 1
        assert silent[0].recv(1) == b""
