"""Web's own handler, with requests that wait, hang up or fail."""

import asyncio
import json
import threading

import pytest
from django.db import OperationalError, connection

from apps.core.auth import tokens
from apps.core.events.event_log import PgNotification
from apps.jobs import reaper
from apps.jobs.admission import services as admission
from apps.jobs.artifacts import downloads
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Job
from apps.jobs.scheduling.claims import claim_job
from apps.jobs.waiters import job_waiters
from apps.jobspec.outcome import Capture
from controlplane.web import thread_pools
from controlplane.web.handlers import ApiHandler
from tests.support.factories.records import PAGE, finish
from tests.support.waiting import until

pytestmark = pytest.mark.django_db(transaction=True)


class Call:
    def __init__(self, token, **headers):
        self.sent, self._incoming = [], asyncio.Queue()
        self._incoming.put_nowait({"type": "http.request", "body": json.dumps({"url": PAGE}).encode()})
        headers |= {"host": "localhost", "authorization": f"Bearer {token}"}
        scope = {"type": "http", "method": "POST", "path": "/api/v1/screenshot"}
        scope["headers"] = [(name.replace("_", "-").encode(), value.encode()) for name, value in headers.items()]
        self.handled = asyncio.create_task(ApiHandler()(scope, self._incoming.get, self._send))

    async def _send(self, message):
        self.sent.append(message)

    def hang_up(self):
        self._incoming.put_nowait({"type": "http.disconnect"})


@pytest.fixture
def token(admin, group):
    return tokens.issue(admin, admin)[1]


def run(story):
    asyncio.run(asyncio.wait_for(story, 120))


async def end(group, data):
    capture = Capture("output.png", "image/png", data, is_output=True)
    job = await thread_pools.API.run(lambda: finish(until(lambda: claim_job(group), 60), captures=[capture]))
    job_waiters.on_notification(PgNotification("job.succeeded", str(job.pk)))


@pytest.mark.parametrize(("size", "pieces"), [(100_000, 1), (downloads.MAX_UNSTREAMED_BYTES + 1, 6)])
def test_a_small_output_leaves_in_one_piece_and_a_large_one_is_streamed(token, group, size, pieces):
    async def story():
        call = Call(token)
        await end(group, b"x" * size)
        await call.handled
        start, *body = call.sent
        assert (start["status"], len(body), sum(len(message.get("body", b"")) for message in body)) == (
            200,
            pieces,
            size,
        )

    run(story())


@pytest.mark.parametrize(("headers", "state"), [({}, "cancelled"), ({"idempotency_key": "k"}, "queued")])
def test_hanging_up_cancels_a_job_that_has_no_key(token, headers, state):
    async def story():
        call = Call(token, **headers)
        call.hang_up()
        await call.handled
        assert not call.sent

    run(story())
    assert Job.objects.get().state == state


def test_hanging_up_during_a_database_outage_cancels_the_job_afterwards(token, monkeypatch):
    def unavailable(*args):
        raise OperationalError

    async def story():
        call = Call(token)
        call.hang_up()
        await call.handled

    with monkeypatch.context() as outage:
        outage.setattr(job_transitions, "cancel", unavailable)
        run(story())
    job_waiters.cancel_abandoned()
    reaper.end_overdue()
    assert Job.objects.get().state == "cancelled"


def test_a_request_that_is_given_up_during_admission_leaves_no_job_to_run(token, monkeypatch):
    entered, go_on, submit = threading.Event(), threading.Event(), admission.submit

    def slowly(*args, **options):
        entered.set()
        go_on.wait(60)
        return submit(*args, **options)

    async def story():
        call = Call(token)
        await thread_pools.API.run(lambda: entered.wait(60))
        call.handled.cancel()
        await asyncio.sleep(0)
        go_on.set()
        with pytest.raises(asyncio.CancelledError):
            await call.handled

    monkeypatch.setattr(admission, "submit", slowly)
    run(story())
    assert Job.objects.get().state == "cancelled"


def test_a_fault_of_ours_after_the_wait_is_a_problem_document(token, group, monkeypatch):
    async def story():
        call = Call(token)
        await end(group, b"x")
        await call.handled
        assert (call.sent[0]["status"], json.loads(call.sent[1]["body"])["code"]) == (500, "internal")

    monkeypatch.setattr(downloads, "build_response", lambda artifact: 1 / 0)
    run(story())


def test_the_pool_hands_out_no_connection_that_the_server_has_closed():
    pooled = connection.copy()
    pooled.alias = "pooled"
    pooled.settings_dict.update(CONN_MAX_AGE=0, CONN_HEALTH_CHECKS=False)
    pooled.settings_dict["OPTIONS"]["pool"] = {"min_size": 1, "max_size": 1}

    def backend():
        raw = pooled.get_new_connection({})
        try:
            return raw.execute("SELECT pg_backend_pid()").fetchone()[0]
        finally:
            pooled.pool.putconn(raw)

    try:
        first = backend()
        assert backend() == first
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_terminate_backend(%s, 60000)", [first])
        assert backend() != first
    finally:
        pooled.close_pool()
