"""How long the rules wait, on a simulated clock."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.browser.settling.data_requests import NetworkActivity
from apps.browser.settling.page_activity import PageActivity
from apps.browser.settling.rules import SETTLED, Reading, SettlingRules

STREAM = NetworkActivity(streams=("ws://site/feed",))
QUIET = NetworkActivity()


def run(read, step_s=0.04, **options):
    """Return when the wait ends and its last verdict. `read` gives the reading at a time on the page's clock."""
    rules, skipped_s = SettlingRules(**options), 0
    for number in itertools.islice(itertools.count(), 5000):
        verdict = rules.decide(read(number * step_s + skipped_s), step_s if number else 0)
        skipped_s += verdict.skip_ms / 1000
        if not verdict.is_waiting:
            return number * step_s, verdict
    raise AssertionError("The wait did not end.")


def animation(duration_s):
    def read(now):
        return Reading(PageActivity(has_animation_frame=now < duration_s, events=int(min(now, duration_s) * 60)), QUIET)

    return read


def test_a_page_that_has_scheduled_nothing_has_settled_at_once():
    assert run(lambda _: Reading(PageActivity(), QUIET)) == (0, SETTLED)


@pytest.mark.parametrize("pending", [{}, {"any_timer_ms": 30_000}, {"repeat_ms": 1900}])
def test_a_page_with_nothing_due_soon_takes_one_more_reading(pending):
    assert run(lambda _: Reading(PageActivity(events=9, **pending), QUIET)) == (0.04, SETTLED)


@pytest.mark.parametrize(
    "read",
    [
        animation(1e9),
        lambda _: Reading(PageActivity(), STREAM),
        lambda now: Reading(PageActivity(has_fast_timer=True, value_changes=int(now * 10)), QUIET),
        lambda now: Reading(PageActivity(repeat_ms=1000 - now * 1000 % 1000, events=int(now)), QUIET),
        lambda now: Reading(PageActivity(), NetworkActivity(polling=("/poll",), has_polled=True, events=int(now * 5))),
    ],
    ids=["spinner", "socket", "stopwatch", "clock", "polling"],
)
def test_a_page_that_never_rests_takes_about_a_second(read):
    waited_s, verdict = run(read, may_skip_time=True)
    assert 1 <= waited_s <= 1.3
    assert verdict is SETTLED


def test_an_animation_takes_its_real_time_only_if_a_step_may_follow():
    assert run(animation(1), may_skip_time=True)[0] < 0.35
    assert 2.5 <= run(animation(2.5))[0] < 2.7
    assert run(animation(3), waits_for_animations=False)[0] < 0.1


def test_new_content_from_a_stream_extends_the_wait():
    assert 3.1 < run(lambda now: Reading(PageActivity(mutated_places=min(2, int(now))), STREAM))[0] < 3.3


def test_a_slow_page_gets_up_to_three_times_as_long():
    assert 3.5 < run(lambda _: Reading(PageActivity(), STREAM), step_s=0.5)[0] <= 4


@given(
    st.lists(
        st.builds(
            Reading,
            st.builds(
                PageActivity,
                task=st.sampled_from(["", "IndexedDB", "the body of a response"]),
                timer_ms=st.sampled_from([-5, 300, 1e9]),
                has_animation_frame=st.booleans(),
                events=st.integers(0, 9),
                content_size=st.integers(0, 99),
            ),
            st.builds(
                NetworkActivity, awaited=st.sampled_from([(), ("/api",)]), streams=st.sampled_from([(), ("/s",)])
            ),
            st.sampled_from([(), ("a worker",)]),
        )
    ),
    st.floats(0, 5),
)
def test_whatever_came_before_unfinished_work_is_waited_for_and_named(readings, step_s):
    rules = SettlingRules(may_skip_time=True)
    for reading in readings:
        verdict = rules.decide(reading, step_s)
        if reading.page.task or reading.page.timer_ms < 1e9 or reading.network.awaited or reading.busy:
            assert (verdict.is_waiting, bool(verdict.pending), verdict.skip_ms) == (True, True, 0)
