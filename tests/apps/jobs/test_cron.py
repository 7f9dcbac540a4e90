"""Cron expressions, across daylight saving changes too."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.jobs import cron


def firings(expression, start, count, zone="Europe/Madrid"):
    moment, times = datetime.fromisoformat(f"{start}Z"), []
    for _ in range(count):
        moment = cron.get_next_time(expression, zone, moment)
        times.append(f"{moment:%d %H:%M}")
    return times


# In 2027 Madrid skips 02:00 to 03:00 at 01:00 UTC on 28 March, and repeats it from 01:00 UTC on 31 October.
@pytest.mark.parametrize(
    ("expression", "start", "expected"),
    [
        ("30 2 * * *", "2027-03-27T00:00", ["27 01:30", "28 01:00", "29 00:30"]),
        ("0,30 2,3 * * *", "2027-03-28T00:00", ["28 01:00", "28 01:30", "29 00:00"]),
        ("30 2 * * *", "2027-10-30T00:00", ["30 00:30", "31 00:30", "01 01:30"]),
        ("30 2 * * *", "2027-10-31T01:10", ["01 01:30"]),
        ("30 * * * *", "2027-03-28T00:00", ["28 00:30", "28 01:30", "28 02:30"]),
        ("30 * * * *", "2027-10-31T00:00", ["31 00:30", "31 01:30", "31 02:30"]),
    ],
)
def test_a_time_of_day_fires_once_and_an_interval_keeps_its_pace_when_the_clocks_change(expression, start, expected):
    assert firings(expression, start, len(expected)) == expected


@given(
    st.sampled_from(["* * * * *", "*/20 * * * *", "15 0-3 * * *", "0 0 * * *"]),
    st.sampled_from(
        [
            ("Europe/Madrid", datetime(2027, 10, 31, 1, tzinfo=UTC)),
            ("America/Santiago", datetime(2027, 9, 5, 4, tzinfo=UTC)),
            ("Australia/Lord_Howe", datetime(2027, 4, 3, 15, tzinfo=UTC)),
        ]
    ),
    st.timedeltas(timedelta(hours=-2), timedelta(hours=2)),
)
def test_the_next_time_is_ahead(expression, change, offset):
    zone, moment = change[0], change[1] + offset
    assert moment < cron.get_next_time(expression, zone, moment) <= moment + timedelta(hours=25)


@pytest.mark.parametrize("expression", ["", "@daily", "* * * * * *", "60 * * * *", "0 0 30 2 *", "0 0 */31 2 1#2"])
def test_what_would_never_fire_is_refused(expression):
    with pytest.raises(ValueError, match=r"five fields|No date"):
        cron.validate(expression)


@given(st.lists(st.just("*") | st.text("0123*/-,#LW²", min_size=1, max_size=5), min_size=5, max_size=5))
def test_any_text_is_usable_or_refused(fields):
    with suppress(ValueError):
        assert cron.get_next_time(cron.validate(" ".join(fields)), "UTC", datetime.now(UTC))
