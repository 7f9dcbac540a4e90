"""Reading the driver's length-prefixed messages."""

import asyncio
import json
import os

import pytest

from apps.browser.chromium.driver_output import MessageReader


def framed(*messages):
    return b"".join(
        len(data).to_bytes(4, "little") + data for data in (json.dumps(message).encode() for message in messages)
    )


async def read(data, deliver, piece=1 << 30):
    output, feed = os.pipe()

    def write():
        with os.fdopen(feed, "wb", buffering=0) as pipe:
            for at in range(0, len(data), piece):
                pipe.write(data[at : at + piece])

    await asyncio.gather(MessageReader(output, deliver).read_all(), asyncio.to_thread(write))


@pytest.mark.parametrize("piece", [1, 3, 1000, 1 << 30])
async def test_messages_arrive_whole_and_in_order_however_they_are_cut(piece):
    messages, heard = [{"n": 1}, "é" * (300_000 if piece > 3 else 30), [], {"n": 2}], []
    await read(framed(*messages) + framed("cut short")[:-1], heard.append, piece)
    assert heard == messages


async def test_all_that_a_message_wakes_runs_before_the_next():
    heard, tasks = [], []

    async def react(message):
        for _ in range(5):
            await asyncio.sleep(0)
        heard.append(-message)

    await read(
        framed(1, 2, 3), lambda message: (heard.append(message), tasks.append(asyncio.create_task(react(message))))
    )
    assert heard == [1, -1, 2, -2, 3, -3]


async def test_a_message_that_cannot_be_handed_on_ends_the_reading():
    with pytest.raises(ZeroDivisionError):
        await read(framed(0, 1), lambda message: 1 / message)
