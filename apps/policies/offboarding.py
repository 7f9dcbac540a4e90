"""Revoking a user's tokens and console sessions."""

from django.contrib.auth import SESSION_KEY
from django.contrib.auth.models import User
from django.contrib.sessions.models import Session
from django.db.models.functions import Now

from apps.core.auth import tokens
from apps.core.events import event_log


def end_access(actor: User | None, user: User) -> None:
    """Revoke the user's tokens and delete their sessions. The event makes web close those sessions' WebSockets.

    Call it also when access is restored, because a sign-in that was in progress may have stored a session too late.
    """
    revoked = tokens.revoke_all(actor, user)
    live = Session.objects.filter(expire_date__gt=Now())
    session_ids = [session.pk for session in live if session.get_decoded().get(SESSION_KEY) == str(user.pk)]
    Session.objects.filter(pk__in=session_ids).delete()
    if session_ids or revoked:
        event_log.record("user.access_ended", user.username, actor=actor, sessions=len(session_ids), tokens=revoked)
