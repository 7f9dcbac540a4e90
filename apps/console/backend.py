"""The authentication backend. Every session stores its dotted path, so moving or renaming it signs everyone out."""

from typing import Any

from django.contrib.auth.backends import ModelBackend
from django.contrib.auth.models import User
from django.http import HttpRequest

from apps.core.auth import accounts
from apps.policies import admin_password


class People(ModelBackend):
    """Allow passwords only for local users, and sessions only for users who are not service accounts."""

    def authenticate(
        self, request: HttpRequest | None, username: str | None = None, password: str | None = None, **kwargs: Any
    ) -> User | None:
        admin_password.remove_expired()
        user = super().authenticate(request, username, password, **kwargs)
        return user if user and accounts.is_local_person(user) else None

    def get_user(self, user_id: int) -> User | None:
        people = User.objects.filter(is_active=True, service_account=None)
        return people.select_related("service_account", "provider_account").filter(pk=user_id).first()
