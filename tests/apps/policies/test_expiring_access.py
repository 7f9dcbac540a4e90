"""Tests of what stops when a single sign-on user's access expires, and who is warned."""

from datetime import timedelta
from importlib import import_module

import pytest
from django.db import connection
from django.db.models import F
from django.db.models.functions import Now
from django.utils import timezone

from apps.capacity.limits import services as limit_services
from apps.configuration.policy_file import export as policy_export
from apps.configuration.readiness import checklist
from apps.core.auth import tokens
from apps.core.errors import Forbidden, Invalid
from apps.core.models import Event, ProviderAccount, TemporaryPassword, Token
from apps.jobs.models import Job, RecurringJob
from apps.notifications import email_url, expiry_reminders
from apps.notifications.models import Delivery
from apps.policies import admin_password, permissions, sso_users
from apps.policies.models import WorkloadClass
from tests.apps.configuration.support import apply, save
from tests.apps.console.support import ConsoleClient, page_text
from tests.apps.incidents.response.test_recovery import run_own
from tests.apps.incidents.support import recovering, show_recovery, state
from tests.apps.jobs.test_recurring import fire, schedule
from tests.apps.notifications.support import happen, let_time_pass, send_due, subscribe
from tests.support.commands import command
from tests.support.factories.evidence import measured, requested
from tests.support.factories.records import PAGE, add_class, add_group, claim_all, submit
from tests.support.servers.mail import Mailbox

QUEUED, REFUSED = [(None, "queued", None)], [(None, "refused", "access_expired")]


def sign_in(groups=("staff",)):
    vouched = sso_users.ProviderClaims("https://id.example", "id-1", "ada", "ada@example.com", groups and list(groups))
    return sso_users.sign_in(vouched, "groups")


def pass_days(days):
    """Move the times that access and reminders depend on into the past."""
    span = timedelta(days=days)
    ProviderAccount.objects.update(confirmed_at=F("confirmed_at") - span, expires_at=F("expires_at") - span)
    Token.objects.update(created_at=F("created_at") - span, expires_at=F("expires_at") - span)
    TemporaryPassword.objects.update(expires_at=F("expires_at") - span)
    Event.objects.update(at=F("at") - span)


def warnings():
    expiry_reminders.send_due_reminders()
    return list(Event.objects.filter(kind__contains="expir").order_by("pk").values_list("kind", flat=True))


def readiness(key="credentials"):
    item = next(item for item in checklist.build_checklist().items if item.key == key)
    return " ".join(finding.message for finding in item.findings if finding.status != "done")


@pytest.fixture
def ada(admin, host):
    save(admin, "users", "admin", email="admin@example.com")
    save(admin, "provider_groups", "staff", roles=["approver"])
    return sign_in()


@pytest.fixture
def shop(ada):
    shop = add_class("shop", owner=ada.username, representative={"url": PAGE})
    schedule(ada)
    return shop


@pytest.fixture
def mailbox(settings):
    with Mailbox() as mailbox:
        settings.MAIL_SERVER = email_url.parse_email_url(mailbox.url)
        yield mailbox


def test_recurring_jobs_stop_after_30_days_and_a_sign_in_restores_them(shop, ada):
    pass_days(29)
    assert fire() == QUEUED
    Job.objects.update(state="cancelled", finished_at=Now())
    pass_days(2)
    assert fire() == REFUSED
    assert "has expired" in readiness("owner") and "Recurring jobs that stop: report." in readiness()
    with pytest.raises(Forbidden, match="signing in"):
        command("pause", "--class", "shop", "--as", ada)

    sign_in()
    assert (fire(), readiness(), readiness("owner")) == (QUEUED, "", "")
    assert Event.objects.filter(kind="user.access_restored").count() == 1


def test_a_shorter_period_also_limits_tokens_and_warns_in_its_last_quarter(shop, ada, settings):
    settings.OIDC_ACCESS_DAYS = 4
    ada = sign_in()
    assert tokens.issue(ada, ada)[0].expires_at == ProviderAccount.objects.get().expires_at
    with pytest.raises(Invalid, match="always expire"):
        tokens.issue(ada, ada, permanent=True)
    assert warnings() == []
    pass_days(3.5)
    assert warnings() == ["user.access_expiring"]


