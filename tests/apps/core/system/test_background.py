"""Background tasks and threads restart after an exception."""

import asyncio
import threading

import pytest

from apps.core.system import background


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(background, "RESTART_DELAY_S", 0)


def test_a_task_that_fails_is_logged_and_restarted_until_it_returns(caplog):
    errors = [KeyError(), ValueError()]

    async def work():
        if errors:
            raise errors.pop()

    asyncio.run(background.keep_running("listener", work))
    assert [record.exc_info[0] for record in caplog.records] == [ValueError, KeyError]
    assert "'listener' failed" in caplog.text


def test_a_task_can_be_cancelled(caplog):
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(background.keep_running("listener", asyncio.Event().wait), 0.01))
    assert not caplog.records


def test_a_thread_that_fails_or_exits_is_logged_and_restarted(caplog):
    errors, finished = [SystemExit(), ValueError()], threading.Event()

    def work():
        if errors:
            raise errors.pop()
        finished.set()

    background.start_thread("worker", work)
    assert finished.wait(30)
    assert [record.exc_info[0] for record in caplog.records] == [ValueError, SystemExit]
