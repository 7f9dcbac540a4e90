"""The rules for restraints and recovery rounds."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.incidents.models import Cause, IncidentState
from apps.incidents.response import rules as response_rules
from apps.incidents.response.rules import AttemptSummary, RecoveryCriteria

GOOD = AttemptSummary(succeeded=True, held_s=1, close_s=0.05, released_slot=True)
DEMANDS = RecoveryCriteria(success_rate=0.9, p95_s=2, emergency_memory=0.1)


@given(st.sampled_from(Cause), st.sampled_from(IncidentState), st.booleans(), st.booleans(), st.booleans())
def test_an_open_incident_always_holds_back_and_never_takes_the_last_host_out(cause, state, host, present, last):
    level = response_rules.get_restraint_level(cause, state, is_host=host, is_present=present, is_last=last)
    assert (level is None) == (state == "closed")
    assert (level == "out") == (state == "held" and host and not last and cause != "leak")


@pytest.mark.parametrize(
    ("cause", "state", "is_host", "is_present", "level"),
    [
        ("memory", "containing", True, False, "stopped"),
        ("leak", "containing", True, True, "reduced"),
        ("memory", "held", True, True, "stopped"),
        ("memory", "held", True, False, "reduced"),
        ("memory", "verified", True, False, "reduced"),
        ("timeouts", "recovering", False, False, "reduced"),
        ("backlog", "recovering", False, False, "rationed"),
    ],
)
def test_how_far_it_holds_back(cause, state, is_host, is_present, level):
    assert (
        response_rules.get_restraint_level(cause, state, is_host=is_host, is_present=is_present, is_last=True) == level
    )


@pytest.mark.parametrize(
    ("then", "now", "has_had_time", "has_worsened"),
    [(0.08, 0.06, False, False), (0.08, 0.03, False, True), (0.08, 0.08, True, True), (0, 0, False, False)],
)
def test_worsening(then, now, has_had_time, has_worsened):
    assert response_rules.has_worsened(then, now, has_had_time=has_had_time) == has_worsened


@pytest.mark.parametrize(
    ("runs", "memory_share", "fault"),
    [
        ([], 0.5, "0 of 0 jobs did not succeed."),
        ([GOOD] * 8 + [GOOD._replace(succeeded=False)] * 2, 0.5, "2 of 10 jobs did not succeed."),
        ([GOOD._replace(held_s=3)] * 6, 0.5, "p95 was 3 s, against an objective of 2 s."),
        ([GOOD] * 6, 0.14, "Available memory fell to 14%, and the margin is 15%."),
        ([GOOD] * 6, None, "The host's memory was not read meanwhile."),
        ([GOOD] * 5 + [GOOD._replace(released_slot=False)], 0.5, "1 of 6 contexts were not closed by their jobs."),
        ([GOOD] * 3 + [GOOD._replace(close_s=2)] * 3, 0.5, "Closing a context slowed from 50 ms to 2 s."),
    ],
)
def test_each_fault_of_a_round_is_named(runs, memory_share, fault):
    assert response_rules.find_recovery_faults(runs, memory_share, DEMANDS) == [fault]


def test_a_round_within_its_objectives_passes():
    runs = [GOOD] * 8 + [GOOD._replace(succeeded=False), GOOD._replace(close_s=5)]
    assert response_rules.find_recovery_faults(runs, 0.16, DEMANDS) == []


@given(st.floats(0.01, 0.99))
def test_every_threshold_leaves_a_margin_that_a_host_can_have(threshold):
    demands = RecoveryCriteria(1, None, threshold)
    assert (
        response_rules.find_recovery_faults([GOOD], 1, demands),
        len(response_rules.find_recovery_faults([GOOD], threshold, demands)),
    ) == ([], 1)