@pytest.mark.parametrize(("groups", "outcome"), [(["lunch"], REFUSED), (None, QUEUED)])
def test_a_sign_in_with_other_groups_ends_access_at_once_and_one_without_the_claim_does_not(shop, groups, outcome):
    expires_at = ProviderAccount.objects.get().expires_at
    with pytest.raises(Forbidden):
        sign_in(groups)
    assert fire() == outcome
    assert ProviderAccount.objects.get().expires_at <= expires_at


def test_a_person_who_is_named_but_never_signs_in_also_expires(admin, host):
    apply(admin, "users: [{name: lead, subject: id-2, issuer: 'https://id.example'}]")
    add_class("shop", owner="lead")
    schedule(admin)
    assert fire() == QUEUED
    pass_days(31)
    assert fire() == REFUSED


def test_an_admin_hands_a_recurring_job_to_a_service_account(admin, ada, shop):
    app = save(admin, "users", "app", service=True)
    for actor, name, refusal, message in [
        (ada, "app", Forbidden, "Only an admin"),
        (admin, "admin", Invalid, "is a person"),
        (admin, "app", Invalid, "submits_to"),
    ]:
        with pytest.raises(refusal, match=message):
            schedule(actor, run_as=name)
    save(admin, "users", "app", submits_to=["shop"])
    assert ConsoleClient(admin).fill(RecurringJob.objects.get(), "edit", run_as="app").status_code == 302
    assert ConsoleClient(ada).fill(RecurringJob.objects.get(), "edit", timezone="Asia/Tokyo").status_code == 302
    assert policy_export.get_policy(admin)["recurring_jobs"][0]["run_as"] == "app"

    pass_days(31)
    assert fire() == QUEUED
    assert Job.objects.get().submitter == app
    assert "Recurring jobs" not in readiness()
    save(admin, "recurring_jobs", "report", run_as=None)
    assert fire() == REFUSED


def test_a_job_scheduled_past_the_expiry_is_warned_of_and_does_not_start(shop, ada, host):
    job = submit("shop", user=ada, not_before=(timezone.now() + timedelta(days=60)).isoformat())
    pass_days(31)
    assert "scheduled jobs" in readiness()
    Job.objects.update(due_at=Now(), queued_at=Now())
    assert not claim_all(add_group(host))
    job.refresh_from_db()
    assert (job.error_code, "has expired" in job.error["message"]) == ("forbidden", True)


def test_an_own_approval_that_an_expiry_allows_is_recorded_and_announced(admin, ada, host):
    default = WorkloadClass.objects.get()
    request = requested(measured(default, host))
    with pytest.raises(Forbidden, match="another approver decides: ada@sso"):
        limit_services.approve(admin, request)

    pass_days(31)
    subscribe()
    assert not permissions.can_approve(ada, default) and list(permissions.get_approvers(default)) == [admin]
    assert "access of ada@sso had expired" in page_text(ConsoleClient(admin).open(request, "approve"))
    limit_services.approve(admin, request, "Urgent.")
    assert request.is_own_approval and request.comment.endswith("access of ada@sso had expired. Urgent.")
    happen(times=0)
    assert "No second person" in Delivery.objects.get().payload["text"]


def test_the_local_admin_can_approve_however_many_approvers_have_expired(admin, ada, host):
    for number in range(40):
        name = f"{number:02}-{'long' * 14}"
        sso_users.sign_in(sso_users.ProviderClaims("https://id.example", name, name, "", ["staff"]), "groups")
    pass_days(31)
    request = requested(measured(WorkloadClass.objects.get(), host))
    limit_services.approve(admin, request)
    assert request.comment.endswith(" and 36 more had expired.")


@pytest.mark.parametrize(("days", "outcome"), [(29, "closed"), (31, "verified")])
def test_unattended_recovery_needs_an_owner_whose_access_has_not_expired(shop, host, days, outcome):
    WorkloadClass.objects.update(incident_unattended=True)
    run_own(host, 1, "shop")
    pass_days(days)
    incident = recovering(host)
    show_recovery(host)
    assert state(incident) == outcome


