"""Requests that are in flight when an identity's job ends."""

import asyncio
import threading

import pytest

from apps.browser.saved_session import inflight_requests
from apps.core.failures import ErrorKind, Failure
from apps.core.local_lease import LEASE_LAPSED
from tests.apps.browser.support import build_lease, build_spec, click, evaluate, eventually, never, run_spec, warned
from tests.support.servers.sites import Reply

CANCELLED = Failure(ErrorKind.APPLICATION, "cancelled", "Cancelled.")
REFRESH = """fetch('/refresh').then(response => response.text()).then(token => localStorage.token = token);
  history.pushState(0, '', '/a')"""
ASKED = {"do": "evaluate", "script": "fetch('/asked').then(response => response.text())"}
FOREVER = {"do": "wait_for", "ms": 80_000}


@pytest.fixture
def ending(monkeypatch):
    """Return an event that is set once the ended job blocks new requests. The job's wait outlasts the test."""
    ended, hold_new = threading.Event(), inflight_requests.InflightRequests._hold_new_requests

    async def announced(self):
        await hold_new(self)
        ended.set()

    monkeypatch.setattr(inflight_requests.InflightRequests, "_hold_new_requests", announced)
    monkeypatch.setattr(inflight_requests, "WAIT_S", 600)
    monkeypatch.setattr(inflight_requests, "MAX_REQUEST_AGE_S", 600)
    return ended


def refresh_after(site, event, body="next"):
    """Serve `/refresh`, which responds after the event, and `/asked`, which responds once `/refresh` is requested."""
    asked = threading.Event()

    def refresh(_):
        asked.set()
        event.wait(60)
        return Reply(body, headers={"Set-Cookie": "token=next"})

    site.add("/refresh", refresh)
    site.add("/asked", lambda _: str(asked.wait(60)))


def cookies(outcome):
    return [cookie["value"] for cookie in outcome.session["cookies"]]


@pytest.mark.parametrize(
    ("last", "timeout_s", "code"),
    [(ASKED, 90, None), (evaluate("null.x"), 90, "script_error"), (FOREVER, 5, "timeout")],
)
async def test_a_token_on_its_way_is_saved(job, site, ending, last, timeout_s, code):
    refresh_after(site, ending)
    outcome = await job(f"<script>{REFRESH}</script>", session={}, steps=[ASKED, last], timeout_s=timeout_s)
    assert (outcome.failure and outcome.failure.code, cookies(outcome)) == (code, ["next"])
    assert outcome.session["origins"][0]["localStorage"] == [{"name": "token", "value": "next"}]
    assert (outcome.session_uncertain, outcome.warnings) == (False, [])


@pytest.mark.parametrize(
    "script",
    [
        "location = '/refresh'",
        "document.body.innerHTML = '<iframe src=/refresh></iframe>'",
        "open('/popup')",
        "open('/refresh')",
        "new Image().src = '/refresh'",
        "fetch('/moved')",
    ],
)
async def test_a_cancelled_job_waits_for_navigations_frames_and_windows(chromium, site, ending, script):
    refresh_after(site, ending, "<script>fetch('/pay')</script>")
    site.add("/popup", "<script>fetch('/refresh')</script>")
    site.add("/moved", Reply(status=302, headers={"Location": "/refresh"}))
    outcome = await stopped(chromium, site, "hi", [evaluate(f"void ({script})"), FOREVER], CANCELLED)
    assert (outcome.failure.code, cookies(outcome), outcome.session_uncertain) == ("cancelled", ["next"], False)
    assert site.visits_to("/pay") == []


async def stopped(chromium, site, page, steps, *reasons):
    lease, spec = build_lease(), build_spec(site, url=site.add("/", page), session={}, steps=steps)
    running = asyncio.create_task(run_spec(chromium, spec, lease))
    await eventually(lambda: site.visits_to("/refresh"))
    for reason in reasons:
        lease.stop(reason)
    return await running


async def test_a_cancelled_job_starts_nothing_new(chromium, site, ending):
    refresh_after(site, ending)
    page = """<form action=/pay></form><script>fetch('/refresh').then(() => {
      fetch('/pay'); document.forms[0].innerHTML = '<button>Pay</button>'; document.forms[0].submit() })</script>"""
    outcome = await stopped(chromium, site, page, [click("button")], CANCELLED)
    assert (cookies(outcome), site.visits_to("/pay"), outcome.session_uncertain) == (["next"], [], False)


async def test_nothing_is_awaited_once_the_lease_is_lost(chromium, site, ending):
    site.add("/refresh", never)
    outcome = await stopped(chromium, site, f"<script>{REFRESH}</script>", [FOREVER], CANCELLED, LEASE_LAPSED)
    assert (outcome.failure.code, ending.is_set()) == ("cancelled", False)


async def test_a_request_that_is_cut_leaves_the_session_uncertain(job, site, monkeypatch):
    monkeypatch.setattr(inflight_requests, "WAIT_S", 0.5)
    refresh_after(site, site.closing)
    outcome = await job(f"<script>{REFRESH}</script>", session={}, steps=[ASKED])
    assert (outcome.failure, outcome.session_uncertain) == (None, True)
    assert site.url("/refresh") in warned(outcome, "session_not_saved")[0]


async def test_streams_long_polls_and_what_a_page_left_behind_are_not_awaited(job, site, ending):
    def stream(visit):
        visit.handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n")
        never(visit)

    site.pages |= {"/stream": stream, "/silent": never, "/next": "next"}
    site.add("/unread", Reply("x", headers={"Cache-Control": "no-store"}))
    script = """new EventSource('/silent'); new WebSocket(`ws://${location.host}/silent`);
      fetch('/silent?transport=polling'); globalThis.kept = [await fetch('/stream'), await fetch('/unread')]"""
    steps = [{"do": "goto", "url": site.url("/next")}, evaluate(script)]
    outcome = await job("<script>fetch('/silent?left')</script>", session={}, steps=steps)
    assert (outcome.failure, outcome.session_uncertain) == (None, False)
