"""The base class of management commands that act as a user."""

from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import BaseCommand, CommandParser

from apps.core.auth import accounts
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Forbidden


def get_acting_user(name: str) -> User:
    """Return the user that `--as` names, or refuse one who is disabled or whose access has expired."""
    user = get_by_name(User.objects.filter(is_active=True), name, "--as")
    if accounts.has_expired(user):
        raise Forbidden(accounts.expired_message(user), "--as")
    return user


class ActingCommand(BaseCommand):
    requires_system_checks: list[str] = []

    def create_parser(self, prog_name: str, subcommand: str, **kwargs: Any) -> CommandParser:
        self.suppressed_base_arguments = {
            *("--version", "--verbosity", "--settings", "--pythonpath", "--traceback", "--no-color", "--force-color")
        }
        parser = super().create_parser(prog_name, subcommand, **kwargs)
        parser.add_argument("--as", dest="actor", default="admin", metavar="USER", help="act as this user (admin)")
        return parser

    def handle(self, *args: Any, actor: str, **options: Any) -> None:
        self.act(get_acting_user(actor), **options)

    def act(self, actor: User, **options: Any) -> None:
        raise NotImplementedError
