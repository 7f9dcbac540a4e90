"""Histograms of durations."""

import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.incidents.metrics import histograms

durations_ms = st.lists(st.floats(1, 4e6), min_size=1, max_size=60)


def sketch(durations):
    return Counter(map(histograms.get_bucket, durations))


@given(durations_ms, durations_ms, st.sampled_from([0.5, 0.95, 0.99]))
def test_a_percentile_of_merged_sketches_is_within_the_bound(some, others, share):
    ordered = sorted(some + others)
    exact_s = ordered[math.ceil(share * len(ordered)) - 1] / 1000
    merged = histograms.merge([sketch(some), sketch(others)])
    assert histograms.get_percentile_s(merged, share) == pytest.approx(exact_s, rel=0.055)


def test_a_sketch_stays_small():
    assert len(sketch(range(0, 3_600_000, 97))) < 160


def test_nothing_has_no_percentile_and_an_instant_takes_a_millisecond():
    assert (histograms.get_percentile_s({}, 0.5), histograms.get_percentile_s(sketch([0]), 0.5)) == (None, 0.001)
