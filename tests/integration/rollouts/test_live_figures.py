from apps.rollouts import gate, live
from tests.integration.rollouts.test_canaries import canary  # noqa: F401 (a fixture)
from tests.support.records import add_group
from tests.support.rollouts import ran


def test_jobs_are_counted_only_so_far_whether_or_not_a_group_is_open(host, new, place, canary):  # noqa: F811
    assert live.get_figures(canary).jobs_by_shape == {host.shape: 0}
    ran(new, place.workload_class, host, live.WINDOW_JOBS + 5)
    of_closed = live.get_figures(canary)
    add_group(host, release=new)
    assert live.get_figures(canary) == of_closed
    assert of_closed.jobs_by_shape[host.shape] == of_closed.candidate.jobs == live.WINDOW_JOBS > gate.MIN_LIVE_JOBS
