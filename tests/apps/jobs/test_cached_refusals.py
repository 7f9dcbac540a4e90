"""Under overload, web repeats a refusal on its event loop."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from apps.api import submissions
from apps.core.auth import tokens
from apps.jobs.admission import refusal_cache, refusal_counts
from controlplane.web import thread_pools
from controlplane.web.handlers import ApiHandler
from tests.apps.jobs.admission.test_backpressure import accepted_until_refused, measured
from tests.support.factories.records import PAGE, add_class, submit

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize("path", ["jobs", "screenshot"])
def test_only_a_similar_job_of_the_same_caller_is_refused_without_a_thread(admin, group, monkeypatch, path):
    now, views, start = [1.0], [], thread_pools.API.start
    for module in (refusal_cache, submissions):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(thread_pools.API, "start", lambda view: views.append(view) or start(view))
    token = tokens.issue(admin, admin)[1]
    measured(group, 2)
    add_class("other")
    earlier = submit(key="earlier", start_within_s=10)

    def post(to=path, headers=(), **fields):
        """Return the status, the body, and whether the view ran."""
        sent, body = [], json.dumps({"url": PAGE, "start_within_s": 10} | fields).encode()
        headers = {"host": "localhost", "authorization": f"Bearer {token}", **dict(headers)}
        scope = {"type": "http", "method": "POST", "path": f"/api/v1/{to}"}
        scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items()]

        async def receive():
            return {"type": "http.request", "body": body}

        async def send(message):
            sent.append(message)

        views.clear()
        asyncio.run(ApiHandler()(scope, receive, send))
        return sent[0]["status"], json.loads(sent[1]["body"]), bool(views)

    for _ in range(refusal_cache.MIN_STREAK):
        accepted_until_refused(start_within_s=10)
    status, problem, has_view_run = post()
    assert (status, problem["code"], has_view_run) == (429, "cannot_start_in_time", True)
    with refusal_counts.take_counts():
        pass
    assert post(url=f"{PAGE}/another") == (429, problem, False)
    with refusal_counts.take_counts() as counts:
        assert counts == {("default", "cannot_start_in_time"): 1}

    assert post(ulr=PAGE)[0] == 400
    assert post(headers={"authorization": "Bearer wrong"})[0] == 401
    assert post("jobs")[0] == 429
    assert post("jobs", start_within_s=100)[0] == post("jobs", **{"class": "other"})[0] == 202
    assert post("jobs", {"idempotency-key": "earlier"})[1]["id"] == str(earlier.pk)
    now[0] += refusal_cache.MAX_TTL_S
    assert post()[::2] == (429, True)
