from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.configuration import fleet_status
from apps.core.management.output import ReportCommand
from apps.incidents import schemas, sections
from apps.policies import permissions


class Command(ReportCommand):
    help = "Say whether the fleet is healthy, what needs a person, and why jobs wait."
    error_defaults = {"health": None}

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", help="print it as JSON")

    def act(self, actor: User, **options: Any) -> None:
        permissions.require_role(actor)
        document = schemas.build_status_report(fleet_status.get_status())
        self.print_report(document.as_dict(), sections.format_status(document))
