"""Bearer token authentication, and the permission that every API request needs."""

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
    """Authenticate by token only. The API accepts no cookies, so it is not open to cross-site requests."""

    def authenticate(self, request: Request) -> tuple[User, Token]:
        try:
            if request.path != "/metrics":  # Prometheus scrapes by IP address, and the response has no URLs
                request.get_host()  # responses contain absolute URLs, so fail now and not after the work is done
        except DisallowedHost:
            raise Invalid(
                "This name for the server is not in LOADLINE_PUBLIC_URL or LOADLINE_ALLOWED_HOSTS.", "Host"
            ) from None
        if "\0" in request.path:  # PostgreSQL rejects NUL, and no name contains one
            raise Http404
        scheme, _, secret = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise AuthenticationFailed("Send `Authorization: Bearer TOKEN`. `loadline token USER` makes a token.")
        if token := tokens.authenticate(secret.strip()):
            return token.user, token
        raise AuthenticationFailed("The token is unknown, expired or revoked, or its user is disabled.")


class HasRole(BasePermission):
    """Require the user to have any role. The services check the specific permissions."""

    message = "This user has no role. An admin can grant one."

    def has_permission(self, request: Request, view: object) -> bool:
        return permissions.can_view(request.user)
