"""Opening an incident, and containing it."""

import pytest

from apps.core.errors import AdmissionPaused, Conflict
from apps.core.models import Event
from apps.fleet import groups, hosts, limits_in_force, readiness
from apps.fleet.models import Group, Host
from apps.incidents import periods
from apps.incidents import services as incident_services
from apps.incidents.models import Alert, Incident
from apps.incidents.response import automatic as automatic_response
from apps.jobs import controls
from apps.jobs.lifecycle import attempt_finish
from apps.jobs.models import Job
from apps.jobs.trials import reservations
from apps.machine.resources import Pids
from apps.policies.models import WorkloadClass
from apps.runner.agent import group_demand
from tests.apps.capacity.support import default_class, logged, queue_jobs
from tests.apps.incidents.support import (
    PLENTY,
    SHORT,
    come_back,
    find_commands,
    get_restraints,
    go_silent,
    recovering,
    relieve,
    report_resources,
    run_cycles,
    short_of_memory,
    state,
    verified,
)
from tests.support.factories.evidence import approved, begun
from tests.support.factories.records import add_class, add_group, add_host, claim_all, finish, submit


def room(host):
    return len(claim_all(add_group(host)))


def asked_to_stop():
    return Job.objects.filter(state="running", cancel_requested_at__isnull=False).count()


def test_each_cause_has_one_incident_once_it_has_lasted(host):
    report_resources(host, SHORT)
    run_cycles()
    assert not Incident.objects.exists()
    run_cycles(3, readings=2)
    report_resources(host, SHORT, disk_mb=100)
    run_cycles(3)
    assert sorted(Incident.objects.values_list("cause", "summary")) == [
        ("disk", "100 MB of its disk are free."),
        ("memory", "8% of its memory is available, and 10% is the least."),
    ]


def test_a_host_near_its_pids_max_gets_an_incident_of_that_cause(host):
    report_resources(host, PLENTY, pids=Pids(512, 40))
    run_cycles(3, readings=3)
    assert list(Incident.objects.values_list("cause", "summary")) == [
        ("processes", "Only 40 more processes and threads can start under its pids.max of 512.")
    ]
    assert not Alert.objects.filter(kind="memory_margin").exists()


def test_the_threshold_of_an_approved_limit_counts_too(host):
    approved(default_class(), host, terms={"emergency_memory": 0.3})
    report_resources(host, 0.25)
    run_cycles(readings=3)
    assert Incident.objects.get().summary == "25% of its memory is available, and 30% is the least."


def test_a_shortage_that_the_last_sample_does_not_show_opens_nothing(host):
    report_resources(host, SHORT)
    Host.objects.update(shortage="", memory_available_bytes=host.memory_bytes)
    run_cycles(readings=3)
    assert not Incident.objects.exists()


def test_a_measurements_own_pressure_opens_nothing(host):
    measurement = begun(default_class(), host)
    reservations.hold_when_idle(measurement.reservation, 60)
    run_cycles(15, readings=2, before=lambda at: report_resources(host, max(0.02, 0.7 - at * 0.06)))
    assert (host.shortage, Incident.objects.count(), Alert.objects.count()) == ("memory", 0, 0)


def test_a_stopped_host_drains_its_groups_and_takes_nothing_in_the_first_moments_with_its_memory_back(admin, host):
    queue_jobs(6)
    running = claim_all(group := add_group(host))
    incident = short_of_memory(host)
    report_resources(host, PLENTY)
    controls.apply(admin, host, controls.Control.RESUME)
    for claimed in running:
        assert finish(claimed).state == "succeeded"
    run_cycles()
    group.refresh_from_db()
    assert (group.state, state(incident), room(host)) == ("draining", "containing", 0)
    assert readiness.get_fleet_problem() == "An incident has stopped every host."
    with pytest.raises(AdmissionPaused, match=f"Incident {incident.pk} has stopped"):
        submit()
    other = add_host("two")
    submit()
    assert room(other) == 3
    for claimed in Group.objects.filter(host=other):
        attempt_finish.close_group(claimed)
    begun(default_class(), other)
    with pytest.raises(AdmissionPaused, match=f"Incident {incident.pk} has stopped"):
        submit()


