"""Fixtures for the tests of monitoring and incidents."""

import logging

import pytest

from apps.jobs.admission import refusal_counts


@pytest.fixture(autouse=True)
def fail_on_logged_errors(caplog):
    """Reset this process's refusal counts, and fail if a response logged an error instead of raising it."""
    with refusal_counts.take_counts():
        pass
    yield
    failed = [
        record
        for record in caplog.get_records("call")
        if record.name.startswith("apps.") and record.levelno >= logging.ERROR
    ]
    assert failed == [], caplog.text