def test_mail_to_an_expired_person_waits_until_they_sign_in(ada, mailbox):
    subscribe("ada", email="Ada@example.com")
    pass_days(31)
    happen()
    send_due()
    assert mailbox.recipients == []
    assert "The subscription ada is failing" in readiness("alerts")

    sign_in()
    let_time_pass()
    send_due()
    assert (mailbox.recipients, readiness("alerts")) == (["Ada@example.com"], "")


def test_the_person_and_the_admins_are_warned_a_week_and_a_day_before_and_at_the_end(admin, shop, mailbox, settings):
    settings.PUBLIC_URL = "https://loadline.example"
    subscribe()
    pass_days(22)
    assert warnings() == []
    for days, count in [(2, 1), (4, 1), (1.5, 2)]:
        pass_days(days)
        assert warnings() == ["user.access_expiring"] * count
    assert "Have ada@sso sign in" in page_text(ConsoleClient(admin).get("/admin/"))
    pass_days(1)
    assert warnings()[2:] == warnings()[2:] == ["user.access_expired"]

    assert mailbox.recipients == ["admin@example.com", "ada@example.com"] * 3
    text = mailbox.messages[1].get_content()
    assert all(part in text for part in ("that stop: report", "signing in", "`run_as`", settings.PUBLIC_URL))
    happen(times=0)
    assert Delivery.objects.count() == 3


def test_a_reminder_that_the_mail_server_defers_is_sent_later(shop, mailbox):
    pass_days(24)
    mailbox.answer = "451 Try again"
    expiry_reminders.send_due_reminders()
    mailbox.answer, mailbox.recipients = "250 OK", []
    assert warnings() == warnings() == ["user.access_expiring"]
    assert mailbox.recipients == ["admin@example.com", "ada@example.com"]


def test_someone_who_only_approves_is_warned_alone(ada, mailbox):
    subscribe()
    pass_days(24)
    assert warnings() == ["user.approver_expiring"]
    happen(times=0)
    assert (mailbox.recipients, Delivery.objects.count(), readiness()) == (["ada@example.com"], 0, "")


def test_admins_are_warned_of_a_service_accounts_token_until_it_is_replaced(admin):
    app = save(admin, "users", "app", service=True)
    tokens.issue(admin, app, days=30)
    tokens.issue(admin, app, days=1)
    assert (warnings(), readiness()) == ([], "")
    pass_days(24)
    assert warnings() == ["token.expiring"] and "service account app expires" in readiness()
    tokens.issue(admin, app)
    assert readiness() == ""


def test_readiness_shows_a_generated_password_and_permanent_tokens(admin):
    admin_password.generate(admin)
    tokens.issue(admin, admin, permanent=True)
    assert "admin still has a generated password" in readiness() and "admin has 1 token" in readiness()
    assert "Revoke permanent tokens" in page_text(ConsoleClient(admin).get("/admin/readiness/"))
    pass_days(24)
    assert warnings() == ["user.password_expiring"]
    pass_days(7)
    assert warnings()[1:] == ["user.password_expired"]


def test_the_upgrade_gives_everyone_30_days_or_as_long_as_their_token(shop, ada):
    token, _ = tokens.issue(ada, ada)
    pass_days(400)
    migration = import_module("apps.core.migrations.0002_expire_access")
    with connection.schema_editor() as editor:
        editor.execute("SET CONSTRAINTS ALL IMMEDIATE")
        field = ProviderAccount._meta.get_field("expires_at")
        editor.remove_field(ProviderAccount, field)
        editor.add_field(ProviderAccount, field)
        editor.execute("SET CONSTRAINTS ALL DEFERRED")
        assert timedelta(days=29) < ProviderAccount.objects.get().expires_at - timezone.now() <= timedelta(days=30)
        Token.objects.update(expires_at=Now() + timedelta(days=90))
        editor.execute(migration.COVER_EXISTING_TOKENS)
    token.refresh_from_db()
    assert (ProviderAccount.objects.get().expires_at, fire(), warnings()) == (token.expires_at, QUEUED, [])
