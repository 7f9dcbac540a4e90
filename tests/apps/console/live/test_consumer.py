"""The WebSocket of a live page: who may connect, when pages are rendered, and when it closes."""

import asyncio
import gzip
import json
import threading
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from urllib.parse import urlencode

import pytest
from asgiref.sync import sync_to_async
from asgiref.testing import ApplicationCommunicator
from django import db
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session

from apps.console.components import cells
from apps.console.live import budget, consumer, fragments, hub
from apps.console.live import sessions as logins
from apps.console.live.clients import CloseCode
from apps.core.events.event_log import PgNotification
from apps.core.events.pg_listener import CONNECTED
from apps.policies.models import Region
from tests.apps.console.support import ConsoleClient
from tests.support.factories.records import add_user, submit

pytestmark = pytest.mark.django_db(transaction=True)
HOST = "127.0.0.1:8000"
TIMEOUT_S = 30
NEVER_S = 3600
REGIONS = "/admin/policies/region/"
OTHER_REGIONS = f"{REGIONS}?q="


@pytest.fixture(autouse=True)
async def _only_events_explain_a_change(admin, settings, monkeypatch):
    settings.ALLOWED_HOSTS = ["127.0.0.1"]
    intervals = {"TICK_S": 0.01, "MIN_RENDER_INTERVAL_S": 0, "REFRESH_S": NEVER_S, "ACCESS_CHECK_S": NEVER_S}
    for name, seconds in intervals.items():
        monkeypatch.setattr(hub, name, seconds)
    monkeypatch.setattr(budget, "RATE", 100)
    yield
    await sync_to_async(db.connections.close_all)()


@pytest.fixture
def sessions(admin, host):
    users = [admin, add_user("viewer", "viewer"), add_user("other_viewer", "viewer"), add_user("no_role")]
    return {user.username: ConsoleClient(user).session.session_key for user in users} | {
        "unknown": "x" * 32,
        "none": "",
    }


@pytest.fixture
def rendered(monkeypatch):
    """The URL of each rendering so far."""
    addresses, render = [], fragments.render

    def noting(address, *rest):
        addresses.append(address.target)
        return render(address, *rest)

    monkeypatch.setattr(fragments, "render", noting)
    return addresses


@asynccontextmanager
async def socket(session, page=REGIONS, *, origin=f"http://{HOST}", host=HOST, path=consumer.PATH, scheme="ws"):
    headers = {"host": host, "origin": origin, "cookie": f"loadline_session={session}"}
    scope = {"type": "websocket", "scheme": scheme, "path": path, "query_string": urlencode({"page": page}).encode()}
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items() if value]
    page = ApplicationCommunicator(consumer.application, scope)
    await page.send_input({"type": "websocket.connect"})
    page.is_accepted = (await page.receive_output(TIMEOUT_S))["type"] == "websocket.accept"
    try:
        yield page
    finally:
        await page.send_input({"type": "websocket.disconnect", "code": 1000})
        await page.wait(TIMEOUT_S)


async def acknowledge(page):
    await page.send_input({"type": "websocket.receive", "text": ""})


async def receive_update(page, *, acknowledging=True):
    """Skip heartbeats, and return the next HTML or the socket's close code."""
    async with asyncio.timeout(TIMEOUT_S):
        while "text" in (message := await page.receive_output(TIMEOUT_S)):
            await acknowledge(page)
    if "code" in message:
        return message["code"]
    if acknowledging:
        await acknowledge(page)
    return gzip.decompress(message["bytes"]).decode()


async def wait_until(condition):
    async with asyncio.timeout(TIMEOUT_S):
        while not condition():
            await asyncio.sleep(0.01)


async def wait_for_acknowledgements():
    await wait_until(lambda: not any(client.is_busy for client in hub._hub.pages))


async def add_region(name):
    await Region.objects.acreate(name=name)
    hub.handle_notification(PgNotification("region.created", name))


@pytest.mark.parametrize(
    ("session", "options", "accepted"),
    [
        ("viewer", {}, True),
        ("viewer", {"origin": f"https://{HOST}", "scheme": "wss"}, True),
        ("no_role", {}, False),
        ("unknown", {}, False),
        ("none", {}, False),
        ("viewer", {"origin": None}, False),
        ("viewer", {"origin": "null"}, False),
        ("viewer", {"origin": "http://127.0.0.1:3000"}, False),
        ("viewer", {"origin": "http://site.example"}, False),
        ("viewer", {"scheme": "wss"}, False),
        ("viewer", {"origin": "http://site.example", "host": "site.example"}, False),
        ("viewer", {"path": "/elsewhere"}, False),
    ],
)
async def test_the_socket_opens_only_for_a_role_on_a_page_of_our_origin(sessions, session, options, accepted):
    async with socket(sessions[session], **options) as page:
        assert page.is_accepted == accepted


