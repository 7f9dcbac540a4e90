"""The connection to the browser's pipe, with a transport that only records what is written."""

import asyncio
import json

import pytest

from apps.browser.cdp import connection as connection_module
from apps.browser.cdp.connection import CLOSED_MESSAGE, CRASHED_MESSAGE, CdpConnection, decode_message, encode_message
from apps.browser.failures import BrowserError


class RecordingTransport(asyncio.Transport):
    written = b""

    def write(self, data):
        self.written += data

    def is_closing(self):
        return False


@pytest.fixture
def transport():
    return RecordingTransport()


@pytest.fixture
def connection(transport):
    connection = CdpConnection()
    connection.connection_made(transport)
    return connection


def encode(*messages):
    return b"".join(json.dumps(message, ensure_ascii=False).encode() + b"\0" for message in messages)


def attach(parent, session_id):
    event = {"method": "Target.attachedToTarget", "params": {"sessionId": session_id}, "sessionId": parent.id}
    parent.connection.data_received(encode(event))
    return parent.children[session_id]


async def get_errors(*results):
    return [error.message for error in await asyncio.gather(*results, return_exceptions=True)]


def test_messages_may_be_cut_at_any_byte(connection):
    texts, received = ["é€😀", "\0", ""], []
    connection.root.on("Test.event", lambda params: received.append(params["text"]))
    data = encode(*({"method": "Test.event", "params": {"text": text}} for text in texts))
    in_two = [(data[:cut], data[cut:]) for cut in range(len(data))]
    for chunks in (*in_two, [bytes([byte]) for byte in data]):
        received.clear()
        for chunk in chunks:
            connection.data_received(chunk)
        assert received == texts


async def test_responses_are_matched_to_commands_in_any_order(connection):
    first, second = connection.root.send("Test.first"), connection.root.send("Test.second")
    connection.data_received(encode({"id": 2, "error": {"message": "No."}}, {"id": 1, "result": {"value": 1}}))
    assert await first == {"value": 1}
    with pytest.raises(BrowserError, match="No") as raised:
        await second
    assert raised.value.refused_method == "Test.second"


async def test_detaching_fails_the_commands_of_a_session_and_of_its_children(connection):
    page, other = attach(connection.root, "page"), attach(connection.root, "other")
    frame = attach(page, "frame")
    unaffected, pending = other.send("Test.run"), [page.send("Test.run"), frame.send("Test.run")]
    connection.data_received(encode({"method": "Target.detachedFromTarget", "params": {"sessionId": "page"}}))
    assert await get_errors(*pending, page.send("Test.later")) == [CLOSED_MESSAGE] * 3
    assert set(connection.sessions) == {"", "other"}
    connection.data_received(encode({"id": 2, "result": {}}, {"id": 1, "result": {}}))  # the first comes too late
    assert await unaffected == {}


async def test_a_crash_fails_the_commands_of_its_session_only(connection):
    page = attach(connection.root, "page")
    unaffected, pending = connection.root.send("Test.run"), page.send("Test.run")
    page.mark_crashed()
    assert await get_errors(pending, page.send("Test.later")) == [CRASHED_MESSAGE] * 2
    assert not unaffected.done()


async def test_a_closed_pipe_fails_every_command(connection):
    pending = [session.send("Test.run") for session in (connection.root, attach(connection.root, "page"))]
    connection.pause_writing()
    connection.connection_lost(None)
    assert await get_errors(*pending, connection.root.send("Test.later")) == [CLOSED_MESSAGE] * 3
    assert (connection.is_open, connection.sessions, connection.is_writable.is_set()) == (False, {}, True)


async def test_an_oversized_command_fails_and_is_not_written(connection, transport, monkeypatch):
    monkeypatch.setattr(connection_module, "MAX_COMMAND_BYTES", 1000)
    with pytest.raises(BrowserError, match=r"Test\.large is larger than"):
        await connection.root.send("Test.large", {"text": "é" * 200})  # each is written as six bytes
    connection.root.post("Test.small")
    await asyncio.sleep(0)
    assert transport.written == b'{"id":2,"method":"Test.small","params":{}}\0'


@pytest.mark.parametrize("value", ["\ud83d", "\0é😀", 2**70, 0.1, 1e308, json.loads("[" * 300 + "]" * 300)])
def test_any_value_of_a_page_is_decoded_exactly(value):
    assert decode_message(encode_message({"result": value})) == {"result": value}
