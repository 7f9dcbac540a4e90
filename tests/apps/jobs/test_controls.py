"""Pausing, resuming, draining and retiring."""

import json
from datetime import timedelta
from functools import partial

import pytest
from django.db.models.functions import Now

from apps.configuration.policy_file import export as policy_export
from apps.core.errors import AdmissionPaused, Conflict, Forbidden, Invalid, NoEligibleHost
from apps.core.models import Event
from apps.fleet import groups, hosts
from apps.fleet.models import Group, Host
from apps.jobs import controls
from apps.jobs.controls import Control
from apps.jobs.lifecycle import attempt_finish, leases
from apps.jobs.models import Lease
from apps.jobs.scheduling.claims import claim_job
from apps.policies.models import WorkloadClass
from tests.apps.configuration.support import apply, faults, save
from tests.support.commands import command
from tests.support.factories.records import Api, add_group, add_user, ask_for_group, finish, submit
from tests.support.racing import race
from tests.support.waiting import until

LONG_AGO = Now() - timedelta(minutes=1)
racing = pytest.mark.django_db(transaction=True)


@pytest.fixture
def default(admin):
    return WorkloadClass.objects.get(name="default")


def test_a_paused_class_refuses_and_starts_nothing_while_its_running_job_finishes(admin, default, group):
    submit()
    running, queued = claim_job(group), submit()
    controls.apply(admin, default, Control.PAUSE)
    with pytest.raises(AdmissionPaused):
        submit()
    assert claim_job(group) is None
    assert finish(running).state == "succeeded"
    controls.apply(admin, default, Control.RESUME)
    assert claim_job(group).lease.job_id == queued.pk
    assert submit().state == "queued"


def test_a_draining_class_refuses_and_runs_its_queue_out(admin, default, group):
    submit()
    controls.apply(admin, default, Control.DRAIN)
    with pytest.raises(AdmissionPaused):
        submit()
    assert not controls.is_empty(default)
    running = claim_job(group)
    assert not controls.is_empty(default)
    finish(running)
    assert controls.is_empty(default)


@pytest.mark.parametrize("control", [Control.PAUSE, Control.DRAIN, Control.RETIRE])
def test_a_host_starts_nothing_until_it_is_resumed(admin, host, group, control):
    job = submit()
    controls.apply(admin, host, control)
    assert claim_job(group) is None
    controls.apply(admin, host, Control.RESUME)
    assert claim_job(group).lease.job_id == job.pk


def test_a_paused_group_is_set_aside_and_a_drained_one_never_returns(admin, host, group):
    other = add_group(host)
    submit()
    controls.apply(admin, group, Control.PAUSE)
    assert claim_job(group) is None
    assert claim_job(other)
    assert controls.apply(admin, group, Control.DRAIN)
    assert not controls.apply(admin, group, Control.DRAIN)
    assert (group.state, group.reason) == ("draining", "operator")
    for control in (Control.PAUSE, Control.RESUME):
        with pytest.raises(Conflict, match="final"):
            controls.apply(admin, group, control)
    pending = ask_for_group(host)
    controls.apply(admin, pending, Control.DRAIN)
    assert pending.state == "closed"


def test_a_retired_host_is_not_eligible_and_only_resuming_changes_that(admin, host):
    controls.apply(admin, host, Control.RETIRE)
    assert not controls.apply(admin, host, Control.DRAIN)
    with pytest.raises(Conflict, match="Resume it first"):
        controls.apply(admin, host, Control.PAUSE)
    with pytest.raises(NoEligibleHost):
        submit()


def fall_silent(*, workers):
    Host.objects.update(heartbeat_at=LONG_AGO)
    if workers:
        Group.objects.update(heartbeat_at=LONG_AGO)
        Lease.objects.update(expires_at=LONG_AGO)


@pytest.mark.parametrize("noticed", [True, False])
def test_retiring_a_lost_host_returns_its_slots_and_closes_its_groups(admin, host, group, noticed):
    job = submit()
    claim_job(group)
    fall_silent(workers=True)
    if noticed:
        hosts.mark_silent_as_lost()
        attempt_finish.fence_expired_leases()
    controls.apply(admin, host, Control.RETIRE)
    job.refresh_from_db()
    assert (leases.holding_slots().count(), groups.open_on(host).count(), job.state) == (0, 0, "queued")


