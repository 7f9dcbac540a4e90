"""Who is behind a socket, and whether they still have access."""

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
    """The hash that the session was checked against. Another one ends it."""


class AccessCheck(NamedTuple):
    user: User
    """With its grants prefetched."""
    at: datetime
    """By the database's clock, as are the times on a page."""


def get_login(request: HttpRequest) -> SessionLogin | None:
    request.session = SessionStore(request.COOKIES.get(settings.SESSION_COOKIE_NAME))
    user, key = auth.get_user(request), request.session.session_key
    return SessionLogin(key, user.pk, user.password) if key and isinstance(user, User) else None


def check_access(logins: Collection[SessionLogin]) -> dict[SessionLogin, AccessCheck]:
    """Of those that have access. They are read together, since every open page is checked every few seconds."""
    sessions = Session.objects.filter(pk__in={login.session_key for login in logins}, expire_date__gt=Now())
    seen_at = dict(sessions.values_list("pk", Now()))
    users = User.objects.filter(pk__in={login.user_id for login in logins}).prefetch_related("grants")
    allowed = {(user.pk, user.password): user for user in users if permissions.can_view(user)}
    return {
        login: AccessCheck(user, seen_at[login.session_key])
        for login in logins
        if login.session_key in seen_at and (user := allowed.get((login.user_id, login.password)))
    }
