from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.db.name_lookup import get_by_name
from apps.core.management.output import ReportCommand
from apps.incidents import schemas, sections
from apps.incidents.diagnosis.selectors import get_diagnosis
from apps.policies import permissions
from apps.policies.models import WorkloadClass


class Command(ReportCommand):
    help = "Say where the time of a class's backlog goes, and whether more hosts would help."
    error_defaults = {"cause": None}

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name", metavar="CLASS")
        parser.add_argument("--json", action="store_true", help="print it as JSON")

    def act(self, actor: User, **options: Any) -> None:
        permissions.require_role(actor)
        workload_class = get_by_name(WorkloadClass.objects.all(), options["name"])
        document = schemas.Why.model_validate(get_diagnosis(workload_class))
        self.print_report(document.as_dict(), sections.format_diagnosis(document))
