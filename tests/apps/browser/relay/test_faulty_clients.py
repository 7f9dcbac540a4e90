"""A client that is malformed, slow, frozen or gone costs only itself."""

import asyncio
import contextlib
import json

import pytest
import websockets
from hypothesis import given, settings
from hypothesis import strategies as st

from apps.browser.cdp import console
from apps.browser.relay import allowed_methods, command_checks, outbox, page_emulation, server
from apps.browser.relay import client as client_module
from apps.browser.relay.client import ClientOptions, RelayClient
from apps.browser.relay.server import RelayServer
from apps.core.units import MB
from tests.apps.browser.relay.support import WAIT_S, RawClient
from tests.apps.browser.support import evaluate, eventually, result


@pytest.fixture(autouse=True)
async def _browser_survives_and_no_error_is_logged(chromium, caplog):
    yield
    assert await chromium.ping()
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelname == "ERROR"] == []


async def test_a_url_is_secret_works_once_and_is_closed_to_web_pages(chromium, new_context):
    async def get_status(url, **options):
        try:
            async with websockets.connect(url, proxy=None, **options):
                return 101
        except websockets.InvalidStatus as error:
            return error.response.status_code

    url = await chromium.relay.create_url(await RelayClient.create(await new_context(), ClientOptions()))
    assert [await get_status(other) for other in (url[:-1], url.rpartition("/")[0])] == [404, 404]
    assert [await get_status(url, origin=origin) for origin in ("http://127.0.0.1", "null")] == [403, 403]
    assert [await get_status(url), await get_status(url)] == [101, 404]


def build_command(value):
    return f'{{"id": 99, "method": "Browser.getVersion", "params": {{"value": {value}}}}}'


async def test_a_message_that_is_no_command_ends_only_its_client(client, connect):
    messages = (
        *("", "{", "[]", b"\xff\x00", '{"id": 1}', '{"id": "1", "method": "A.b"}', '{"id": 1, "method": 1}'),
        *('{"id": 1, "method": "A.b", "params": [1]}', '{"id": 1, "method": "A.b", "sessionId": {"a": 1}}'),
        *map(build_command, ("NaN", "1e999", "9" * 400, "9" * 5000, "[" * 100_000 + "]" * 100_000)),
    )
    for message in messages:
        faulty = await connect(client.context)
        await faulty.websocket.send(message)
        assert await faulty.is_disconnected(), message[:100]
    assert await client.evaluate("1 + 1") == 2


async def test_deeply_nested_parameters_get_a_response(client):
    deepest = json.loads("[" * (command_checks.MAX_DEPTH - 1) + "]" * (command_checks.MAX_DEPTH - 1))
    assert await client.call("Runtime.evaluate", client.page, expression="1", unused=deepest)
    assert "nested" in await client.refusal("Runtime.evaluate", client.page, expression="1", unused=[deepest])


async def test_unusual_text_gets_a_response(client):
    for text in ("\0", "\ud800", "a\udc00\ud800", "😀"):
        for session, method in ((None, "Browser.getVersion"), (client.page, "Runtime.evaluate")):
            response = await client.response(await client.post(method, session, expression=text))
            assert {"result", "error"} & set(response)


async def test_an_oversized_message_ends_only_its_client(client, monkeypatch):
    monkeypatch.setattr(server, "MAX_COMMAND_BYTES", 1000)
    relay_client = await RelayClient.create(client.context, ClientOptions())
    with contextlib.closing(RelayServer()) as relay:
        faulty = RawClient(await websockets.connect(await relay.create_url(relay_client), proxy=None), relay_client)
        await faulty.post("Browser.getVersion", text="x" * 1000)
        assert await faulty.is_disconnected()
    assert await client.evaluate("1 + 1") == 2


async def test_too_many_pending_commands_end_the_client(client, monkeypatch):
    monkeypatch.setattr(client_module, "MAX_PENDING_COMMANDS", 5)
    for _ in range(6):
        await client.post("Runtime.evaluate", client.page, expression="new Promise(() => {})", awaitPromise=True)
    assert await client.is_disconnected()


NAMES = st.sampled_from(
    (
        *("browserContextId", "targetId", "sessionId", "windowId", "handle", "guid", "url", "files", "data", "flatten"),
        *("features", "name", "value", "media", "width", "cookies", "permissions", "expression", "returnByValue"),
    )
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 200) | st.just(2**70) | st.floats(-2, 2) | st.text(max_size=3),
    lambda values: st.lists(values, max_size=2) | st.dictionaries(NAMES, values, max_size=3),
    max_leaves=4,
)
# Those whose parameters the relay reads.
METHODS = st.sampled_from(
    sorted(
        {*allowed_methods.CONTEXT_METHODS, *allowed_methods.BROWSER_METHODS, *allowed_methods.SESSION_METHODS}
        | {*page_emulation.METHODS, "IO.close", "Input.dispatchDragEvent", "Fetch.continueRequest"}
        | {"Runtime.evaluate", "Browser.setDownloadBehavior", "Target.createBrowserContext"}
    )
)


