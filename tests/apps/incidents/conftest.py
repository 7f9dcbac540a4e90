import logging

import pytest

from apps.jobs.admission import refusal_counts


@pytest.fixture(autouse=True)
def fail_on_logged_errors(caplog):
    """Refusals are counted in the process, and a response that fails is only logged."""
    with refusal_counts.take_counts():
        pass
    yield
    failed = [it for it in caplog.get_records("call") if it.name.startswith("apps.") and it.levelno >= logging.ERROR]
    assert failed == [], caplog.text