async def test_the_socket_begins_with_the_time_and_the_page_as_it_is_now(sessions):
    before = datetime.now(UTC).replace(microsecond=0)
    await Region.objects.acreate(name="before-the-socket")
    async with socket(sessions["viewer"], f"{REGIONS}?q=before") as page:
        heartbeat = json.loads((await page.receive_output(TIMEOUT_S))["text"])
        assert before <= datetime.fromisoformat(heartbeat["now"]) <= datetime.now(UTC)
        await acknowledge(page)
        html = await receive_update(page)
        assert "before-the-socket" in html
        assert ">local<" not in html


async def test_the_socket_serves_only_live_pages_of_the_console(sessions):
    job = await sync_to_async(submit)()
    others = ["", "/healthz", "/api/v1/jobs", "/admin/login/", "/admin/logout/", "//site.example/admin/", "\0"]
    for address in [*others, cells.object_url(job, "cancel"), cells.url(Region, "add"), f"{REGIONS}?id__gt=0"]:
        async with socket(sessions["admin"], address) as page:
            assert await receive_update(page) == CloseCode.NOT_LIVE, address
    await job.arefresh_from_db()
    assert job.state == "queued"


async def test_a_burst_is_rendered_once_for_each_socket(sessions, rendered):
    async with socket(sessions["viewer"]) as first, socket(sessions["other_viewer"]) as second:
        assert await receive_update(first) == await receive_update(second)
        await wait_for_acknowledgements()
        await Region.objects.acreate(name="atlantis")
        rendered.clear()
        for number in range(10_000):
            hub.handle_notification(PgNotification("region.changed", str(number)))
        assert "atlantis" in await receive_update(first)
        assert "atlantis" in await receive_update(second)
        assert rendered == [REGIONS] * 2


async def test_content_and_buttons_reach_only_those_with_the_right_and_leave_with_it(sessions):
    job = await sync_to_async(submit)(url="https://site.example/private")
    address = cells.object_url(job)
    async with socket(sessions["admin"], address) as allowed, socket(sessions["viewer"], address) as other:
        hidden = ["site.example/private", cells.object_url(job, "cancel")]
        full, bare = await receive_update(allowed), await receive_update(other)
        assert all(text in full and text not in bare for text in hidden)
        assert 'name="csrfmiddlewaretoken" value="unset"' in full
        for is_admin in (True, False):
            await User.objects.filter(username="viewer").aupdate(is_superuser=is_admin)
            hub.handle_notification(PgNotification("user.changed", "viewer"))
            while (hidden[0] in (html := await receive_update(other))) != is_admin:
                pass
            assert (hidden[1] in html) == is_admin


async def test_a_page_is_rendered_for_what_it_watches_and_sent_if_it_differs(sessions, rendered):
    tokens = "/admin/core/token/"
    async with socket(sessions["viewer"]) as page, socket(sessions["viewer"], tokens) as other:
        await receive_update(page), await receive_update(other)
        await wait_for_acknowledgements()
        hub.handle_notification(PgNotification("region.changed", "local"))
        await wait_until(
            lambda: (
                rendered.count(REGIONS) == 2 and not any(open_page.render_task for open_page in hub._hub.pages.values())
            )
        )
        await add_region("atlantis")
        assert "atlantis" in await receive_update(page)
        assert rendered.count(tokens) == 1


@pytest.mark.parametrize(("watches", "period"), [("clock", "CLOCK_REFRESH_S"), ("region", "REFRESH_S")])
async def test_a_change_without_an_event_shows_too(sessions, monkeypatch, watches, period):
    monkeypatch.setattr("apps.console.pages.policy.route_admin.RegionAdmin.watches", watches)
    monkeypatch.setattr(hub, period, 0.05)
    async with socket(sessions["viewer"]) as page:
        await receive_update(page)
        await Region.objects.acreate(name="atlantis")
        assert "atlantis" in await receive_update(page)


async def test_pages_catch_up_after_the_listener_reconnects(sessions):
    async with socket(sessions["viewer"]) as page:
        await receive_update(page)
        await Region.objects.acreate(name="atlantis")
        hub.handle_notification(CONNECTED)
        assert "atlantis" in await receive_update(page)


async def test_a_row_that_is_deleted_leaves_its_page(sessions):
    region = await Region.objects.acreate(name="atlantis")
    async with socket(sessions["viewer"], cells.object_url(region)) as page:
        await receive_update(page)
        await region.adelete()
        hub.handle_notification(PgNotification("region.deleted", "atlantis"))
        assert "There is no such region" in await receive_update(page)


