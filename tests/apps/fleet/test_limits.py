"""Computing a class's limit on a host."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.core.units import MB
from apps.fleet import limits
from apps.fleet.limits import EffectiveLimit, StoredLimit

HERE = {"region_id": 1, "release_id": 1, "shape": "small"}


def stored(per_host, per_group, **fields):
    figures = {"per_host": per_host, "per_group": per_group, "carried": per_host, "ceiling": None}
    guard = {"emergency_memory": 0.1, "on_margin_lost": "reduce"}
    return StoredLimit(**HERE | {"was_release_active": True, "basis": "approved"} | figures | guard | fields)


def here(*rows, provisional=10):
    return limits.resolve(rows, **HERE, unmeasured=provisional)


@pytest.mark.parametrize(
    ("cpus", "available_mb", "limit"), [(2, 24_000, 4), (16, 64_000, 32), (16, 2048, 6), (0.25, 8000, 1), (4, 100, 1)]
)
def test_the_provisional_limit_is_two_per_core_and_fewer_where_memory_is_short(cpus, available_mb, limit):
    assert limits.provisional_limit(cpus, available_mb * MB) == limit


def test_without_a_limit_the_provisional_one_holds():
    assert here() == limits.build_provisional(10) == EffectiveLimit(10, 8, 10)


def test_the_limit_of_the_region_release_and_shape_applies_with_the_lowest_ceiling_of_any():
    elsewhere = stored(3, 3, shape="large", ceiling=30)
    assert here(elsewhere, stored(24, 12)) == EffectiveLimit(24, 12, 24, "approved", 30, 0.1, "reduce")


def test_an_unmeasured_shape_takes_the_strictest_of_each_figure():
    rows = stored(6, 6, shape="large"), stored(20, 2, region_id=2, emergency_memory=0.3, on_margin_lost="drain")
    assert here(*rows) == EffectiveLimit(6, 2, 6, "provisional", None, 0.3, "drain")


def test_a_limit_on_a_candidate_changes_nothing_on_the_active_release():
    assert here(stored(2, 2, release_id=2, was_release_active=False, ceiling=2)) == here()
    assert here(stored(2, 2, release_id=2)).per_host == 2


def test_a_lowered_provisional_limit_leaves_a_jobs_share_of_the_host_unchanged():
    assert here(stored(2, 2, shape="", basis="provisional", carried=None)).carried == 10


_ROWS = st.builds(
    lambda sizes, **fields: stored(max(sizes), min(sizes), **fields),
    st.tuples(st.integers(1, 50), st.integers(1, 50)),
    shape=st.sampled_from(["", "large"]),
    region_id=st.integers(1, 2),
    release_id=st.integers(1, 2),
)


@given(st.lists(_ROWS, max_size=4), st.integers(1, 50))
def test_nothing_approved_elsewhere_raises_a_provisional_limit(rows, provisional):
    limit = here(*rows, provisional=provisional)
    assert 1 <= limit.per_group <= limit.per_host <= limit.carried <= provisional


@given(st.integers(1, 50), st.floats(0, 1), st.sampled_from([None, "reduce", "divert", "drain"]), st.booleans())
def test_pressure_never_raises_a_limit_and_stops_starts_only_for_a_cause(limit, share, action, is_diverted):
    allowed = EffectiveLimit(limit, 1, limit, emergency_memory=0.3)
    lowered = limits.apply_memory_pressure(allowed, share, action, is_diverted=is_diverted)
    assert lowered.per_host <= limit
    assert (lowered.per_host == 0) == (share < 0.3 or (action == "divert" and is_diverted))
