"""The rules for retrying a failed attempt, and its backoff."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.core.failures import ErrorKind, Failure
from apps.jobs.lifecycle import retries


@pytest.mark.parametrize(
    ("kind", "permanent", "attempt", "acted", "repeatable", "ends_as"),
    [
        ("infrastructure", False, 1, False, False, None),
        ("network", False, 2, False, False, None),
        ("network", False, 3, False, False, "cause"),
        ("network", True, 1, False, False, "cause"),
        ("application", False, 1, True, False, "cause"),
        ("timeout", False, 1, True, True, "cause"),
        ("infrastructure", False, 1, True, True, None),
        ("infrastructure", False, 1, True, False, "outcome_unknown"),
        ("infrastructure", False, 3, True, False, "outcome_unknown"),
        ("network", False, 1, True, False, "outcome_unknown"),
    ],
)
def test_retry_rules(kind, permanent, attempt, acted, repeatable, ends_as):
    failure = Failure(ErrorKind(kind), "cause", "It failed.", permanent=permanent)
    rules = retries.RetryRules(3, ["infrastructure", "network"], repeatable)
    final = retries.get_final_failure(failure, attempt=attempt, may_have_acted=acted, rules=rules)
    assert (final and final.code) == ends_as


@given(st.floats(0.1, 60), st.integers(1, 100))
def test_back_off_is_bounded(first_s, attempt):
    assert first_s / 2 <= retries.get_backoff_s(first_s, attempt) <= retries.MAX_BACKOFF_S
