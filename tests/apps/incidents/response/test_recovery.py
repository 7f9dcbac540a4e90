"""What closing an incident requires, and that every incident can be closed."""

import pytest

from apps.capacity.measurement import services as measurement_services
from apps.core.errors import Conflict
from apps.fleet import hosts
from apps.fleet.models import Host
from apps.incidents import periods
from apps.incidents import services as incident_services
from apps.incidents.models import Incident
from apps.incidents.response import recovery
from apps.incidents.services import RecoveryNotShown
from apps.jobs import controls
from apps.jobs.models import Job
from apps.jobs.scheduling import claims as scheduling_claims
from apps.jobspec.outcome import JobWarning
from apps.policies.models import WorkloadClass
from tests.apps.capacity.support import default_class, logged, queue_jobs
from tests.apps.incidents.support import (
    NOT_FOUND,
    SHORT,
    TIMEOUT,
    come_back,
    find_commands,
    get_restraints,
    go_silent,
    group_on,
    recovering,
    relieve,
    report_resources,
    run_cycles,
    run_trials,
    short_of_memory,
    show_recovery,
    state,
    verified,
)
from tests.support.commands import command
from tests.support.entries import save_entry
from tests.support.factories.evidence import approved, begun, evidence, measured
from tests.support.factories.records import PAGE, add_class, add_host, add_user, claim_all, finish, submit


def unmet(incident):
    incident.refresh_from_db()
    return {
        check.name: check.detail for check in incident_services.get_recovery_checklist(incident) if not check.is_met
    }


def run_own(host, count, workload_class="default", **outcome):
    for _ in range(count):
        submit(workload_class)
        finish(scheduling_claims.claim_job(group_on(host)), **outcome)


def change(admin, name="default", **fields):
    save_entry("classes", admin, {"name": name, **fields})


def test_it_takes_representative_work_observation_and_a_named_person(admin, host):
    incident = short_of_memory(host)
    with pytest.raises(RecoveryNotShown, match="has not begun to recover"):
        incident_services.authorise(admin, incident)
    relieve(host)
    run_cycles()
    assert unmet(incident).keys() == {"observation", "work"}
    claims = claim_all(group_on(host), scheduling_claims.claim_trial_job)
    assert len(claims) == 2
    for claimed in claims:
        finish(claimed)
    assert run_trials(host) == 4
    run_cycles()
    with pytest.raises(RecoveryNotShown, match="It is watched for"):
        incident_services.authorise(admin, incident)
    run_cycles(2, readings=periods.RECENT)
    assert (state(incident), get_restraints()) == ("verified", {"one": "reduced"})

    incident_services.authorise(operator := add_user("on-call", "operator"), incident)
    assert (state(incident), incident.authorised_by, get_restraints()) == ("closed", operator, {})
    queue_jobs(6)
    assert len(claim_all(group_on(host))) == 4
    with pytest.raises(Conflict, match="is closed"):
        incident_services.authorise(admin, incident)


def test_a_host_that_merely_answers_closes_nothing(admin, host):
    WorkloadClass.objects.update(incident_unattended=True)
    go_silent(host)
    run_cycles(2, readings=periods.SUSTAINED + 1)
    come_back(host)
    run_cycles(3, readings=periods.RECENT)
    incident = Incident.objects.get()
    assert (incident.state, list(unmet(incident))) == ("recovering", ["work"])
    with pytest.raises(RecoveryNotShown, match="is being tried"):
        incident_services.authorise(admin, incident)


@pytest.mark.parametrize(
    ("outcome", "share", "fault"),
    [
        ({"failure": TIMEOUT}, 0.9, "6 of 6 jobs did not succeed"),
        ({}, 0.13, "Available memory fell to 13%"),
    ],
)
def test_work_without_success_or_margin_shows_nothing_and_is_tried_again(host, outcome, share, fault):
    incident = recovering(host)
    run_cycles()
    report_resources(host, share)
    run_trials(host, **outcome)
    run_cycles(readings=periods.OBSERVATION + 1)
    assert fault in unmet(incident)["work"]
    report_resources(host, 0.9)
    run_cycles(readings=10)
    show_recovery(host)
    assert state(incident) == "verified"


