"""A replaced signing secret goes on signing beside the new one for a day, unless it is revoked."""

import json
from contextlib import suppress
from datetime import datetime, timedelta

import pytest
from django.db.models.functions import Now
from standardwebhooks import Webhook, WebhookVerificationError

from apps.configuration import key_rotation
from apps.core.db import clock
from apps.jobs.lifecycle import transitions as job_transitions
from apps.notifications.models import Delivery, PreviousSecret
from apps.notifications.queue import dispatch
from apps.notifications.sending import signing
from tests.apps.configuration.support import apply
from tests.apps.console.support import ConsoleClient, page_text
from tests.apps.notifications.support import allow, happen, save, send_due, subscribe
from tests.support.commands import command
from tests.support.factories.records import Api, submit

pytestmark = pytest.mark.usefixtures("host")


@pytest.fixture
def ops(admin, site):
    allow(site)
    return subscribe(webhook=site.add("/hook", ""))


def accepted_by(site, *secrets):
    """Send what is due, and return the secrets with which the reference library accepts that message."""
    before = len(site.visits)
    send_due()
    [visit], accepted = site.visits[before:], []
    for secret in secrets:
        with suppress(WebhookVerificationError):
            Webhook(secret).verify(visit.body, dict(visit.headers))
            accepted.append(secret)
    return accepted


def alert_accepted_by(site, *secrets):
    happen()
    return accepted_by(site, *secrets)


def current(admin):
    return Api(admin).call("GET", "subscriptions/ops/secret").json()["secret"]


REPLACE = {
    "command": lambda admin, ops: command("notifications", "secret", "ops", "--replace"),
    "REST": lambda admin, ops: Api(admin).call("POST", "subscriptions/ops/secret"),
    "PATCH": lambda admin, ops: Api(admin).call("PATCH", "subscriptions/ops", {"secret": signing.generate_secret()}),
    "policy file": lambda admin, ops: apply(
        admin, f"subscriptions: [{{name: ops, secret: {signing.generate_secret()}}}]"
    ),
    "console": lambda admin, ops: ConsoleClient(admin).fill(ops, "replace_secret"),
    "console's form": lambda admin, ops: ConsoleClient(admin).fill(ops, "edit", secret=signing.generate_secret()),
}
REVOKE = {
    "command": lambda admin, ops: command("notifications", "secret", "ops", "--revoke-previous"),
    "REST": lambda admin, ops: Api(admin).call("DELETE", "subscriptions/ops/secret/previous"),
    "console": lambda admin, ops: ConsoleClient(admin).fill(ops, "revoke_previous"),
    "command, replacing": lambda admin, ops: command(
        "notifications", "secret", "ops", "--replace", "--revoke-previous"
    ),
    "REST, replacing": lambda admin, ops: Api(admin).call(
        "POST", "subscriptions/ops/secret", {"revoke_previous": True}
    ),
    "console, replacing": lambda admin, ops: ConsoleClient(admin).fill(ops, "replace_secret", revoke_previous="on"),
}


@pytest.mark.parametrize("interface", REPLACE)
def test_both_secrets_sign_until_the_previous_one_expires(admin, site, ops, interface):
    old, began = ops.secret(), clock.now()
    REPLACE[interface](admin, ops)
    shown = Api(admin).call("GET", "subscriptions/ops/secret").json()
    new, expires_at = shown["secret"], datetime.fromisoformat(shown["previous_expires_at"])
    assert old != new and began <= expires_at - timedelta(hours=24) <= clock.now()
    signing.delete_expired_secrets()
    assert alert_accepted_by(site, old, new, signing.generate_secret()) == [old, new]
    assert "The previous secret still signs" in page_text(ConsoleClient(admin).open(ops))
    PreviousSecret.objects.update(expires_at=Now())
    assert alert_accepted_by(site, old, new) == [new]
    signing.delete_expired_secrets()
    assert not PreviousSecret.objects.exists()


@pytest.mark.parametrize("interface", REVOKE)
def test_revoking_ends_the_overlap_at_once(admin, site, ops, interface):
    first, second = ops.secret(), signing.get_subscription_secret(admin, ops, replace=True).secret
    REVOKE[interface](admin, ops)
    assert (current(admin) != second) == interface.endswith("replacing")
    assert alert_accepted_by(site, *{first, second, current(admin)}) == [current(admin)]


def test_further_replacements_keep_earlier_secrets_up_to_a_limit(admin, site, ops):
    secrets = [ops.secret()]
    secrets += [
        signing.get_subscription_secret(admin, ops, replace=True).secret for _ in range(signing.MAX_PREVIOUS + 1)
    ]
    assert alert_accepted_by(site, *secrets) == secrets[1:]
    save("subscriptions", "ops", webhook=None, slack=site.url("/hook"))
    assert not PreviousSecret.objects.exists()


def test_a_submitters_secret_overlaps_and_can_be_revoked(admin, site, ops):
    def job_accepted_by(*secrets):
        job_transitions.request_cancellation(submit(webhook=site.url("/hook")).pk)
        return accepted_by(site, *secrets)

    api = Api(admin)
    first = api.call("POST", "webhook-secret").json()
    assert first["previous_expires_at"] is None  # there was none to replace
    second = json.loads(command("notifications", "secret", "--replace", "--json"))
    secrets = [first["secret"], second["secret"], api.call("POST", "webhook-secret").json()["secret"]]
    assert second["previous_expires_at"] and job_accepted_by(*secrets) == secrets
    assert api.call("DELETE", "webhook-secret/previous").status_code == 204
    assert job_accepted_by(*secrets) == secrets[-1:]
    newest = api.call("POST", "webhook-secret", {"revoke_previous": True}).json()["secret"]
    assert job_accepted_by(*secrets, newest) == [newest]


def test_a_previous_secret_whose_key_is_lost_does_not_stop_deliveries(admin, site, ops, settings):
    settings.ENCRYPTION_KEYS = lambda: ["lost"]
    save("subscriptions", "ops", secret=signing.generate_secret())
    settings.ENCRYPTION_KEYS = list
    new = save("subscriptions", "ops", webhook=site.url("/hook")).secret()
    assert alert_accepted_by(site, new) == [new]


def test_previous_secrets_and_jobs_webhook_urls_are_encrypted_and_survive_a_key_rotation(admin, site, ops, settings):
    settings.ENCRYPTION_KEYS = lambda: ["first"]
    key_rotation.reencrypt_all(admin)
    old = signing.get_own_secret(admin).secret
    new = signing.get_own_secret(admin, replace=True).secret
    of_ops = [signing.get_subscription_secret(admin, ops, replace=True).secret for _ in range(2)]
    job_transitions.request_cancellation(submit(webhook=site.add("/telltale", "")).pk)
    dispatch.dispatch_events()
    stored = repr([*Delivery.objects.values_list(), *PreviousSecret.objects.values_list()])
    assert "telltale" not in stored and "whsec_" not in stored

    settings.ENCRYPTION_KEYS = lambda: ["second", "first"]
    assert key_rotation.reencrypt_all(admin).unreadable == []
    settings.ENCRYPTION_KEYS = lambda: ["second"]
    assert accepted_by(site, old, new) == [old, new]
    assert alert_accepted_by(site, *of_ops) == of_ops
