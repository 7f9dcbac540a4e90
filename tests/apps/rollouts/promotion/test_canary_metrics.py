"""Counting a canary's live jobs."""

from apps.rollouts.promotion import canary_metrics, gate
from tests.apps.rollouts.promotion.test_canaries import canary  # noqa: F401 (a fixture)
from tests.support.factories.records import add_group
from tests.support.factories.rollouts import ran


def test_jobs_are_counted_only_so_far_whether_or_not_a_group_is_open(host, new, scope, canary):  # noqa: F811
    assert canary_metrics.get_figures(canary).jobs_by_shape == {host.shape: 0}
    ran(new, scope.workload_class, host, canary_metrics.WINDOW_JOBS + 5)
    of_closed = canary_metrics.get_figures(canary)
    add_group(host, release=new)
    assert canary_metrics.get_figures(canary) == of_closed
    assert (
        of_closed.jobs_by_shape[host.shape]
        == of_closed.candidate.jobs
        == canary_metrics.WINDOW_JOBS
        > gate.MIN_LIVE_JOBS
    )
