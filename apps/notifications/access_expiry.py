"""Find the passwords, tokens and single sign-on access that expire soon or have expired."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import groupby

from django.contrib.auth.models import User
from django.db.models import DurationField, Exists, ExpressionWrapper, F, OuterRef, Q, QuerySet, Value
from django.db.models.functions import Coalesce, Least, Lower, Now

from apps.core.auth import accounts, tokens
from apps.core.models import ProviderAccount, TemporaryPassword, Token
from apps.core.rendering.formats import format_command, format_utc, join_truncated
from apps.jobs.models import Job, RecurringJob
from apps.notifications.models import Channel, Subscription
from apps.policies.models import Grant, Role, WorkloadClass

WARNING_PERIOD = timedelta(days=7)


@dataclass(frozen=True)
class Expiry:
    event: str
    """The kind of event that announces it."""
    subject: str
    record: User | Token
    expires_at: datetime
    warn_from: datetime
    title: str
    """What to do, in a few words."""
    summary: str
    advice: str
    stops_work: bool = True
    """False if the person only stops counting as an approver, which no admin needs to prevent."""


def find_expiries() -> list[Expiry]:
    """Return every current expiry, the earliest first."""
    expiries = [*_find_password_expiries(), *_find_token_expiries(), *_find_sign_on_expiries()]
    return sorted(expiries, key=lambda expiry: expiry.expires_at)


def find_expiries_stopping_work() -> list[Expiry]:
    """Return the expiries that an admin should act on."""
    return [expiry for expiry in find_expiries() if expiry.stops_work]


def is_for_expired_person(subscription: Subscription) -> bool:
    """Return true if it e-mails a person whose access has expired, and no other active user has that address."""
    if subscription.channel != Channel.EMAIL:
        return False
    users = User.objects.filter(email__iexact=subscription.address)
    return users.filter(accounts.EXPIRED).exists() and not users.filter(is_active=True).exclude(accounts.EXPIRED)


def _find_password_expiries() -> Iterator[Expiry]:
    unexpired = TemporaryPassword.objects.filter(user__is_active=True, expires_at__gt=Now())
    for temporary in unexpired.select_related("user"):
        user, expires_at = temporary.user, temporary.expires_at
        yield Expiry(
            "user.password_expiring",
            user.username,
            user,
            expires_at,
            expires_at - WARNING_PERIOD,
            f"Set the password of {user}",
            f"{user} still has a generated password, which a log or a terminal may hold. "
            f"It expires on {format_utc(expires_at)}.",
            f"Set a new one in the console, or run `{format_command('changepassword', user)}`.",
        )


def _find_token_expiries() -> Iterator[Expiry]:
    """Leave out tokens that were short-lived from the start, and those that a newer token has replaced."""
    outlasts = Q(expires_at=None) | Q(expires_at__gt=OuterRef("expires_at"))
    replacements = tokens.get_active().filter(outlasts, user=OuterRef("user"), pk__gt=OuterRef("pk"))
    expiring = tokens.get_active().filter(
        ~Exists(replacements),
        user__service_account__isnull=False,
        expires_at__lte=Now() + WARNING_PERIOD,
        expires_at__gt=F("created_at") + WARNING_PERIOD,
    )
    for token in expiring.select_related("user"):
        assert token.expires_at
        yield Expiry(
            "token.expiring",
            str(token.pk),
            token,
            token.expires_at,
            token.expires_at - WARNING_PERIOD,
            f"Replace the token of {token.user}",
            f"Token {token.pk} of the service account {token.user} expires on {format_utc(token.expires_at)}.",
            f"Give the program a new one from `{format_command('token', token.user)}`, or revoke it if it is unused.",
        )


def _find_sign_on_expiries() -> Iterator[Expiry]:
    # With a short LOADLINE_OIDC_ACCESS_DAYS, a full warning period would begin at the moment of each sign-in.
    lifetime = F("expires_at") - Coalesce("confirmed_at", "user__date_joined")
    due = ProviderAccount.objects.annotate(
        warn_from=F("expires_at") - Least(ExpressionWrapper(lifetime / 4, DurationField()), Value(WARNING_PERIOD)),
        has_expired=Q(expires_at__lte=Now()),
        is_approver=Exists(Grant.objects.filter(user=OuterRef("user"), role=Role.APPROVER)),
    )
    due_accounts = list(due.filter(warn_from__lte=Now(), user__is_active=True).select_related("user"))
    work = _describe_affected_work([account.user for account in due_accounts]) if due_accounts else {}
    for account in due_accounts:
        user, ends = account.user, "expired" if account.has_expired else "expires"
        if affected := work.get(user.pk):
            family, effect = "user.access", " ".join(affected)
            advice = (
                f"{user} can renew the access by signing in to the console. Otherwise an admin can choose another "
                "owner, set `run_as` of a recurring job to a service account, or change a subscription's address."
            )
        elif account.is_approver or user.is_superuser:
            family, effect = "user.approver", "From then on they do not count as an approver."
            advice = f"{user} can renew the access by signing in to the console."
        else:
            continue
        yield Expiry(
            f"{family}_expired" if account.has_expired else f"{family}_expiring",
            user.username,
            user,
            account.expires_at,
            account.expires_at if account.has_expired else account.warn_from,
            f"Have {user} sign in",
            f"The single sign-on access of {user} {ends} on {format_utc(account.expires_at)}. {effect}",
            advice,
            stops_work=bool(affected),
        )


def _describe_affected_work(users: list[User]) -> dict[int, list[str]]:
    """Describe what stops when the access of each user expires, by the user's id."""
    recurring = RecurringJob.objects.filter(enabled=True, run_as=None, workload_class__owner__in=users)
    classes = WorkloadClass.objects.filter(owner__in=users)
    work: dict[int, list[str]] = defaultdict(list)
    for what, rows in (
        ("Recurring jobs that stop", recurring.values_list("workload_class__owner", "name")),
        ("E-mail subscriptions that stop", _get_email_subscriptions(users)),
        ("Classes in which their scheduled jobs fail", _get_scheduled_job_classes(users)),
        ("Classes left without an active owner", classes.values_list("owner", "name")),
    ):
        for user_id, user_rows in groupby(sorted(rows), key=lambda row: row[0]):
            work[user_id].append(f"{what}: {join_truncated([name for _, name in user_rows])}.")
    return work


def _get_email_subscriptions(users: list[User]) -> list[tuple[int, str]]:
    by_mail = Subscription.objects.filter(enabled=True, channel=Channel.EMAIL).values_list(Lower("address"), "name")
    return [(user.pk, name) for address, name in by_mail for user in users if user.email.lower() == address]


def _get_scheduled_job_classes(users: list[User]) -> QuerySet[Job, tuple[int, str]]:
    due_too_late = Q(due_at__gte=F("submitter__provider_account__expires_at"))
    queued = Job.objects.queued().without_trials().filter(due_too_late, submitter__in=users)
    return queued.order_by().values_list("submitter", "workload_class__name").distinct()