def test_every_class_that_ran_there_must_show_it(host):
    for name in ("ran", "idle"):
        add_class(name, representative={"url": PAGE})
    run_own(host, 1), run_own(host, 1, "ran")
    incident = recovering(host)
    show_recovery(host)
    assert state(incident) == "recovering"
    show_recovery(host)
    assert (state(incident), [event["class"] for event in logged("recovery.checked")]) == (
        "verified",
        ["default", "ran"],
    )


def test_a_check_that_no_longer_holds_takes_the_verdict_back(admin, host):
    incident = verified(host)
    report_resources(host, SHORT)
    with pytest.raises(RecoveryNotShown, match="The condition is there now"):
        incident_services.authorise(admin, incident)
    run_cycles()
    report_resources(host, 0.9)
    assert (state(incident), list(unmet(incident))) == ("recovering", ["observation"])
    run_cycles(readings=periods.OBSERVATION + 1)
    assert (state(incident), incident.returns) == ("verified", 0)


def test_what_was_shown_before_a_return_must_be_shown_again_and_by_a_person(admin, host):
    incident = verified(host)
    WorkloadClass.objects.update(incident_unattended=True)
    short_of_memory(host)
    incident_services.review(admin, incident, "Mended.")
    relieve(host)
    run_cycles(readings=periods.OBSERVATION + 1)
    assert list(unmet(incident)) == ["work"]
    show_recovery(host)
    assert state(incident) == "verified"


@pytest.mark.parametrize(("others_agree", "closes"), [(True, True), (False, False)])
def test_owners_can_give_their_authority_beforehand(host, others_agree, closes):
    owner = add_user("owner")
    add_class("a", owner="owner", representative={"url": PAGE}, incident_unattended=True)
    add_class("b", owner="owner", representative={"url": PAGE}, incident_unattended=others_agree)
    run_own(host, 1, "a"), run_own(host, 1, "b")
    incident = recovering(host)
    show_recovery(host), show_recovery(host)
    assert (state(incident), incident.authorised_by) == (("closed", owner) if closes else ("verified", None))


def test_what_a_person_opened_a_person_closes(admin, host):
    WorkloadClass.objects.update(incident_unattended=True)
    incident_services.review(
        admin, incident := incident_services.declare(admin, host, "It smells of smoke."), "It was toast."
    )
    show_recovery(host)
    assert state(incident) == "verified"


def test_after_a_change_a_measurement_comes_first_and_must_support_the_limit(admin, host):
    approved(default_class(), host, limit=6)
    WorkloadClass.objects.update(incident_unattended=True)
    incident = recovering(host)
    show_recovery(host)
    assert find_commands(unmet(incident)["measurement"]) == [["measure", "default", "--host", "one"]]
    measured(default_class(), host, inconclusive="It was disturbed.")
    with pytest.raises(RecoveryNotShown, match="a new measurement comes first"):
        incident_services.authorise(admin, incident)
    measured(default_class(), host, limit=3)
    [lowering] = find_commands(unmet(incident)["measurement"])
    command(*lowering)
    run_cycles()
    assert state(incident) == "closed"


@pytest.mark.parametrize(
    ("fields", "readings_before", "changed"),
    [
        ({"representative": {"url": PAGE}}, 1, ["default"]),
        ({"representative": {"url": PAGE}}, periods.RECENT + 1, []),
        ({"weight": 3}, 1, []),
    ],
)
def test_only_a_recent_change_of_cost_counts(admin, host, fields, readings_before, changed):
    change(admin, **fields)
    run_cycles(readings=readings_before)
    assert short_of_memory(host).changed == changed


