import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from asgiref.sync import sync_to_async
from asgiref.testing import ApplicationCommunicator
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.db import connections

from apps.console import live
from apps.core.events import Hint
from apps.core.listening import CONNECTED
from tests.integration.console.pages import Console
from tests.support.records import add_user

pytestmark = pytest.mark.django_db(transaction=True)
HOST = "127.0.0.1:8000"
PATIENCE_S = 30


@pytest.fixture(autouse=True)
async def _thread_connection_closed(admin, settings):
    settings.ALLOWED_HOSTS = ["127.0.0.1"]
    yield
    await sync_to_async(connections.close_all)()


@pytest.fixture
def sessions(admin):
    users = [add_user("viewer", "viewer"), add_user("no_role")]
    return {user.username: Console(user).session.session_key for user in users} | {"unknown": "x" * 32, "none": ""}


@asynccontextmanager
async def socket(session, *, origin=f"http://{HOST}", host=HOST, path=live.PATH, scheme="ws"):
    headers = {"host": host, "origin": origin, "cookie": f"loadline_session={session}"}
    scope = {"type": "websocket", "scheme": scheme, "path": path}
    scope["headers"] = [(name.encode(), value.encode()) for name, value in headers.items() if value]
    page = ApplicationCommunicator(live.application, scope)
    await page.send_input({"type": "websocket.connect"})
    page.is_accepted = (await page.receive_output(PATIENCE_S))["type"] == "websocket.accept"
    try:
        yield page
    finally:
        await page.send_input({"type": "websocket.disconnect", "code": 1000})
        await page.wait(PATIENCE_S)


async def news(page):
    """The next message that is more than a sign of life: what changed, or the code that the socket closed with."""
    async with asyncio.timeout(PATIENCE_S):
        while (message := await page.receive_output(PATIENCE_S)).get("text") == "{}":
            pass
    return json.loads(message["text"]) if "text" in message else message["code"]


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
async def test_it_opens_only_for_a_role_on_a_page_of_our_origin(sessions, session, options, accepted):
    async with socket(sessions[session], **options) as page:
        assert page.is_accepted == accepted


async def test_a_burst_reaches_every_page_as_one_message(sessions):
    async with socket(sessions["viewer"]) as first, socket(sessions["viewer"]) as second:
        await first.send_input({"type": "websocket.receive", "text": "not JSON"})
        for number in range(10_000):
            live.hear(Hint("job.queued", str(number)))
        live.hear(Hint("host.lost", "one"))
        assert await news(first) == await news(second) == {"job": None, "host": ["one"]}


async def test_pages_catch_up_after_the_listener_reconnects(sessions):
    async with socket(sessions["viewer"]) as page:
        live.hear(CONNECTED)
        assert "*" in await news(page)


async def test_nothing_is_kept_or_running_without_a_page(sessions):
    async with socket(sessions["viewer"]):
        announcing = live._announcer.task
    live.hear(Hint("job.queued", "unseen"))
    await asyncio.wait([announcing], timeout=PATIENCE_S)
    assert announcing.cancelled()
    async with socket(sessions["viewer"]) as page:
        live.hear(Hint("job.queued", "seen"))
        assert await news(page) == {"job": ["seen"]}


@pytest.mark.parametrize(
    "end_access",
    [
        lambda viewer: viewer.get().grants.all().delete(),
        lambda viewer: viewer.update(is_active=False),
        lambda viewer: viewer.update(password="another"),
    ],
    ids=["role", "disabled", "password"],
)
async def test_it_closes_at_the_event_that_ends_access(sessions, monkeypatch, end_access):
    monkeypatch.setattr(live, "CHECK_S", 3600)
    async with socket(sessions["viewer"]) as page:
        await sync_to_async(end_access)(User.objects.filter(username="viewer"))
        live.hear(Hint("user.changed", "viewer"))
        assert await news(page) == live.ACCESS_ENDED


async def test_it_closes_when_the_session_ends_without_an_event(sessions, monkeypatch):
    monkeypatch.setattr(live, "CHECK_S", 0.1)
    async with socket(sessions["viewer"]) as page:
        await Session.objects.all().adelete()
        assert await news(page) == live.ACCESS_ENDED
