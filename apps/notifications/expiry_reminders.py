"""Warn of expiring access: a week before, a day before, and for a person also when it has expired.

Each warning is an event, which subscriptions receive. It is also e-mailed to the person and to the admins, who need no
subscription for that. The event log records what has been sent, so a restart repeats nothing.
"""

import logging
import time
from datetime import datetime, timedelta

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction

from apps.core.auth import accounts
from apps.core.db import advisory_locks, clock
from apps.core.events import event_log
from apps.core.models import Event
from apps.notifications import access_expiry
from apps.notifications.access_expiry import Expiry
from apps.notifications.models import Receiver, Subscription
from apps.notifications.queue import dispatch
from apps.notifications.sending import retries, smtp
from apps.notifications.sending.retries import SendResult
from apps.policies import admin_password

logger = logging.getLogger(__name__)

RETRY_MAIL_FOR = timedelta(days=1)
_MAIL_TIMEOUT_S = 10
_MAILED = "user.reminder_mailed"


def send_due_reminders() -> None:
    """Log the warnings that are due, and e-mail those that have not been e-mailed yet."""
    admin_password.remove_expired()
    now = clock.now()
    due = [expiry for expiry in access_expiry.find_expiries() if expiry.warn_from <= now]
    warnings = [(expiry, _get_or_log_warning(expiry, now)) for expiry in due]
    if not warnings or settings.MAIL_SERVER is None or _is_unused_copy():
        return
    for expiry, event in warnings:
        for user in _get_recipients(expiry) if now - event.at < RETRY_MAIL_FOR else []:
            if not _mail_once(event, user):
                return


def _is_unused_copy() -> bool:
    """Return true if the system was restored without --take-over and has no enabled subscription.

    Such a restore disables every subscription, so an enabled one shows that an admin wants this system to send.
    """
    restore = Event.objects.filter(kind="system.restored").order_by("at").last()
    return bool(restore and not restore.data["took_over"]) and not Subscription.objects.filter(enabled=True).exists()


@transaction.atomic
def _get_or_log_warning(expiry: Expiry, now: datetime) -> Event:
    """Return the event of the warning that is due now, and log it first if it is new."""
    final_from = expiry.expires_at - (expiry.expires_at - expiry.warn_from) / 7
    due_since = final_from if final_from <= now else expiry.warn_from
    logged = Event.objects.filter(kind=expiry.event, subject=expiry.subject, at__gte=due_since)
    advisory_locks.acquire("reminders")
    if not logged.exists():
        expires_at, summary, advice = expiry.expires_at.isoformat(), expiry.summary, expiry.advice
        event_log.record(expiry.event, expiry.subject, expires_at=expires_at, summary=summary, advice=advice)
        if expiry.stops_work:
            logger.warning("%s %s", summary, advice)
    return logged.latest("pk")


def _get_recipients(expiry: Expiry) -> list[User]:
    """Return the users to e-mail, one for each address."""
    admins = User.objects.filter(is_superuser=True, is_active=True).exclude(accounts.EXPIRED)
    users = [*admins.order_by("pk")] if expiry.stops_work else []
    if isinstance(expiry.record, User):
        users.append(expiry.record)
    return list({user.email: user for user in users if user.email}.values())


def _mail_once(event: Event, user: User) -> bool:
    """E-mail the warning unless that has been done. Return false if the mail server hangs, so that others can wait."""
    if Event.objects.filter(kind=_MAILED, subject=user.username, data__event=event.pk).exists():
        return True
    message = dispatch.build_delivery(Receiver(), event, event.data)
    outcome = smtp.send(message, user.email, time.monotonic() + _MAIL_TIMEOUT_S)
    if outcome.result != SendResult.DELIVERED:
        logger.warning("Could not e-mail a reminder to %s. %s", user, outcome.error)
    if outcome.result in (SendResult.DELIVERED, SendResult.REFUSED):
        with transaction.atomic():
            event_log.record(_MAILED, user.username, event=event.pk, delivered=outcome.result == SendResult.DELIVERED)
    return outcome != retries.HUNG
