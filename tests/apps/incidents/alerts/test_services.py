"""Alerts from raising to clearing, and the incidents that lasting alerts open."""

import pytest
from django.db.models.functions import Now

from apps.core.errors import AdmissionPaused, CannotStartInTime
from apps.core.failures import ErrorKind, Failure
from apps.core.system.processes import ProcessRef
from apps.core.units import MB
from apps.fleet import groups, hosts
from apps.fleet.models import Group
from apps.incidents import periods
from apps.incidents import services as incident_services
from apps.incidents.models import Alert, Incident, Reading
from apps.jobs import controls
from apps.jobs.lifecycle import attempt_finish
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Job
from apps.jobs.scheduling import claims
from apps.policies.models import WorkloadClass
from apps.rollouts.promotion import services as promotion_services
from tests.apps.capacity.support import default_class, logged, queue_jobs
from tests.apps.incidents.support import (
    NOT_FOUND,
    TIMEOUT,
    come_back,
    get_restraints,
    go_silent,
    group_on,
    move_time_back,
    open_alerts,
    parse_command,
    recovering,
    relieve,
    report_resources,
    run_cycles,
    short_of_memory,
    show_recovery,
    state,
    sustain,
)
from tests.support.commands import command
from tests.support.factories.evidence import begun
from tests.support.factories.records import add_class, add_group, add_host, ask_for_group, claim_all, finish, submit
from tests.support.factories.rollouts import candidate, evidenced, place_of


