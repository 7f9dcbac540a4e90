import sys
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.auth import tokens
from apps.core.db.name_lookup import get_by_name
from apps.core.management.base import ActingCommand
from apps.core.rendering.formats import format_utc


class Command(ActingCommand):
    help = "Print a new API token for a user."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("user")
        lifetime = parser.add_mutually_exclusive_group()
        lifetime.add_argument(
            "--expires", type=float, metavar="DAYS", help=f"its lifetime (for a person, {tokens.DEFAULT_DAYS})"
        )
        lifetime.add_argument(
            "--permanent", action="store_true", help="it lasts until it is revoked (the default for a service account)"
        )

    def act(self, actor: User, **options: Any) -> None:
        user = get_by_name(User.objects.all(), options["user"])
        token, secret = tokens.issue(actor, user, days=options["expires"], permanent=options["permanent"])
        # Only at a terminal: a script may capture both streams as the token.
        if token.expires_at and options["expires"] is None and sys.stderr.isatty():
            notice = f"This token expires on {format_utc(token.expires_at)}."
            self.stderr.write(f"{notice} For a program, use a service account's token.", style_func=str)
        self.stdout.write(secret)
