"""Normal operation of a healthy system must not open an incident or restrain it."""

from apps.core.units import MB
from apps.fleet.models import Group
from apps.incidents import periods
from apps.incidents.models import Alert, Incident
from apps.jobs.scheduling.claims import claim_job
from apps.policies.models import WorkloadClass
from tests.apps.capacity.support import queue_jobs
from tests.apps.incidents.support import (
    PLENTY,
    get_restraints,
    group_on,
    move_time_back,
    open_alerts,
    report_resources,
    run_cycles,
    short_of_memory,
    state,
)
from tests.support.commands import command
from tests.support.factories.records import add_class, claim_all, finish, submit


def test_a_long_job_does_not_keep_its_host_stopped_after_a_dip_in_memory(host):
    WorkloadClass.objects.update(timeout_s=1800)
    add_class("quick")
    long_job = submit()
    claim_job(group_on(host))
    incident = short_of_memory(host)
    report_resources(host, PLENTY)
    run_cycles(readings=periods.EMERGENCY + 1)
    long_job.refresh_from_db()
    assert (state(incident), get_restraints(), long_job.cancel_requested_at) == ("recovering", {"one": "reduced"}, None)
    assert submit("quick").state == "queued"


def test_a_queue_of_jobs_that_are_longer_than_a_window_raises_nothing(host):
    WorkloadClass.objects.update(queue_max_age_s=3600, timeout_s=600)
    queue_jobs(28)
    running = claim_all(group := group_on(host))
    for wave in range(5):
        move_time_back(300) if wave < 3 else run_cycles(20, readings=3)
        for claimed in running:
            finish(claimed)
        running = claim_all(group)
    assert not Alert.objects.exists()


def test_a_queue_that_was_paused_raises_nothing_when_it_is_resumed(admin, host):
    queue_jobs(8)
    command("pause", "--class", "default")
    move_time_back(200)
    run_cycles(12, readings=2)
    command("resume", "--class", "default")
    claim_all(group_on(host))
    run_cycles()
    assert not Alert.objects.exists()


def test_a_browser_that_leaks_slowly_is_told_of_and_replaced_without_an_incident(host):
    group = Group.objects.filter(pk=group_on(host).pk)
    for minute in range(18):
        group.update(residual_bytes=(150 + 16 * minute) * MB)
        run_cycles(readings=periods.SUMMARY)
    assert [alert.kind for alert in open_alerts()] == ["residual_memory"]
    assert (group.get().reason, get_restraints()) == ("residual_memory", {})


def test_memory_that_levels_off_far_from_the_threshold_opens_no_incident(host):
    for minute in range(22):
        report_resources(host, max(0.33, 0.85 - 0.045 * minute))
        run_cycles(readings=periods.SUMMARY)
    assert not Incident.objects.exists()


def test_a_quiet_hosts_incident_is_about_the_class_that_last_ran_there(host):
    add_class("reports")
    submit("reports")
    finish(claim_job(group_on(host)))
    run_cycles(readings=periods.RECENT / 2)
    assert [workload_class.name for workload_class in short_of_memory(host).affected.all()] == ["reports"]