def test_a_recovering_host_runs_half_of_its_limit_over_all_classes(host):
    add_class("other")
    recovering(host)
    queue_jobs(4)
    queue_jobs(4, "other")
    assert room(host) == 2


def test_a_class_is_held_back_alone(admin, host):
    add_class("other")
    incident = incident_services.declare(admin, default_class(), "The site is upset.")
    with pytest.raises(AdmissionPaused):
        submit()
    with pytest.raises(Conflict, match="already"):
        incident_services.declare(admin, default_class(), "Again.")
    run_cycles(readings=periods.RECENT)
    assert state(incident) == "containing"
    assert find_commands(logged("incident.opened")[0]["next"])[0][:2] == ["incident", "review"]
    incident_services.review(admin, incident, "It has calmed down.")
    queue_jobs(4)
    assert room(host) == 2
    queue_jobs(4, "other")
    assert room(host) == 2


def test_a_recovery_gets_a_browser_on_a_paused_host(admin, host):
    recovering(host)
    controls.apply(admin, host, controls.Control.PAUSE)
    run_cycles()
    host.refresh_from_db()
    assert list(
        group_demand.calculate(
            host, hosts.get_eligible_classes(host), limits_in_force.load(host.region_id), None
        ).groups.values()
    ) == [1]


def test_repeating_a_turn_changes_nothing(host):
    def stays(incident):
        before = Event.objects.count(), Job.objects.count(), state(incident), get_restraints()
        run_cycles(3, readings=0)
        return (Event.objects.count(), Job.objects.count(), state(incident), get_restraints()) == before

    WorkloadClass.objects.update(incident_finish_within_s=1, incident_queued="cancel")
    queue_jobs(6)
    running = claim_all(add_group(host))
    incident = short_of_memory(host)
    run_cycles()
    assert stays(incident)
    for claimed in running:
        finish(claimed)
    relieve(host)
    run_cycles()
    assert (stays(incident), incident.state, incident.rounds.count()) == (True, "recovering", 1)


def test_by_default_work_within_its_deadline_finishes_and_the_queue_is_kept(host):
    submit(timeout_s=20), queue_jobs(5, timeout_s=600)
    claim_all(add_group(host))
    short_of_memory(host)
    assert asked_to_stop() == 0
    run_cycles(readings=10)
    assert (asked_to_stop(), Job.objects.filter(state="queued").count()) == (1, 2)
    assert logged("response.cancelled_jobs") == [{"running": 1, "queued": 0}]


@pytest.mark.parametrize(("has_other_host", "cancelled"), [(False, 2), (True, 0)])
def test_policy_cancels_running_jobs_after_their_grace_and_queued_ones_that_have_no_host(
    host, has_other_host, cancelled
):
    WorkloadClass.objects.update(incident_finish_within_s=20, incident_queued="cancel")
    if has_other_host:
        add_host("two")
    queue_jobs(6, timeout_s=600)
    later = submit(not_before=(Job.objects.first().created_at + periods.to_timedelta(periods.RECENT)).isoformat())
    claim_all(add_group(host))
    short_of_memory(host)
    run_cycles(readings=3)
    assert (asked_to_stop(), Job.objects.filter(state="cancelled").exclude(pk=later.pk).count()) == (0, cancelled)
    run_cycles(readings=2)
    assert (asked_to_stop(), Job.objects.get(pk=later.pk).state) == (4, "queued")


@pytest.mark.parametrize(("share", "readings"), [(0.03, 1), (SHORT, periods.OBSERVATION + 1)])
def test_a_host_that_worsens_or_does_not_improve_is_taken_out_until_it_is_reviewed(admin, host, share, readings):
    add_host("two")
    incident = short_of_memory(host)
    report_resources(host, share)
    run_cycles(readings=readings)
    assert (state(incident), get_restraints()) == ("held", {"one": "out"})
    relieve(host)
    run_cycles(readings=periods.RECENT)
    queue_jobs(1)
    assert (state(incident), room(host)) == ("held", 0)
    incident_services.review(admin, incident, "A backup had taken the memory.")
    relieve(host)
    assert (state(incident), get_restraints()) == ("recovering", {"one": "reduced"})


