"""Ending all that lets a user in."""

from django.contrib.auth import SESSION_KEY
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.db.models.functions import Now

from apps.core.auth import tokens
from apps.core.events import event_log


def end_access(actor: User | None, user: User) -> None:
    """For good. The event makes web close the sockets of those sessions.

    Call it also when access returns: a sign-in that was under way may have stored its session after the end.
    """
    revoked = tokens.revoke_all(actor, user)
    live = Session.objects.filter(expire_date__gt=Now())
    own = [it.pk for it in live if it.get_decoded().get(SESSION_KEY) == str(user.pk)]
    Session.objects.filter(pk__in=own).delete()
    if own or revoked:
        event_log.record("user.access_ended", user.username, actor=actor, sessions=len(own), tokens=revoked)
