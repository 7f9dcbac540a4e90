"""Counting a canary's live jobs."""

from apps.jobs.models import Job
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


def test_unsettled_jobs_cross_the_threshold_only_beyond_those_of_the_active_release(host, new, scope, canary):  # noqa: F811
    def unsettle(attempts):
        Job.objects.filter(attempts__in=attempts).update(warnings=[{"code": "not_settled", "message": "A fetch."}])

    baseline = ran(canary.baseline, scope.workload_class, host, 40)
    unsettle(ran(new, scope.workload_class, host, 20))
    figures = canary_metrics.get_figures(canary)
    assert figures.crossed == "20 of its 20 jobs ended before the page had settled, against 0 of 40."
    assert not figures.is_within

    unsettle(baseline)
    figures = canary_metrics.get_figures(canary)
    assert (figures.crossed, figures.is_within) == (None, True)
    ran(new, scope.workload_class, host, 20, failed=20)
    assert canary_metrics.get_figures(canary).crossed == "20 of its 40 jobs failed, against 0 of 40."