async def test_a_slow_client_costs_nothing_holds_up_nobody_and_gets_only_the_latest(sessions, rendered):
    async with socket(sessions["viewer"], OTHER_REGIONS) as slow, socket(sessions["viewer"]) as quick:
        await receive_update(slow, acknowledging=False), await receive_update(quick)
        for name in ("first", "second", "third"):
            await add_region(name)
            assert name in await receive_update(quick)
        assert slow.output_queue.empty()
        assert rendered.count(OTHER_REGIONS) == 1
        await acknowledge(slow)
        assert "third" in await receive_update(slow)


async def test_a_page_that_has_spent_its_share_waits_and_a_quiet_one_does_not(sessions, rendered, monkeypatch):
    render, costs = fragments.render, {REGIONS: {"cpu_s": 0, "waits_s": {}}, OTHER_REGIONS: {"cpu_s": 1000}}
    monkeypatch.setattr(fragments, "render", lambda at, *rest: render(at, *rest)._replace(**costs[at.target]))
    monkeypatch.setattr(budget, "RATE", 0)
    async with socket(sessions["viewer"], OTHER_REGIONS) as expensive, socket(sessions["viewer"]) as quiet:
        await receive_update(expensive), await receive_update(quiet)
        for name in ("first", "second"):
            await add_region(name)
            assert name in await receive_update(quiet)
        assert rendered.count(OTHER_REGIONS) == 1
        monkeypatch.setattr(budget, "RATE", 1e6)
        assert "second" in await receive_update(expensive)


async def test_a_change_during_a_slow_rendering_shows_there_afterwards_and_elsewhere_at_once(sessions, monkeypatch):
    render, has_read, may_end = fragments.render, threading.Event(), threading.Event()

    def slowly(address, *rest):
        fragment = render(address, *rest)
        if address.target == OTHER_REGIONS:
            has_read.set()
            may_end.wait(TIMEOUT_S)
        return fragment

    monkeypatch.setattr(fragments, "render", slowly)
    async with socket(sessions["viewer"], OTHER_REGIONS) as slow, socket(sessions["viewer"]) as other:
        await receive_update(other)
        await wait_until(has_read.is_set)
        await add_region("atlantis")
        assert "atlantis" in await receive_update(other)
        may_end.set()
        assert ["atlantis" in await receive_update(slow) for _ in range(2)] == [False, True]


async def test_nothing_is_kept_or_running_without_a_page(sessions):
    async with socket(sessions["viewer"]) as page:
        await receive_update(page)
        running = hub._hub.task
    await asyncio.wait([running], timeout=TIMEOUT_S)
    assert running.cancelled()
    assert hub._hub is None


@pytest.mark.parametrize(
    "end_access",
    [
        lambda viewer: viewer.get().grants.all().delete(),
        lambda viewer: viewer.update(is_active=False),
        lambda viewer: viewer.update(password="another"),
    ],
    ids=["role", "disabled", "password"],
)
async def test_the_socket_closes_at_the_event_that_ends_access(sessions, end_access):
    async with socket(sessions["viewer"]) as page, socket(sessions["other_viewer"]) as other:
        await receive_update(page, acknowledging=False), await receive_update(other)
        await sync_to_async(end_access)(User.objects.filter(username="viewer"))
        hub.handle_notification(PgNotification("user.changed", "viewer"))
        assert await receive_update(page) == CloseCode.ACCESS_ENDED
        await add_region("atlantis")
        assert "atlantis" in await receive_update(other)


async def test_the_socket_closes_with_4403_when_a_rendering_first_notices_the_lost_role(sessions):
    async with socket(sessions["viewer"]) as page:
        await receive_update(page)
        viewer = await User.objects.aget(username="viewer")
        await viewer.grants.all().adelete()
        await add_region("atlantis")  # this event causes a rendering, but no check of access
        assert await receive_update(page) == CloseCode.ACCESS_ENDED


@pytest.mark.parametrize(
    "end_session",
    [lambda rows: rows.adelete(), lambda rows: rows.aupdate(expire_date=datetime(2000, 1, 1, tzinfo=UTC))],
    ids=["signed out", "expired"],
)
async def test_the_socket_closes_when_the_session_ends_without_an_event(sessions, monkeypatch, end_session):
    monkeypatch.setattr(hub, "ACCESS_CHECK_S", 0.05)
    async with socket(sessions["viewer"]) as page:
        await receive_update(page)
        await end_session(Session.objects.all())
        assert await receive_update(page) == CloseCode.ACCESS_ENDED


async def test_the_socket_closes_for_now_when_a_page_or_the_check_of_access_fails(sessions, monkeypatch):
    def fail(*_):
        raise db.OperationalError

    for target, name, hint in [(Region, "__str__", "region.changed"), (logins, "check_access", "user.changed")]:
        async with socket(sessions["viewer"]) as page:
            await receive_update(page)
            with monkeypatch.context() as patch:
                patch.setattr(target, name, fail)
                hub.handle_notification(PgNotification(hint, "any"))
                assert await receive_update(page) == CloseCode.TRY_LATER