def for_a_window(before=None):
    """Run cycles for one trend window, with half the usual number of readings."""
    run_cycles(periods.TREND // 2, readings=2, before=before)


def run_one(host, **outcome):
    submit()
    finish(claims.claim_job(group_on(host)), **outcome)


def old_queue(host, count=3):
    queue_jobs(count)
    move_time_back(200)
    for_a_window()


def monopoly(host):
    queue_jobs(4)
    claim_all(group_on(host))
    submit(add_class("starved").name)
    move_time_back(20)
    for_a_window()


def timeouts(host):
    WorkloadClass.objects.update(attempts=1)
    for_a_window(lambda _: run_one(host, failure=TIMEOUT))


def slowing_closes(host):
    for_a_window(lambda at: run_one(host, timings_ms={"close": 100 * 1.3**at}))


def leak(host):
    group = Group.objects.filter(pk=group_on(host).pk)
    for_a_window(lambda at: group.update(residual_bytes=(200 + 30 * at) * MB))


def falling_memory(host):
    for_a_window(lambda at: report_resources(host, 0.62 - at * 0.04))


def failing_launches(host):
    for _ in range(3):
        groups.start(group := ask_for_group(host), ProcessRef(0, 0))
        attempt_finish.close_group(group, "launch_failed")
    hosts.set_note(host, "Its browser does not start.")
    run_cycles(readings=periods.EMERGENCY + 1)


def silence(host):
    go_silent(host)
    run_cycles()


TROUBLES = [
    (old_queue, "queue_age", "drain --class default", "backlog", {"default": "stopped"}),
    (monopoly, "monopoly", "pause --class default", "monopoly", {"default": "stopped"}),
    (timeouts, "timeouts", "pause --class default", "timeouts", {"default": "stopped"}),
    (slowing_closes, "close_time", "drain --host one", "cleanup", {"one": "stopped"}),
    (leak, "residual_memory", "drain --group {group}", "leak", {"one": "reduced"}),
    (falling_memory, "memory_margin", "drain --host one", "memory", {"one": "stopped"}),
    (failing_launches, "launches", "retire --host one", "launch", {"one": "stopped"}),
    (silence, "silence", "retire --host one", "silence", {"one": "stopped"}),
]


@pytest.mark.parametrize(
    ("stage", "kind", "advice", "cause", "held"), TROUBLES, ids=[trouble[1] for trouble in TROUBLES]
)
def test_each_alert_names_a_command_that_works_and_opens_one_incident_if_it_lasts(
    host, stage, kind, advice, cause, held
):
    stage(host)
    [alert] = open_alerts()
    assert (alert.kind, alert.command) == (kind, f"loadline {advice.format(group=alert.group_id)}")
    assert (alert.action, Incident.objects.count()) == (advice.split()[0], 0)
    sustain()
    run_cycles(2, readings=1 / 2)
    alert.refresh_from_db()
    assert (Incident.objects.get(), alert.incident.cause, get_restraints()) == (alert.incident, cause, held)
    assert [event["command"] for event in logged("alert.raised")] == [alert.command]
    command(*parse_command(alert.command))


def test_an_alert_repeats_while_it_is_open_and_then_clears(host):
    silence(host)
    run_cycles(readings=periods.REPEAT - 2)
    assert logged("alert.repeated") == []
    run_cycles(2, readings=periods.REPEAT)
    come_back(host)
    run_cycles(2, readings=periods.REPEAT)
    assert [event["command"] for event in logged("alert.repeated")] == ["loadline retire --host one"] * 2
    assert (len(logged("alert.cleared")), open_alerts()) == (1, [])


def test_a_trend_that_ends_clears_after_a_while_and_opens_nothing(host):
    falling_memory(host)
    report_resources(host, 0.9)
    run_cycles(readings=periods.CLEARING - 2)
    assert len(open_alerts()) == 1
    run_cycles(readings=periods.SUSTAINED)
    assert (open_alerts(), Incident.objects.count()) == ([], 0)


def test_a_leak_too_slow_for_the_readings_shows_in_the_summaries(host):
    group = Group.objects.filter(pk=add_group(host).pk)
    run_cycles(12, readings=periods.SUMMARY, before=lambda at: group.update(residual_bytes=(200 + 20 * at) * MB))
    [alert] = open_alerts()
    assert alert.summary == "Memory that belongs to no job has grown from 220 to 400 MB in 12 min."
    attempt_finish.close_group(group.get(), "age")
    run_cycles()
    assert open_alerts() == []


def test_a_leak_drains_its_own_group_and_no_other(host):
    leaking, sound = add_group(host), add_group(host)
    leak(host)
    sustain()
    run_cycles()
    assert dict(Group.objects.values_list("pk", "state")) == {leaking.pk: "draining", sound.pk: "active"}


def test_a_5_s_shortage_raises_nothing(host):
    run_cycles(periods.TREND + 3, before=lambda at: report_resources(host, 0.01 if at == periods.TREND - 3 else 0.9))
    assert Reading.objects.filter(levels__is_short=1).count() == 1
    assert (Alert.objects.count(), Incident.objects.count()) == (0, 0)


def test_application_failures_and_their_retries_raise_nothing(host):
    WorkloadClass.objects.update(retry_on=["application"], retry_backoff_s=3000)
    run_one(host, failure=Failure(ErrorKind.APPLICATION, "http_error", "The site answered 500."))
    Job.objects.update(due_at=Job.objects.get().due_at + periods.to_timedelta(periods.RECENT))
    move_time_back(200)
    WorkloadClass.objects.update(retry_on=[])
    for_a_window(lambda _: run_one(host, failure=NOT_FOUND))
    assert (Job.objects.filter(state="queued").count(), Alert.objects.count()) == (1, 0)


@pytest.mark.parametrize("chosen", ["class paused", "host paused", "host measured"])
def test_a_wait_that_someone_chose_raises_nothing(admin, host, chosen):
    queue_jobs(3)
    if chosen == "host measured":
        begun(default_class(), host)
    else:
        controls.apply(admin, host if "host" in chosen else default_class(), controls.Control.PAUSE)
    old_queue(host, 0)
    assert Alert.objects.count() == 0


@pytest.mark.parametrize(("stage", "only"), [(timeouts, " --class default"), (failing_launches, "")])
def test_after_a_promotion_the_advice_is_to_roll_back(admin, host, stage, only):
    new = candidate("157.0.1", host)
    evidenced(new, default_class(), host)
    promotion_services.promote(admin, new)
    add_group(host, release=new)
    stage(host)
    [alert] = open_alerts()
    assert (alert.action, alert.command) == ("roll_back", f"loadline release rollback 157.0.1{only}")
    command(*parse_command(alert.command))
    assert place_of(default_class()).get_active_release().name == "156.0.1"


def test_failing_launches_are_tried_again_beside_the_browser_that_still_works(host):
    old = add_group(host)
    failing_launches(host)
    sustain()
    run_cycles(2)
    old.refresh_from_db()
    assert (old.state, old.reason, state(Incident.objects.get())) == ("active", "incident", "containing")
    new = add_group(host)
    run_cycles(readings=periods.EMERGENCY + 1)
    new.refresh_from_db()
    assert (new.reason, state(Incident.objects.get()), open_alerts()) == ("", "recovering", [])


def test_the_trouble_before_a_recovery_is_not_taken_for_its_return(host):
    """A shortage that comes and goes raises its alert only once the recovery has begun."""
    incident = short_of_memory(host)
    run_cycles(16)
    relieve(host)
    report_resources(host, 0.08)
    run_cycles()
    report_resources(host, 0.9)
    run_cycles(3)
    assert (state(incident), incident.returns, Alert.objects.count()) == ("recovering", 0, 0)


def test_a_trend_that_begins_again_in_a_recovery_is_a_return(host):
    incident = recovering(host)
    falling_memory(host)
    assert (state(incident), incident.returns) == ("held", 1)


def test_a_backlog_behind_a_host_in_trouble_has_no_incident_until_it_outlasts_that_one(admin, host):
    add_host("two")
    incident = short_of_memory(host)
    relieve(host)
    show_recovery(host)
    old_queue(host)
    sustain()
    run_cycles()
    assert ([alert.incident for alert in open_alerts()], Incident.objects.count()) == ([incident], 1)
    incident_services.authorise(admin, incident)
    run_cycles()
    sustain()
    run_cycles()
    assert [alert.incident.cause for alert in open_alerts()] == ["backlog"]


def test_a_queue_that_merely_moves_closes_nothing(admin, host):
    WorkloadClass.objects.update(incident_unattended=True)
    old_queue(host, 6)
    sustain()
    run_cycles()
    incident = Incident.objects.get()
    with pytest.raises(AdmissionPaused, match=f"Incident {incident.pk}"):
        submit()
    running = claim_all(group_on(host))
    move_time_back(60)
    for claimed in running:
        finish(claimed)
    run_cycles(readings=periods.EMERGENCY + 1)
    assert state(incident) == "containing"

    job_transitions.cancel_queued(list(Job.objects.values_list("pk", flat=True)))
    run_cycles(readings=periods.EMERGENCY + 1)
    assert (state(incident), get_restraints()) == ("recovering", {"default": "rationed"})
    with pytest.raises(CannotStartInTime, match="may wait 75 s"):
        queue_jobs(20)
    move_time_back(200)
    show_recovery(host)
    assert state(incident) == "recovering"
    [unmet] = [check.detail for check in incident_services.get_recovery_checklist(incident) if not check.is_met]
    assert unmet.startswith("The condition has been seen again.")
    Job.objects.filter(state="queued").update(start_by=Now())
    job_transitions.expire_overdue()
    run_cycles(readings=periods.OBSERVATION + 1)
    assert (state(incident), get_restraints()) == ("closed", {})


def test_a_class_recovers_only_once_its_timeouts_have_ceased_and_waits_for_a_review_if_they_return(host):
    timeouts(host)
    queue_jobs(6)
    sustain()
    run_cycles(2, readings=1 / 2)
    incident = Incident.objects.get()
    run_cycles(6, before=lambda _: finish(claims.claim_job(group_on(host)), failure=TIMEOUT))
    assert state(incident) == "containing"
    run_cycles(5, readings=2)
    run_cycles(readings=periods.CLEARING + 1)
    assert (state(incident), open_alerts()) == ("recovering", [])
    timeouts(host)
    assert (state(incident), get_restraints()) == ("held", {"default": "reduced"})
