"""Notifications in backups, and in the migrations from version 0.1.0, which a restore runs like an upgrade."""

from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import connection
from django.db.migrations.executor import MigrationExecutor
from django.db.models.functions import Now

from apps.configuration.sql import run
from apps.core.models import TemporaryPassword
from apps.notifications import email_url, expiry_reminders, subscription_health
from apps.notifications.models import Delivery, Subscription
from apps.notifications.sending import signing
from tests.apps.configuration.backups.support import back_up, restore
from tests.apps.notifications.support import HOOK, save, subscribe
from tests.support.servers.mail import Mailbox


def test_a_backup_holds_previous_secrets(move_to, admin, host):
    ops = subscribe()
    secrets = [signing.get_subscription_secret(admin, ops, replace=True).secret, ops.secret()]
    data, _ = back_up()
    move_to("new")
    restore(data, takes_over=True)
    assert signing.get_active_secrets(Subscription.objects.get()) == secrets


@pytest.mark.parametrize("takes_over", [False, True])
def test_a_copy_mails_no_reminder_until_a_subscription_is_enabled(move_to, admin, host, settings, takes_over):
    save("users", "admin", email="admin@example.com")
    subscribe(enabled=not takes_over)
    TemporaryPassword.objects.create(user=admin, expires_at=Now() + timedelta(days=3))
    data, _ = back_up()
    move_to("new")
    restore(data, takes_over=takes_over)
    with Mailbox() as mailbox:
        settings.MAIL_SERVER = email_url.parse_email_url(mailbox.url)
        expiry_reminders.send_due_reminders()
        assert mailbox.recipients == (["admin@example.com"] if takes_over else [])
        save("subscriptions", "ops", enabled=True)
        expiry_reminders.send_due_reminders()
        assert mailbox.recipients == ["admin@example.com"]


def test_the_upgrade_finds_failing_subscriptions_and_encrypts_webhook_urls(move_to):
    move_to("released")
    models = MigrationExecutor(connection).migrate([("notifications", "0001_initial"), ("core", "0001_initial")]).apps
    create = {model.__name__: model._default_manager.create for model in models.get_models()}
    route = create["Route"](name="default", region=create["Region"](name="default"))

    def add(name, *deliveries, events=(), enabled=True, failures=0):
        fields = {"channel": "email", "address": "oncall@ops.example", "route": route, "enabled": enabled}
        subscription = create["Subscription"](name=name, **fields)
        receiver = create["Receiver"](subscription=subscription, failures=failures, is_answering=True)
        for delivery in deliveries:
            create["Delivery"](receiver=receiver, payload={}, lane=0, **delivery)
        for kind, data in events:
            create["Event"](kind=kind, subject=name, data=data, at=Now() - timedelta(days=20))

    def ended(state, hours_ago, **fields):
        return {"state": state, "ended_at": Now() - timedelta(hours=hours_ago), **fields}

    refused = ended("given_up", 2, reason="refused", error="The receiver answered HTTP 403.")
    given_up = ("delivery.given_up", {"reason": "too_old", "deliveries": 1})
    disabling = {"changes": {"enabled": {"from": True, "to": False}}}
    add("refusing", ended("delivered", 3), refused | {"url": HOOK})
    add("recovered", refused, ended("delivered", 1), events=[given_up])
    add("retrying", {"attempts": 5, "error": "The receiver answered HTTP 500."})
    add("one-blip", {"attempts": 1, "error": "The receiver answered HTTP 500."})
    add("set-aside", failures=5)
    add("rows-removed", events=[given_up])
    add("created-again", events=[given_up, ("subscription.created", {})])
    add("restored", enabled=False, events=[("subscription.changed", disabling | {"reason": "restored"})])
    add("disabled", refused, enabled=False, events=[("subscription.changed", disabling)])
    call_command("migrate", verbosity=0)

    failures = {failure.name: failure for failure in subscription_health.find_failing_subscriptions()}
    assert {name: failure.reason for name, failure in failures.items()} == {
        "refusing": "refused",
        "retrying": "retrying",
        "set-aside": "retrying",
        "rows-removed": "too_old",
        "restored": "restored",
    }
    assert "HTTP 403" in failures["refusing"].summary
    assert Delivery.objects.exclude(sealed_url=None).get().url == HOOK
    assert "telltale" not in str(run("SELECT delivery::text FROM notifications_delivery delivery"))
