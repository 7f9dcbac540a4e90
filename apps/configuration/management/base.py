"""The password prompt that `changepassword` and `createsuperuser` share."""

import getpass
import sys

from django.contrib.auth.models import User

from apps.core.errors import Invalid


def prompt_new_password(user: User | str) -> str:
    """Prompt for the password twice at a terminal, or else read the first line of standard input."""
    if not sys.stdin.isatty():
        return sys.stdin.readline().rstrip("\r\n")
    try:
        password, again = (getpass.getpass(prompt) for prompt in (f"New password for {user}: ", "Again: "))
    except EOFError:
        raise Invalid("No password was given.") from None
    if password != again:
        raise Invalid("The two passwords differ. Nothing has changed.")
    return password