@pytest.mark.parametrize("other", ["none", "paused", "silent", "dedicated", "without the release", "failing"])
def test_the_last_host_that_can_serve_a_class_is_never_taken_out(admin, host, other):
    if other != "none":
        two = add_host("two", **({"dedicated_to": add_class("own").name} if other == "dedicated" else {}))
        {
            "paused": lambda: controls.apply(admin, two, controls.Control.PAUSE),
            "silent": lambda: go_silent(two),
            "without the release": two.releases.clear,
            "failing": lambda: hosts.set_note(two, "Its browser does not start."),
        }.get(other, tuple)()
    incident = short_of_memory(host)
    report_resources(host, 0.01)
    run_cycles(2, readings=periods.OBSERVATION + 1)
    assert (state(incident), get_restraints(), len(logged("response.host_kept"))) == (
        "containing",
        {"one": "stopped"},
        1,
    )


def test_two_hosts_are_not_taken_out_for_each_other(host):
    both = [host, add_host("two")]
    short_of_memory(*both)
    run_cycles(2, readings=periods.OBSERVATION + 1)
    assert get_restraints() == {"one": "stopped", "two": "stopped"}
    for member in both:
        relieve(member)
    short_of_memory(*both)
    assert [incident.state for incident in Incident.objects.all()] == ["held", "held"]
    for member in both:
        report_resources(member, PLENTY)
    run_cycles(2)
    assert sorted(get_restraints().values()) == ["out", "reduced"]


def test_a_host_that_is_out_serves_again_at_half_when_the_others_have_gone(host):
    two = add_host("two")
    incident = recovering(host)
    short_of_memory(host)
    relieve(host)
    assert (state(incident), incident.returns, get_restraints()) == ("held", 1, {"one": "out"})
    go_silent(two)
    run_cycles()
    assert (state(incident), get_restraints()) == ("held", {"one": "reduced"})
    come_back(two)
    run_cycles()
    assert get_restraints() == {"one": "out"}


@pytest.mark.parametrize(("readings", "then"), [(10, ("held", 1)), (periods.RECENT + 1, ("containing", 0))])
def test_a_condition_that_returns_soon_after_the_close_waits_for_review(admin, host, readings, then):
    incident_services.authorise(admin, verified(host))
    run_cycles(readings=readings)
    again = short_of_memory(host)
    assert (again.state, again.returns) == then


def test_retiring_its_host_closes_it(admin, host):
    add_group(host)
    incident = short_of_memory(host)
    controls.apply(admin, host, controls.Control.RETIRE)
    run_cycles(2)
    assert (state(incident), incident.authorised_by, get_restraints(), Incident.objects.count()) == (
        "closed",
        None,
        {},
        1,
    )


@pytest.mark.parametrize(("readings", "then"), [(1, "held"), (periods.RECENT + 1, "recovering")])
def test_retiring_and_resuming_its_host_skips_no_check(admin, host, readings, then):
    first = short_of_memory(host)
    controls.apply(admin, host, controls.Control.RETIRE)
    run_cycles()
    report_resources(host, 0.9)
    run_cycles(readings=readings)
    assert (state(first), get_restraints()) == ("closed", {})
    controls.apply(admin, host, controls.Control.RESUME)
    run_cycles(periods.EMERGENCY + 2)
    again = Incident.objects.exclude(pk=first.pk).get()
    assert (again.cause, again.state, get_restraints()) == ("memory", then, {"one": "reduced"})
    assert f"retired in incident {first.pk}" in again.summary


def test_a_response_that_fails_holds_up_no_other(host, monkeypatch, caplog):
    def drain(group, reason, drain=groups.drain):
        assert group.host_id != host.pk
        drain(group, reason)

    add_group(host), add_group(two := add_host("two"))
    with monkeypatch.context() as patched:
        patched.setattr(automatic_response.groups, "drain", drain)
        short_of_memory(host, two)
    assert (get_restraints(), len(caplog.records)) == ({"two": "stopped"}, 1)
    caplog.clear()
    run_cycles()
    assert get_restraints() == {"one": "stopped", "two": "stopped"}
