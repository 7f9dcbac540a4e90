from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core import tokens
from apps.core.commands import ActingCommand
from apps.core.lookup import named


class Command(ActingCommand):
    help = "Print a new API token for a user."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("user")
        parser.add_argument("--expires", type=float, metavar="DAYS", help="by default it lasts until it is revoked")

    def act(self, actor: User, **options: Any) -> None:
        user = named(User.objects.all(), options["user"], field="username")
        _, secret = tokens.issue(actor, user, days=options["expires"])
        self.stdout.write(secret)
