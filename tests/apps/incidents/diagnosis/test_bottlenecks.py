"""Attributing a backlog's wait to bottlenecks."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.incidents.diagnosis.bottlenecks import BacklogEvidence, Bottleneck, SlotTime, WaitCause, diagnose

ANY = {None: 100}


def identity(name):
    return WaitCause(Bottleneck.IDENTITY, name)


def holding(**parts):
    return SlotTime(**{"held": 10, "opening": 0.1, "connecting": 0, "outside": 0.1, "closing": 0.05} | parts)


@pytest.mark.parametrize(
    ("evidence", "cause", "more_hosts_help"),
    [
        (BacklogEvidence(ANY), "slots", True),
        (BacklogEvidence(ANY, slot_time=holding(), cpu_busy=0.3), "slots", True),
        (BacklogEvidence(ANY, slot_time=holding(outside=9), rival="bulk"), "slots", True),
        (BacklogEvidence(ANY, slot_time=holding(), cpu_busy=0.95), "cpu", True),
        (BacklogEvidence(ANY, slot_time=holding(opening=6, closing=3), cpu_busy=0.95), "cpu", True),
        (BacklogEvidence(ANY, slot_time=holding(unanswered=9), cpu_busy=0.95), "cpu", True),
        (BacklogEvidence({identity("shop"): 100}, blocked_by=WaitCause(Bottleneck.MEMORY)), "memory", True),
        (BacklogEvidence({identity("shop"): 90, None: 10}, cpu_busy=1), "identity", False),
        (BacklogEvidence(ANY, ceiling=WaitCause(Bottleneck.ROUTE, "eu"), cpu_busy=1), "route", False),
        (BacklogEvidence(ANY, route="eu", slot_time=holding(connecting=8, outside=9)), "route", False),
        (BacklogEvidence(ANY, slot_time=holding(outside=9), cpu_busy=0.95), "site", False),
        (BacklogEvidence(ANY, slot_time=holding(unanswered=9), cpu_busy=0.1), "site", False),
        (BacklogEvidence(ANY, slot_time=holding(opening=7), cpu_busy=0.3), "launch", False),
        (BacklogEvidence(ANY, slot_time=holding(closing=7), cpu_busy=0.95), "cleanup", False),
        (BacklogEvidence(ANY, slot_time=SlotTime(0.1, 0.05, 0, 0, 0.04)), "slots", True),
    ],
)
def test_each_bottleneck_is_told_apart(evidence, cause, more_hosts_help):
    diagnosis = diagnose("reports", [evidence])
    assert (diagnosis.cause, diagnosis.more_hosts_help) == (cause, more_hosts_help)


def test_the_headline_names_the_share_and_the_identity():
    diagnosis = diagnose("reports", [BacklogEvidence({identity("shop-1"): 82, None: 18})])
    assert diagnosis.headline == "82% of the wait is for identity shop-1; more hosts would not help."


def test_many_identities_are_one_cause():
    diagnosis = diagnose(
        "reports", [BacklogEvidence({identity(f"shop-{number}"): 4 for number in range(20)} | {None: 20})]
    )
    assert diagnosis.headline == "80% of the wait is for identity shop-0 and 19 more; more hosts would not help."


def test_the_verdict_is_on_the_whole_wait():
    regions = [BacklogEvidence({identity("shop"): 40, None: 30}), BacklogEvidence({None: 30}, cpu_busy=1)]
    assert diagnose("reports", regions).headline.endswith("identity shop; more hosts would help with 60% of it.")


def test_no_backlog_has_no_cause():
    diagnosis = diagnose("reports", [])
    assert (diagnosis.cause, diagnosis.headline, diagnosis.more_hosts_help) == (None, "No job is waiting.", False)


seconds = st.floats(0.001, 10_000)
reasons = st.builds(WaitCause, st.sampled_from(Bottleneck), st.sampled_from(["a", "{b}"]))
evidence = st.builds(
    BacklogEvidence,
    waits_s=st.dictionaries(st.none() | st.sampled_from("abc").map(identity), seconds, min_size=1),
    blocked_by=st.none() | reasons,
    ceiling=st.none() | reasons,
    rival=st.sampled_from(["", "bulk"]),
    slot_time=st.none() | st.builds(SlotTime, *[st.just(0) | seconds] * 6),
    cpu_busy=st.none() | st.floats(0, 1),
)


@given(st.lists(evidence, min_size=1, max_size=3))
def test_shares_add_up_and_come_largest_first(regions):
    parts = diagnose("reports", regions).shares
    shares = [part.share for part in parts]
    assert sum(shares) == pytest.approx(1, abs=0.03)  # those under half a per cent are left out
    assert shares == sorted(shares, reverse=True)
    assert len({(part.cause, part.subject) for part in parts}) == len(parts)
