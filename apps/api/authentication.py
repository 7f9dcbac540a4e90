from django.contrib.auth.models import User
from django.core.exceptions import DisallowedHost
from django.http import Http404
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.permissions import BasePermission
from rest_framework.request import Request

from apps.core.auth import tokens
from apps.core.errors import Invalid
from apps.core.models import Token
from apps.policies import permissions


class BearerAuthentication(BaseAuthentication):
    """Tokens only. The API takes no cookie, so no other site can make a browser call it."""

    def authenticate(self, request: Request) -> tuple[User, Token]:
        try:
            if request.path != "/metrics":  # Prometheus asks by web's own address, and gets no URL
                request.get_host()  # answers carry absolute URLs, and must not fail once the work is done
        except DisallowedHost:
            raise Invalid(
                "This name for the server is not in LOADLINE_PUBLIC_URL or LOADLINE_ALLOWED_HOSTS.", "Host"
            ) from None
        if "\0" in request.path:  # PostgreSQL takes no NUL, and no name has one
            raise Http404
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationFailed("Send `Authorization: Bearer TOKEN`. `loadline token USER` makes a token.")
        if token := tokens.authenticate(secret.strip()):
            return token.user, token
        raise AuthenticationFailed("The token is unknown, expired or revoked, or its user is disabled.")


class HasRole(BasePermission):
    """The floor for every request. Services judge the rest."""

    message = "This user has no role. An admin can grant one."

    def has_permission(self, request: Request, view: object) -> bool:
        return permissions.can_view(request.user)


def get_user(request: Request) -> User:
    assert isinstance(request.user, User)
    return request.user
