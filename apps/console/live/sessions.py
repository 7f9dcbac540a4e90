"""Find the user of a WebSocket's session, and check that they still have access."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from django.conf import settings
from django.contrib import auth
from django.contrib.auth.models import User
from django.contrib.sessions.backends.db import SessionStore
from django.contrib.sessions.models import Session
from django.db.models.functions import Now
from django.http import HttpRequest

from apps.policies import permissions


class SessionLogin(NamedTuple):
    session_key: str
    user_id: int
    password: str
    """The password hash that the session was verified against. A new password ends the session."""


class AccessCheck(NamedTuple):
    user: User
    checked_at: datetime
    """By the database's clock, like the times on a page."""


def get_login(request: HttpRequest) -> SessionLogin | None:
    request.session = SessionStore(request.COOKIES.get(settings.SESSION_COOKIE_NAME))
    user, key = auth.get_user(request), request.session.session_key
    return SessionLogin(key, user.pk, user.password) if key and isinstance(user, User) else None


def check_access(logins: Collection[SessionLogin]) -> dict[SessionLogin, AccessCheck]:
    """Return the logins that still have access. This runs every few seconds, so it checks all pages together."""
    sessions = Session.objects.filter(pk__in={login.session_key for login in logins}, expire_date__gt=Now())
    checked_at = dict(sessions.values_list("pk", Now()))
    users = User.objects.select_related("service_account", "provider_account")
    users = users.filter(pk__in={login.user_id for login in logins})
    allowed = {(user.pk, user.password): user for user in users if permissions.can_view(user)}
    return {
        login: AccessCheck(user, checked_at[login.session_key])
        for login in logins
        if login.session_key in checked_at and (user := allowed.get((login.user_id, login.password)))
    }
