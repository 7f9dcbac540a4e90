"""What happens on a host whose memory falls below a limit's emergency threshold."""

from datetime import timedelta

import pytest
from django.db.models import F
from django.db.models.functions import Now

from apps.capacity.measurement import services as measurement_services
from apps.fleet import hosts, limits_in_force, memory_margins
from apps.fleet.models import Breach, Host
from apps.jobs import controls
from apps.jobs.lifecycle import attempt_finish
from apps.jobs.trials import reservations
from tests.apps.capacity.support import default_class, logged, queue_jobs
from tests.support.factories.evidence import approved, begun
from tests.support.factories.records import add_class, add_group, add_host, claim_all, finish, waits_for

SHORT, PLENTY = 0.25, 0.9


def guard(host, action):
    approved(default_class(), host, limit=6, terms={"emergency_memory": 0.3, "on_margin_lost": action})


def sample(host, share):
    Host.objects.filter(pk=host.pk).update(memory_available_bytes=int(host.memory_bytes * share))
    host.refresh_from_db()
    memory_margins.update_breaches(host, hosts.get_eligible_classes(host), limits_in_force.load(host.region_id))


def let_pass(time):
    Breach.objects.update(short_at=F("short_at") - time)


def room(host, workload_class="default"):
    """Return how many jobs the host starts at once, and finish them."""
    queue_jobs(6, workload_class)
    claims = claim_all(add_group(host))
    for claimed in claims:
        finish(claimed)
    return len(claims)


def test_reduce_starts_nothing_while_short_then_half_until_the_margin_has_stayed(host):
    guard(host, "reduce")
    sample(host, SHORT)
    sample(host, SHORT)
    assert (room(host), waits_for(queue_jobs(1)[0])) == (0, "host")
    assert logged("host.margin_lost") == [
        {"class": "default", "action": "reduce", "diverted": False, "memory_share": SHORT, "threshold": 0.3}
    ]
    let_pass(memory_margins.RECOVERY_TIME)
    sample(host, SHORT)  # the recovery period restarts
    sample(host, PLENTY)
    assert (room(host), logged("host.margin_restored")) == (3, [])
    let_pass(memory_margins.RECOVERY_TIME)
    sample(host, PLENTY)
    assert (room(host), logged("host.margin_restored")) == (6, [{"class": "default"}])
    sample(host, SHORT)
    assert len(logged("host.margin_lost")) == 2


def test_another_class_keeps_its_own_threshold(host):
    guard(host, "reduce")
    add_class("other")
    sample(host, SHORT)
    assert room(host, "other") == 4


def test_divert_leaves_the_class_to_another_host_for_as_long_as_there_is_one(admin, host):
    guard(host, "divert")
    other = add_host("other")
    sample(host, SHORT)
    sample(host, PLENTY)
    assert (room(host), room(other)) == (0, 6)
    controls.apply(admin, other, controls.Control.PAUSE)
    sample(host, PLENTY)
    assert (room(host), logged("host.diversion_changed")) == (3, [{"class": "default", "diverted": False}])
    let_pass(memory_margins.RECOVERY_TIME)
    sample(host, PLENTY)
    assert room(host) == 6


def test_divert_on_the_only_host_reduces_until_another_joins(host):
    guard(host, "divert")
    sample(host, SHORT)
    sample(host, PLENTY)
    assert (room(host), logged("host.margin_lost")[0]["diverted"]) == (3, False)
    add_host("other")
    sample(host, PLENTY)
    assert room(host) == 0


def test_two_hosts_do_not_divert_to_each_other(host):
    guard(host, "divert")
    both = [host, add_host("other")]
    for share in (SHORT, PLENTY):
        for member in both:
            sample(member, share)
    assert [room(member) for member in both] == [3, 3]


def test_drain_lets_jobs_finish_and_lasts_until_someone_resumes(admin, host):
    guard(host, "drain")
    queue_jobs(1)
    [running] = claim_all(add_group(host))
    sample(host, SHORT)
    assert logged("host.draining") == [{"was": "serving", "reason": "margin_lost"}]
    assert finish(running).state == "succeeded"
    let_pass(memory_margins.RECOVERY_TIME + timedelta(seconds=1))
    sample(host, PLENTY)
    assert (host.mode, room(host)) == ("draining", 0)
    controls.apply(admin, host, controls.Control.RESUME)
    assert room(host) == 6


def test_an_unmeasured_shape_has_the_action_too(host):
    guard(host, "drain")
    other = add_host("other", limit=2)
    sample(other, SHORT)
    assert dict(Host.objects.values_list("name", "mode")) == {"one": "serving", "other": "draining"}


@pytest.mark.parametrize("action", ["reduce", "drain"])
def test_the_memory_of_a_trial_fires_nothing_until_its_browsers_are_gone(admin, host, action):
    guard(host, action)
    measurement = begun(default_class(), host)
    reservations.hold_when_idle(measurement.reservation, 60)
    sample(host, SHORT)
    group = add_group(host, reservation=measurement.reservation)
    measurement_services.cancel(admin, measurement)
    sample(host, SHORT)
    Host.objects.update(heartbeat_at=Now())
    attempt_finish.close_group(group)
    sample(host, SHORT)  # taken before the browser closed
    assert logged("host.margin_lost") == []
    Host.objects.update(heartbeat_at=Now())
    sample(host, SHORT)
    assert [data["action"] for data in logged("host.margin_lost")] == [action]
