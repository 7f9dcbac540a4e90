"""Tests of service accounts, the last local admin, and disabling users."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.contrib.auth.models import User
from django.db import connection, transaction
from django.db.models.functions import Now

from apps.configuration.bootstrap import bootstrap
from apps.core.auth import tokens
from apps.core.errors import ConfirmationRequired, Conflict, Forbidden, Invalid
from apps.core.models import Event
from apps.incidents import services as incident_services
from apps.jobs import recurring
from apps.jobs.models import Job, RecurringJob
from apps.jobs.scheduling.claims import claim_job
from apps.policies import passwords, permissions, profile_approvals, releases
from apps.policies.models import WorkloadClass
from tests.apps.configuration.support import apply, faults, refusal, save
from tests.apps.console.auth.test_password_sign_in import PASSWORD, sign_in, with_password
from tests.apps.console.support import ConsoleClient, page_text
from tests.apps.incidents.support import verified
from tests.support.commands import command
from tests.support.factories.records import PAGE, Api, add_group, add_user, submit
from tests.support.waiting import until


@pytest.fixture
def robot(admin):
    return save(admin, "users", "robot", service=True, roles=["admin"])


def test_a_service_account_has_tokens_and_no_way_into_the_console(admin, robot):
    assert Api(robot).call("GET", "jobs").status_code == 200
    with pytest.raises(Invalid, match="has no password"):
        passwords.set_password(admin, robot, PASSWORD)
    assert "Set password" not in page_text(ConsoleClient(admin).open(robot))
    assert "is wrong" in page_text(sign_in(with_password(robot).username))
    assert ConsoleClient(robot).get("/admin/").status_code == 302


def test_a_service_account_is_never_an_approver_an_owner_or_a_person(admin, robot):
    assert "cannot approve" in refusal(Invalid, admin, "users", "robot", roles=["approver"])
    assert "Name a person" in refusal(Invalid, admin, "classes", "default", owner="robot")
    for name, service in (("robot", False), ("admin", True)):
        assert "stays a person or a service account" in refusal(Invalid, admin, "users", name, service=service)
    assert list(permissions.get_approvers(WorkloadClass.objects.get())) == [admin]


@pytest.mark.parametrize(
    "text",
    [
        "profiles: [{name: new, approved: [{class: default, region: local, release: '156'}]}]",
        "classes: [{name: default, incidents: {unattended: true}}]",
        "classes: [{name: new, owner: admin, incidents: {unattended: true}}]",
        "classes: [{name: default, owner: viewer}]",
        "users: [{name: new}]",
        "users: [{name: new, active: false}]",
        "users: [{name: new, subject: id-1, issuer: 'https://id.example'}]",
        "users: [{name: viewer, roles: [approver]}]",
        "users: [{name: viewer, active: false, roles: [approver]}]",
        "users: [{name: gone, active: true}]",
        "provider_groups: [{name: ops, roles: [approver]}]",
    ],
)
def test_a_file_gives_a_service_account_no_way_to_a_decision(admin, robot, text):
    apply(admin, "users: [{name: viewer, roles: [viewer]}, {name: gone, active: false}]")
    [fault] = faults(robot, text, Forbidden)
    assert "robot is a service account, and only a person can" in fault
    apply(admin, text, confirmed=True)
    assert not [change for change in apply(robot, text) if change.fields or change.effects]


def test_a_service_account_may_take_away(admin, robot):
    apply(admin, "users: [{name: leaver}]\nclasses: [{name: default, incidents: {unattended: true}}]")
    text = "users: [{name: leaver, active: false}]\nclasses: [{name: default, incidents: {unattended: false}}]"
    assert all(change.fields for change in apply(robot, text))


@pytest.mark.parametrize("has_release", [True, False])
def test_a_class_from_a_service_account_waits_for_a_persons_approval(db, has_release):
    bootstrap()
    robot = save(User.objects.get(), "users", "robot", service=True, roles=["admin"])
    if has_release:
        releases.register("156.0.1", "digest", "An image")
    [change] = apply(robot, "classes: [{name: new, owner: admin}]")
    releases.register("156.0.1", "digest", "An image")
    assert "a person approves the default profile" in change.notes[0]
    assert [approval.workload_class.name for approval in profile_approvals.in_force()] == ["default"]


def test_a_service_account_does_not_end_an_incident(admin, robot, host):
    incident = verified(host)
    assert (incident_services.is_waiting_for(robot, incident), incident_services.is_waiting_for(admin, incident)) == (
        False,
        True,
    )
    for decide in (incident_services.review, incident_services.authorise):
        with pytest.raises(Forbidden, match="only a person"):
            decide(robot, incident, "Mended.")


@pytest.mark.parametrize("arguments", [("token", "admin"), ("changepassword", "admin"), ("createsuperuser", "new")])
def test_a_service_account_gets_no_persons_credentials(robot, monkeypatch, arguments):
    monkeypatch.setattr("sys.stdin", io.StringIO(PASSWORD))
    with pytest.raises(Forbidden, match="only a person"):
        command(*arguments, "--as", "robot")


def test_the_commands_for_passwords_are_logged_and_checked(admin, monkeypatch):
    def run(password, *arguments):
        monkeypatch.setattr("sys.stdin", io.StringIO(f"{password}\n"))
        command(*arguments)

    for arguments in (("createsuperuser", "spare"), ("changepassword", "admin")):
        with pytest.raises(Invalid, match="too short"):
            run("short", *arguments)
        run(PASSWORD, *arguments)
        assert sign_in(arguments[1]).status_code == 302
    assert list(
        Event.objects.filter(kind__startswith="user.").order_by("pk").values_list("kind", "subject", "actor")
    ) == [
        ("user.created", "spare", "admin"),
        ("user.password_set", "spare", "admin"),
        ("user.password_set", "admin", "admin"),
    ]
    assert permissions.get_local_admins().count() == 2


def test_an_admin_with_a_password_remains(admin, robot):
    passwords.set_password(admin, admin, PASSWORD)
    assert "last active admin who is a local person" in refusal(Conflict, robot, "users", "admin", active=False)
    spare = save(admin, "users", "spare", roles=["admin"])
    assert "changepassword spare" in refusal(Conflict, admin, "users", "admin", roles=[])
    passwords.set_password(admin, spare, PASSWORD)
    assert faults(admin, "users: [{name: admin, active: false}, {name: spare, roles: []}]", Conflict)
    assert not save(admin, "users", "admin", active=False).is_active


@pytest.mark.parametrize(
    "disable",
    [
        lambda admin, user: apply(admin, "users: [{name: leaver, active: false}]"),
        lambda admin, user: Api(admin).call("PATCH", "users/leaver", {"active": False}),
        lambda admin, user: ConsoleClient(admin).fill(user, "edit", active=""),
    ],
    ids=["file", "API", "console"],
)
def test_disabling_ends_sessions_and_tokens_for_good(admin, disable):
    leaver, stayer = with_password(add_user("leaver", "viewer")), add_user("stayer", "viewer")
    consoles, clients = ([kind(user) for user in (leaver, leaver, stayer)] for kind in (ConsoleClient, Api))
    lent, secret = tokens.issue_temporary(leaver)

    disable(admin, leaver)
    assert Event.objects.get(kind="user.access_ended", actor="admin").data == {"sessions": 2, "tokens": 3}
    consoles.append(ConsoleClient(leaver))  # a sign-in that was under way
    assert "leaver has been disabled" in faults(admin, "users: [{name: leaver, active: true}]", ConfirmationRequired)[0]
    save(admin, "users", "leaver", confirmed=True, active=True)
    tokens.renew_temporary(lent)

    assert [console.get("/admin/").status_code for console in consoles] == [302, 302, 200, 302]
    assert [client.call("GET", "jobs").status_code for client in clients] == [401, 401, 200]
    assert tokens.authenticate(secret) is None
    assert sign_in("leaver").status_code == 302


def test_nothing_more_starts_in_a_disabled_persons_name(admin, host):
    leaver = add_user("leaver", submits_to=["default"])
    save(admin, "classes", "default", owner="leaver")
    save(admin, "recurring_jobs", "hourly", **{"class": "default", "cron": "0 * * * *", "job": {"url": PAGE}})
    RecurringJob.objects.update(next_at=Now())
    submit(user=leaver)
    save(admin, "users", "leaver", active=False)
    assert recurring.fire_due()
    assert claim_job(add_group(host)) is None
    assert list(Job.objects.values_list("state", "error_code")) == [("failed", "forbidden")]
    assert [outcome["code"] for outcome in RecurringJob.objects.get().last_outcomes] == ["forbidden"]


@pytest.mark.django_db(transaction=True)
def test_no_token_is_made_while_its_user_is_being_disabled(admin):
    leaver, has_begun = add_user("leaver", "viewer"), threading.Event()

    def issue():
        has_begun.wait()
        try:
            return tokens.issue(leaver, leaver)
        finally:
            connection.close()

    def is_blocked():
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))")
            return cursor.fetchone()

    with ThreadPoolExecutor(1) as pool:
        issued = pool.submit(issue)
        with transaction.atomic():
            try:
                save(admin, "users", "leaver", active=False)
            finally:
                has_begun.set()
            until(lambda: issued.done() or is_blocked())
        with pytest.raises(Invalid, match="is disabled"):
            issued.result()
