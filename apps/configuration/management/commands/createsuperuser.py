from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser
from django.db import transaction

from apps.configuration.entries.registry import ENTRY_KINDS
from apps.configuration.management.base import prompt_new_password
from apps.core.management.base import ActingCommand
from apps.policies import grants, passwords


class Command(ActingCommand):
    help = "Add a local admin. The password is asked for, or read from standard input."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("user")
        parser.add_argument("--email", default="")

    def act(self, actor: User, **options: Any) -> None:
        password = prompt_new_password(options["user"])  # prompt first, so that the policy lock is not held meanwhile
        entry = {"name": options["user"], "email": options["email"], "roles": [grants.ADMIN]}
        with transaction.atomic():
            user = ENTRY_KINDS["users"].create(actor, entry)
            passwords.set_password(actor, user, password)
        self.stdout.write(f"Added the admin {user}.")
