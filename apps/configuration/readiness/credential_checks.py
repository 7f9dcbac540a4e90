"""The readiness check of passwords, tokens and single sign-on access."""

from django.db.models import Count

from apps.configuration.readiness.findings import CheckStatus, Finding, Fix, FixRole
from apps.core.auth import tokens
from apps.core.models import Token
from apps.core.rendering.formats import format_command, pluralize
from apps.notifications import access_expiry


def check_credentials() -> list[Finding]:
    """Return a finding for each expiry that needs an admin, and one for people's permanent tokens."""
    findings = [*map(_expiry_finding, access_expiry.find_expiries_stopping_work())]
    if counts := dict(tokens.get_permanent_personal().values_list("user__username").annotate(Count("pk"))):
        owners = ", ".join(f"{name} has {pluralize(count, 'token')}" for name, count in sorted(counts.items()))
        how = format_command("tokens", "revoke", "--permanent")
        fix = Fix("Revoke permanent tokens", FixRole.ADMIN, how, Token, "changelist", {"lifetime": "permanent"})
        message = f"Some people's tokens never expire: {owners}. First move any program to a service account."
        findings.append(Finding(CheckStatus.TO_DO, message, fixes=(fix,)))
    return findings or [
        Finding(CheckStatus.DONE, "No person has a permanent token, and nothing in use is about to expire.")
    ]


def _expiry_finding(expiry: access_expiry.Expiry) -> Finding:
    return Finding(CheckStatus.TO_DO, expiry.summary, fixes=(Fix(expiry.title, FixRole.ADMIN, expiry.advice),))