async def test_a_command_with_any_parameters_gets_a_response(connect):
    client, loop = await connect(snapshot_timeout_s=WAIT_S), asyncio.get_running_loop()
    sessions = await client.open_each_kind_of_session()

    async def send(method, session, params):
        client.received.clear()
        client.relay_client.handle_command(
            json.dumps({"id": 0, "method": method, "params": params, "sessionId": session})
        )
        return await client.response(0)

    @settings(max_examples=200)
    @given(METHODS, st.integers(0, 2), st.dictionaries(NAMES, VALUES, max_size=4))
    def check(method, session_index, params):
        response = asyncio.run_coroutine_threadsafe(send(method, sessions[session_index], params), loop).result()
        assert ("result" in response) != ("error" in response)

    await asyncio.to_thread(check)


async def test_a_client_that_stops_reading_is_disconnected_and_a_job_beside_it_succeeds(client, job, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_BACKLOG_BYTES", 2 * MB)
    await client.call("Runtime.enable", client.page)
    await client.call("Runtime.addBinding", client.page, name="report")
    client.websocket.transport.pause_reading()
    beside = asyncio.create_task(job("<title>Beside</title>", steps=[evaluate("document.title")]))
    for _ in range(100):  # the kernel's buffers fill first
        if not client.relay_client.closed.is_set():
            await client.context.pages[0].session.send("Runtime.evaluate", {"expression": "report('x'.repeat(1e6))"})
    assert client.relay_client.closed.is_set()
    assert result(await beside) == {"value": "Beside"}


async def test_a_popup_waits_for_its_client_until_that_disconnects(client, site):
    await client.goto(site.add("/", "<p>"))
    await client.call("Target.setAutoAttach", autoAttach=True, waitForDebuggerOnStart=True, flatten=True)
    site.add("/popup", "<script>fetch('/ran')</script>")
    client.received.clear()
    await client.post("Runtime.evaluate", client.page, expression="open('/popup', '', 'noopener')")
    attached = await client.event("Target.attachedToTarget")
    assert attached["waitingForDebugger"]
    assert client.context.targets[attached["targetInfo"]["targetId"]].pause_count == 1
    assert not site.visits_to("/ran")
    client.websocket.transport.abort()
    assert await eventually(lambda: site.visits_to("/ran"))


async def test_a_closed_client_leaves_no_session_and_no_paused_request(chromium, new_context, connect, site):
    context, sessions = await new_context(), chromium.browser.session.connection.sessions
    before = set(sessions)
    client = await connect(context)
    _, second, _ = await client.open_each_kind_of_session()
    await client.call("Target.attachToTarget", second, targetId=client.target_id, flatten=True)
    await client.call("Fetch.enable", client.page)
    await client.post("Page.navigate", client.page, url=site.add("/", "<p>"))
    await client.event("Fetch.requestPaused")
    late = {"id": 0, "method": "Target.attachToTarget", "params": {"targetId": client.target_id, "flatten": True}}
    client.relay_client.handle_command(json.dumps(late))
    client.relay_client.close()
    assert await client.is_disconnected()
    await eventually(lambda: site.visits_to("/"))
    assert await chromium.ping()
    assert set(sessions) == before


async def test_long_console_and_network_events_are_truncated(client, site, monkeypatch):
    monkeypatch.setattr(outbox, "MAX_NETWORK_TEXT_CHARACTERS", 50_000)
    await client.goto(site.add("/", "<p>"))
    for domain in ("Runtime", "Network"):
        await client.call(f"{domain}.enable", client.page)
    await client.evaluate("""const text = "x".repeat(200000);
      console.log(text);
      setTimeout(() => { throw new Error(text) });
      void fetch("/", {method: "POST", body: text})""")
    assert (await client.event("Runtime.consoleAPICalled"))["args"][0]["value"] == "x" * console.MAX_TEXT_CHARACTERS
    exception = (await client.event("Runtime.exceptionThrown"))["exceptionDetails"]["exception"]
    assert len(exception["description"]) == console.MAX_TEXT_CHARACTERS
    posted = await client.wait_for(lambda message: "postData" in message.get("params", {}).get("request", {}))
    assert posted["params"]["request"]["postData"] == "x" * 50_000
