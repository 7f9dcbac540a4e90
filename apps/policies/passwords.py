from django.contrib.auth import password_validation
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db import transaction

from apps.core.errors import Fault, Invalid
from apps.policies import access, audit

_LONGEST = 1000


@transaction.atomic
def set_password(actor: User, user: User, password: str) -> None:
    """Ends the user's logins to the console. Tokens stay."""
    allowed = access.is_admin(actor) or (actor == user and actor.is_active)
    access.require(allowed, "Only an admin sets another user's password.")
    if len(password) > _LONGEST or not password.isprintable():
        raise Invalid(f"Must be at most {_LONGEST} printable characters.", "password")
    try:
        password_validation.validate_password(password, user)
    except ValidationError as error:
        raise Invalid.of([Fault(("password",), message) for message in error.messages]) from None
    user.set_password(password)
    user.save(update_fields=["password"])
    audit.log("user.password_set", user, actor)
