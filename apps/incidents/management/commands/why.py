from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.lookup import get_by_name
from apps.core.management.showing import ReportCommand
from apps.incidents import diagnosis, report, terminal
from apps.policies import access
from apps.policies.models import WorkloadClass


class Command(ReportCommand):
    help = "Say where the time of a class's backlog goes, and whether more hosts would help."
    error_defaults = {"cause": None}

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name", metavar="CLASS")
        parser.add_argument("--json", action="store_true", help="print it as JSON")

    def act(self, actor: User, **options: Any) -> None:
        access.require_role(actor)
        document = report.build_diagnosis_report(
            diagnosis.get_diagnosis(get_by_name(WorkloadClass.objects.all(), options["name"]))
        )
        self.print_report(document.as_dict(), terminal.format_diagnosis(document))
