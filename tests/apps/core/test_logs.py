"""Log lines carry context fields, and no text from pages or users."""

import asyncio
import errno
import json
import logging
import traceback

import pytest
from django.db import IntegrityError, OperationalError

from apps.browser.chromium.launch import LaunchFailed
from apps.core import logs
from apps.core.db.connections import ReadOnlyServer
from apps.core.storage.errors import StorageUnavailable

PRIVATE = ("Salary: 90,000", "token=hunter2")
QUOTE = f'{PRIVATE[0]} at https://shop.example/pay?{PRIVATE[1]}\n  File "{PRIVATE[0]}", line 1, in pay'
logger = logging.getLogger("apps.test")


@pytest.fixture(autouse=True)
def no_ids_yet(monkeypatch):
    monkeypatch.setattr(logs, "_process_fields", {})


@pytest.fixture(params=[True, False], ids=["json", "text"])
def written(request, caplog, monkeypatch):
    monkeypatch.setattr(caplog.handler, "formatter", logs.RedactingFormatter(as_json=request.param))
    yield caplog
    assert caplog.get_records("call")
    assert not [text for text in PRIVATE if text in "".join(map(caplog.handler.format, caplog.get_records("call")))]


def fail_in_a_chain():
    try:
        raise ExceptionGroup(QUOTE, [KeyError(QUOTE)])
    except ExceptionGroup as error:
        raise ValueError(QUOTE) from error


def test_a_line_carries_the_ids_of_its_process_and_of_its_own_task(caplog, monkeypatch):
    monkeypatch.setattr(caplog.handler, "formatter", logs.RedactingFormatter(as_json=True))
    logs.set_process_fields(host="one", group=7)

    async def attempt(number):
        logs.set_task_fields(job=f"job-{number}", context=number)
        await asyncio.sleep(0)
        logger.warning("Attempt %s.", number)

    async def group():
        await asyncio.gather(attempt(1), attempt(2))
        logger.error("Done.")

    asyncio.run(group())
    lines = [json.loads(line) for line in caplog.text.splitlines()]
    assert all(line.pop("at").endswith("+00:00") for line in lines)
    shared = {"level": "warning", "logger": "apps.test", "host": "one", "group": 7}
    assert lines == [
        shared | {"message": "Attempt 1.", "job": "job-1", "context": 1},
        shared | {"message": "Attempt 2.", "job": "job-2", "context": 2},
        shared | {"message": "Done.", "level": "error"},
    ]


def test_a_traceback_has_types_and_places_and_no_message(written):
    try:
        fail_in_a_chain()
    except ValueError:
        logger.exception("It failed.")
    assert all(text in written.text for text in ("ValueError", "KeyError", "in fail_in_a_chain"))


def test_an_exception_in_a_message_is_only_named(written):
    logger.error("Not stored: %s", IntegrityError(QUOTE))
    logger.error(KeyError(QUOTE))
    logger.error("Not stored: %s", OSError(errno.ENOSPC, "No space left on device", QUOTE))
    logger.error("No browser: %s", LaunchFailed("libnss3.so is missing"))
    assert all(
        text in written.text for text in ("IntegrityError", "KeyError", "No space left", "libnss3.so is missing")
    )


def test_the_exceptions_whose_messages_are_logged_still_have_those_names():
    safe = (LaunchFailed, StorageUnavailable, OperationalError, ReadOnlyServer)
    assert {error.__name__ for error in safe} == set(logs._SAFE_EXCEPTIONS)


def test_asyncio_does_not_quote_a_task_or_a_callback(written):
    async def fail():
        raise ValueError(QUOTE)

    async def forget():
        asyncio.get_running_loop().call_soon(int, PRIVATE[0])
        await asyncio.wait([asyncio.create_task(fail())])

    asyncio.run(forget())
    assert "Exception in callback int" in written.text
    assert "Task exception was never retrieved" in written.text


def test_django_q_does_not_quote_a_result(written):
    try:
        fail_in_a_chain()
    except ValueError as error:
        message = f"Failed 'run_group' (a-name) - {error} : {traceback.format_exc()}"
    written.handler.handle(logging.makeLogRecord({"name": "django-q", "msg": message, "levelno": logging.ERROR}))
    assert all(text in written.text for text in ("Failed 'run_group'", "in fail_in_a_chain"))
