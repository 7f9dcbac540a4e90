"""Setting the password of a local user."""

from django.contrib.auth import password_validation
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import transaction

from apps.core.auth import accounts
from apps.core.errors import ErrorDetail, Invalid
from apps.core.models import TemporaryPassword
from apps.policies import audit, permissions

_MAX_LENGTH = 1000


def require_settable(actor: User, user: User) -> None:
    allowed = permissions.is_admin(actor) or (actor == user and actor.is_active)
    permissions.require(allowed, "Only an admin sets another user's password.")
    accounts.require_person(actor, "set a password")
    if accounts.is_service_account(user):
        raise Invalid(f"{user} is a service account, which has no password. `loadline token {user}` makes a token.")
    if accounts.get_provider_account(user):
        raise Invalid(f"{user} signs in through the provider, and has no password here.")


@transaction.atomic
def set_password(actor: User, user: User, password: str) -> None:
    """Set the password, which ends the user's console sessions. Their tokens stay valid."""
    require_settable(actor, user)
    if len(password) > _MAX_LENGTH or not password.isprintable():
        raise Invalid(f"Must be at most {_MAX_LENGTH} printable characters.", "password")
    try:
        password_validation.validate_password(password, user)
    except ValidationError as error:
        raise Invalid.of([ErrorDetail(("password",), message) for message in error.messages]) from None
    # Delete this before saving the user: expiry locks the two rows in the same order.
    if TemporaryPassword.objects.filter(user=user).delete()[0] and user.check_password(password):
        raise Invalid("This is the generated password, which may have been logged. Choose another.", "password")
    user.set_password(password)
    user.save(update_fields=["password"])
    audit.log("user.password_set", user, actor)
