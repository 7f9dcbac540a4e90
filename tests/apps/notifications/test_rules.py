from datetime import UTC, datetime

import pytest
from django.core.exceptions import ImproperlyConfigured
from hypothesis import given
from hypothesis import strategies as st

from apps.capacity import models as capacity
from apps.core.approval_requests import RequestState
from apps.fleet.models import HostState
from apps.incidents.models import IncidentState
from apps.notifications import email_url, event_types
from apps.notifications.queue import backlog
from apps.notifications.sending import retries
from apps.notifications.sending.retries import SendResult
from apps.policies.models import ReleaseState
from apps.rollouts import models as rollouts
from tests.support.system import CHECKOUT

NOW = datetime(2027, 1, 1, tzinfo=UTC)


def test_every_state_has_an_event_type_and_every_event_type_is_documented():
    states = {
        "host": HostState,
        "incident": IncidentState,
        "release": ReleaseState,
        "limit_request": RequestState,
        "canary": rollouts.CanaryState,
        "comparison": set(rollouts.ComparisonState) - set(rollouts.OPEN_STATES),
        "measurement": set(capacity.MeasurementState) - set(capacity.OPEN_STATES),
    }
    assert {
        f"{family}.{state}" for family, members in states.items() for state in members
    } <= event_types.MESSAGES.keys()
    rows = (CHECKOUT / "docs" / "notifications.md").read_text().splitlines()
    for family, _, name in (kind.partition(".") for kind in event_types.MESSAGES):
        assert any(row.startswith(f"| `{family}.`") and f"`{name}`" in row for row in rows), name


@given(st.sampled_from(list(event_types.MESSAGES)), st.text())
def test_a_message_is_one_printable_line(kind, text):
    assert event_types.format_message(
        kind, "1", dict.fromkeys(("title", "summary", "why", "class"), text)
    ).isprintable()


@pytest.mark.parametrize(
    ("header", "seconds"),
    [
        ("120", 120),
        ("Fri, 01 Jan 2027 00:02:00 GMT", 120),
        ("Fri Jan  1 00:02:00 2027", 120),
        ("Thu, 31 Dec 2026 00:00:00 GMT", 0),
        ("9" * 5000, 3600),
        *((odd, 0) for odd in ("", "-5", "nan", "soon", "Fri, 01 Jan 99999999999999999999 00:00:00 GMT")),
    ],
)
def test_retry_after(header, seconds):
    assert retries.classify_status(503, header, NOW).retry_after_s == seconds


def test_statuses():
    results = {
        status: retries.classify_status(status, "", NOW).result for status in (204, 301, 404, 408, 410, 429, 500)
    }
    assert results == {
        204: SendResult.DELIVERED,
        **dict.fromkeys((301, 410), SendResult.REFUSED),
        404: SendResult.REJECTED,
        **dict.fromkeys((408, 429, 500), SendResult.FAILED),
    }


def test_waits_double_up_to_their_bounds():
    failed = retries.classify_status(500, "", NOW)
    assert [retries.compute_backoff_s(failed, attempts) for attempts in (1, 2, 3, 10**6)] == [1, 2, 4, 600]
    assert [retries.compute_set_aside_s(failed, failures) for failures in (1, 2, 3, 4, 10**6)] == [0, 0, 8, 16, 300]


@given(st.lists(st.integers(1, 30), max_size=12))
def test_the_longest_backlogs_are_cut_first_and_no_more_than_needed(sizes):
    over = backlog.compute_excess(dict(enumerate(sizes)), backlog.BacklogLimits(per_receiver=20, overall=50))
    kept = [size - over.get(at, 0) for at, size in enumerate(sizes)]
    assert sum(kept) == min(50, sum(min(20, size) for size in sizes))
    assert all(max(kept) - 1 <= kept[at] <= 20 for at in over)


def test_the_mail_server_is_read_from_its_url():
    server = email_url.parse_email_url("smtp://bob%40ops.example:p%2Fw@mail.example")
    assert (server.port, server.sender, server.password, server.starts_tls) == (25, "bob@ops.example", "p/w", True)
    assert email_url.parse_email_url("smtps://mail.example?from=a+b@ops.example").sender == "a+b@ops.example"


@pytest.mark.parametrize(
    "url",
    ["mail.example", "http://mail.example", "smtp://u:tell/tale@h", "smtp://h?form=a@b.example", "smtp://h?from=a"],
)
def test_a_bad_mail_url_is_refused_without_being_quoted(url):
    with pytest.raises(ImproperlyConfigured) as refused:
        email_url.parse_email_url(url)
    assert "tell" not in str(refused.value)
