from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.configuration.management.base import prompt_new_password
from apps.core.db.name_lookup import get_by_name
from apps.core.management.base import ActingCommand
from apps.policies import passwords


class Command(ActingCommand):
    help = "Set a local person's password. It is asked for, or read from standard input."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("user")

    def act(self, actor: User, **options: Any) -> None:
        user = get_by_name(User.objects.all(), options["user"])
        passwords.require_settable(actor, user)
        passwords.set_password(actor, user, prompt_new_password(user))
        self.stdout.write(f"Set the password of {user}.")
