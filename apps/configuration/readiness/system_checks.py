"""The readiness checks of the whole system: credentials, alerts and backups."""

from collections.abc import Iterator

from django.db.models import Count
from django.db.models.functions import Now
from django.utils import timezone

from apps.configuration.backups import history
from apps.configuration.readiness.findings import CheckStatus, Finding, Fix, FixRole
from apps.core.auth import tokens
from apps.core.models import Token
from apps.core.rendering.formats import format_command, format_duration, format_utc, join_truncated, pluralize
from apps.identities import certificates
from apps.identities.models import StoredCertificate
from apps.notifications import access_expiry, deliveries, subscription_health
from apps.notifications.models import Subscription

_BACK_UP = Fix("Make a backup with a passphrase", FixRole.ADMIN, "loadline backup loadline.backup")
_CONFIRM = Fix("Copy the keys off the machine, and confirm it", FixRole.ADMIN, "loadline confirm-keys")


def check_credentials() -> list[Finding]:
    """Return a finding for each expiry that needs attention, and one for people's permanent tokens."""
    findings = [
        Finding(CheckStatus.TO_DO, expiry.summary, fixes=(Fix(expiry.title, FixRole.ADMIN, expiry.advice),))
        for expiry in access_expiry.find_expiries_stopping_work()
    ]
    findings += _check_client_certificates()
    if counts := dict(tokens.get_permanent_personal().values_list("user__username").annotate(Count("pk"))):
        owners = ", ".join(f"{name} has {pluralize(count, 'token')}" for name, count in sorted(counts.items()))
        how = format_command("tokens", "revoke", "--permanent")
        fix = Fix("Revoke permanent tokens", FixRole.ADMIN, how, Token, "changelist", {"lifetime": "permanent"})
        message = f"Some people's tokens never expire: {owners}. First move any program to a service account."
        findings.append(Finding(CheckStatus.TO_DO, message, fixes=(fix,)))
    return findings or [
        Finding(CheckStatus.DONE, "No person has a permanent token, and nothing in use is about to expire.")
    ]


def _check_client_certificates() -> Iterator[Finding]:
    expiring = StoredCertificate.objects.filter(expires_at__lte=Now() + access_expiry.WARNING_PERIOD)
    for certificate in certificates.summarize(expiring):
        identity, origins = certificate.identity, certificate.origins
        verb = "expired" if certificate.expires_at <= timezone.now() else "expires"
        message = (
            f"The client certificate of the identity {identity} for {join_truncated(origins)} "
            f"{verb} on {format_utc(certificate.expires_at)}."
        )
        how = format_command("identity", "certificate", identity, "FILE", *(f"--origin={one}" for one in origins))
        initial = {"origins": " ".join(origins)}
        fix = Fix("Replace the client certificate", FixRole.OWNER, how, identity, "set_certificate", initial)
        yield Finding(CheckStatus.TO_DO, message, identity.workload_class, (fix,))


def check_alerts() -> list[Finding]:
    """Return a finding for each failing subscription, and one that says whether every class's alerts are sent."""
    findings = []
    for failure in subscription_health.find_failing_subscriptions():
        fix = Fix(f"Fix the subscription {failure.name}", FixRole.ANYONE, failure.advice, Subscription(pk=failure.id))
        message = f"The subscription {failure.name} is failing. {failure.summary}"
        findings.append(Finding(CheckStatus.TO_DO, message, fixes=(fix,)))
    return [*findings, _check_alert_coverage()]


def _check_alert_coverage() -> Finding:
    if deliveries.are_all_alerts_subscribed():
        return Finding(CheckStatus.DONE, "The alerts of every class go to someone.")
    entry = '{name: on-call, events: ["alert.*"], webhook: URL}'
    how = f"Put `subscriptions: [{entry}]` in a policy file, and `loadline apply` it."
    add = Fix("Add a subscription", FixRole.ADMIN, how, Subscription, "add")
    if not Subscription.objects.exists():
        return Finding(CheckStatus.TO_DO, "There is no subscription, so nobody is told of an alert.", fixes=(add,))
    message = "Some alerts reach nobody: each subscription leaves them out, is disabled, or is failing."
    review = Fix("Review the subscriptions", FixRole.ANYONE, format_command("export"), Subscription, "changelist")
    return Finding(CheckStatus.TO_DO, message, fixes=(review, add))


def check_latest_backup() -> Finding:
    latest = next(iter(history.get_recent_backups()), None)
    if latest is None:
        return Finding(CheckStatus.TO_DO, "No backup has been made.", fixes=(_BACK_UP,))
    age = f"The latest backup is {format_duration(latest.age_s)} old"
    if latest.key_source == history.KeySource.PASSPHRASE:
        return Finding(CheckStatus.DONE, f"{age}, and holds its keys under a passphrase.")
    if latest.keys_confirmed:
        return Finding(CheckStatus.DONE, f"{age}, and an admin has confirmed a copy of its keys.")
    message = f"{age}. Its keys are not in it, and nobody has confirmed a copy of them."
    return Finding(CheckStatus.TO_DO, message, fixes=(_CONFIRM, _BACK_UP))