def test_a_worker_that_outlived_its_agent_keeps_its_job_until_it_falls_silent_too(admin, host, group):
    submit()
    claim_job(group)
    fall_silent(workers=False)
    hosts.mark_silent_as_lost()
    controls.apply(admin, host, Control.RETIRE)
    controls.close_groups_of_retired_hosts()
    assert Lease.objects.get().ended_at is None
    fall_silent(workers=True)
    controls.close_groups_of_retired_hosts()
    assert (leases.holding_slots().count(), groups.open_on(host).count()) == (0, 0)


def test_a_lost_host_that_is_not_retired_keeps_its_slots(group):
    submit()
    claim_job(group)
    fall_silent(workers=True)
    hosts.mark_silent_as_lost()
    controls.close_groups_of_retired_hosts()
    assert leases.holding_slots().count() == 1


@racing
def test_of_many_at_once_one_changes_and_logs(admin, host, group, default):
    for target in (default, host, group):
        copies = [type(target).objects.get(pk=target.pk) for _ in range(4)]
        changed = race(*(partial(controls.apply, admin, copy, Control.PAUSE, "an outage") for copy in copies))
        assert sorted(changed) == [False, False, False, True]
    logged = Event.objects.filter(kind__endswith=".paused").order_by("pk")
    assert [(event.kind, event.subject, event.actor, event.data["reason"]) for event in logged] == [
        ("class.paused", "default", "admin", "an outage"),
        ("host.paused", "one", "admin", "an outage"),
        ("group.paused", str(group.pk), "admin", "an outage"),
    ]


@racing
def test_saving_policy_never_undoes_a_control(admin, default):
    for weight in range(2, 12):
        control, mode = (Control.RESUME, "serving") if weight % 2 else (Control.PAUSE, "paused")
        race(
            partial(save, admin, "classes", "default", weight=weight), partial(controls.apply, admin, default, control)
        )
        assert WorkloadClass.objects.values_list("mode", "weight").get() == (mode, weight)


def test_a_mode_is_shown_but_is_not_policy(admin, default):
    api = Api(admin)
    shown = api.call("POST", "classes/default/pause?reason=why").json()
    assert shown["mode"] == "paused"
    assert api.call("PATCH", "classes/default", shown | {"weight": 2}).json() == shown | {"weight": 2}
    assert api.call("PATCH", "classes/default", {"mode": "serving"}).json()["field"] == "mode"
    assert "mode" not in policy_export.get_policy(admin)["classes"][0]
    assert "Unknown field" in faults(admin, "classes: [{name: default, mode: serving}]")[0]
    apply(admin, "classes: [{name: default, weight: 3}]")
    assert api.call("GET", "classes").json()["results"][0]["mode"] == "paused"


def test_the_api_returns_the_row(admin, group):
    api = Api(admin)
    assert api.call("POST", "hosts/one/retire?reason=old").json()["mode"] == "retired"
    assert api.call("POST", f"groups/{group.pk}/drain", {}).json()["mode"] == "draining"
    assert api.call("POST", f"groups/{group.pk}/resume").status_code == 409
    assert api.call("POST", "hosts/none/pause").status_code == 404
    assert api.call("POST", "hosts/one/resume?raeson=x").json()["field"] == "raeson"
    assert api.call("POST", "hosts/one/resume", {"reason": "x"}).status_code == 400
    assert api.call("GET", "hosts/one").json()["mode"] == "retired"


def test_commands_say_what_they_did(admin, group):
    submit()
    expected = {"class": "default", "mode": "paused", "changed": True, "running_jobs": 0, "queued_jobs": 1}
    assert json.loads(command("pause", "--class", "default", "--json")) == expected
    assert command("pause", "--class", "default") == "The class default was paused already.\n"
    assert json.loads(command("pause", "--group", group.pk, "--json"))["group"] == group.pk
    for wrong in (["--group", 10**30], ["--host", "won"], ["--class", ""], ["--host", "one", "--reason", "x" * 501]):
        with pytest.raises(Invalid):
            command("pause", *wrong)
    add_user("viewer", "viewer")
    with pytest.raises(Forbidden):
        command("retire", "--host", "one", "--as", "viewer")


@racing
def test_waiting_ends_with_the_last_job_or_with_the_drain(admin, default, group):
    def once_draining(act):
        until(WorkloadClass.objects.filter(mode="draining").exists)
        act()

    wait = partial(command, "drain", "--class", "default", "--wait", "--json")
    submit()
    ended, _ = race(wait, partial(once_draining, partial(controls.apply, admin, default, Control.RESUME)))
    assert isinstance(ended, Conflict)
    output, _ = race(wait, partial(once_draining, lambda: finish(claim_job(group))))
    assert json.loads(output).items() >= {"running_jobs": 0, "queued_jobs": 0}.items()
