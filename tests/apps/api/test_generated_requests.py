"""No generated request gets a server error, or a response that the OpenAPI schema does not allow."""

import logging
import socket
from functools import partial

import pytest
from django.test import Client
from drf_spectacular.generators import SchemaGenerator

from controlplane.web.handlers import API_URLS
from tests.apps.api.rollback_application import RollbackApplication, add_incidents
from tests.apps.api.schemathesis_runner import generate, known_requests
from tests.apps.api.test_roles import TABLE, world  # noqa: F401
from tests.apps.incidents.test_api import TABLE as ON_CALL

SUCCESSES = range(200, 300)


@pytest.fixture
def no_traffic(monkeypatch):
    """Fail the test if Python opens a connection. The database is unaffected, since libpq has its own sockets."""
    tried = []

    def refuse(*arguments, **options):
        tried.append(arguments)
        raise OSError("Nothing may be contacted here.")

    for owner, name in ((socket, "getaddrinfo"), (socket.socket, "connect"), (socket.socket, "connect_ex")):
        monkeypatch.setattr(owner, name, refuse)
    yield
    assert tried == []


@pytest.fixture
def generated(world, admin, settings, caplog, no_traffic):  # noqa: F811
    """Return a function that runs Schemathesis on the schema that the API serves."""
    settings.MIDDLEWARE, settings.ROOT_URLCONF = [], API_URLS  # as web serves the API
    caplog.set_level(logging.ERROR)
    clients, ids = world
    document = Client().get("/api/v1/schema").json()
    known = known_requests(document, [*TABLE, *ON_CALL], ids | add_incidents(admin))
    tokens = {name: client.defaults.get("HTTP_AUTHORIZATION") for name, client in clients.items()}
    application = RollbackApplication(ids["group"])
    application.connection.inc_thread_sharing()
    yield partial(generate, document, application, known, tokens)
    application.connection.dec_thread_sharing()


def assert_clean(run):
    assert not run.faults, "\n\n".join(f"{label}: {title}\n{report}" for (label, title), report in run.faults.items())
    paths = SchemaGenerator().get_schema(public=True)["paths"]
    operations = {f"{method.upper()} {path}" for path in paths for method in paths[path]}
    assert {
        label for label, counts in run.statuses.items() if any(status in SUCCESSES for status in counts)
    } == operations
    assert run.count(SUCCESSES) > run.count() / 4


@pytest.mark.timeout(900)
def test_a_few_requests_to_every_operation(generated):
    assert_clean(generated(phases=("examples", "fuzzing"), examples=5, seed=1))


@pytest.mark.acceptance
@pytest.mark.timeout(3600)
def test_every_boundary_and_many_requests(generated):
    assert_clean(generated(phases=("examples", "coverage", "fuzzing"), examples=50, seed=2))