def test_a_class_that_cannot_be_rehearsed_is_judged_on_its_own_jobs(host):
    WorkloadClass.objects.update(representative=None)
    incident = recovering(host)
    run_own(host, 6, failure=NOT_FOUND)
    run_cycles(readings=periods.OBSERVATION + 1)
    assert "6 of its own jobs" in unmet(incident)["work"]
    run_own(host, 6)
    run_cycles()
    assert (state(incident), Job.objects.exclude(trial_host=None).count()) == ("verified", 0)


def test_way_out_for_a_site_that_is_gone_for_good(admin, host):
    incident_services.review(
        admin, incident := incident_services.declare(admin, default_class(), "It is down."), "Try it."
    )
    for _ in range(2 * recovery.MAX_ROUNDS + 2):
        run_trials(host, failure=TIMEOUT)
        run_cycles(readings=100)
    incident.refresh_from_db()
    assert (incident.rounds.count(), incident_services.needs_review(incident)) == (recovery.MAX_ROUNDS, True)
    [review] = find_commands(unmet(incident)["work"])
    change(admin, representative={"html": "<p>Nothing"})
    controls.apply(admin, default_class(), controls.Control.PAUSE)
    command(*review)
    show_recovery(host)
    assert state(incident) == "verified"


def test_way_out_for_a_changed_class_that_cannot_be_measured(admin, host):
    change(admin, representative=None)
    incident = recovering(host)
    assert "Its owner can give it one." in unmet(incident)["measurement"]
    change(admin, representative={"url": PAGE})
    measured(default_class(), host)
    show_recovery(host)
    assert state(incident) == "verified"


def test_way_out_when_a_changed_class_has_left_the_host(admin, host):
    change(admin, representative={"url": PAGE})
    incident = recovering(host)
    Host.objects.update(dedicated_to=add_class("other"))
    run_cycles(readings=periods.OBSERVATION + 1)
    assert state(incident) == "verified"


def test_way_out_for_a_drained_host(admin, host):
    approved(default_class(), host, terms={"on_margin_lost": "drain"})
    run_cycles(readings=periods.RECENT + 1)
    incident = recovering(host)
    [resume] = find_commands(unmet(incident)["work"])
    command(*resume)
    show_recovery(host)
    assert state(incident) == "verified"


def test_way_out_for_a_host_that_was_stopped(admin, host):
    incident = recovering(host)
    hosts.mark_stopped(host)
    run_cycles(readings=periods.RECENT)
    assert unmet(incident)["observation"] == "The host one is not running."
    command("retire", "--host", "one")
    run_cycles()
    assert state(incident) == "closed"


def test_a_class_is_tried_on_a_host_that_can_run_it(admin, host):
    two = add_host("two")
    host.releases.clear()
    incident_services.review(admin, incident := incident_services.declare(admin, default_class(), "Slow."), "Try it.")
    show_recovery(two)
    assert state(incident) == "verified"


@pytest.mark.parametrize(
    ("settles_alone", "is_edited", "passes"),
    [(True, False, False), (True, True, True), (False, False, True), (None, False, True)],
)
def test_unsettled_jobs_fail_a_round_if_the_same_job_settled_when_measured(host, settles_alone, is_edited, passes):
    measurement = begun(default_class(), host)
    result = evidence(begun=measurement.evidence).model_copy(update={"settles_alone": settles_alone})
    measurement_services.conclude(measurement, result)
    if is_edited:
        WorkloadClass.objects.update(representative={"url": f"{PAGE}/other"})
    incident = recovering(host)
    run_cycles()
    run_trials(host, warnings=[JobWarning("not_settled", "A fetch was still open.")])
    run_cycles(readings=periods.OBSERVATION + 1)
    first = incident.rounds.earliest("pk")
    assert (first.faults == [], first.figures["succeeded"]) == (passes, 6 if passes else 0)
    assert passes or "6 of the jobs ended before the page had settled" in unmet(incident)["work"]
