import json
import time
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.capacity import measurements
from apps.core.commands import ActingCommand
from apps.core.lookup import named
from apps.policies.models import WorkloadClass


class Command(ActingCommand):
    help = "Measure how many of a class's jobs a host can run at once."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("name", metavar="CLASS")
        parser.add_argument("--quick", action="store_true")
        parser.add_argument("--yes", action="store_true")
        parser.add_argument("--json", action="store_true")

    def act(self, actor: User, **options: Any) -> None:
        asked = measurements.Asked(named(WorkloadClass.objects.all(), options["name"]), options["quick"])
        measurement = measurements.start(actor, asked, confirmed=options["yes"])
        while not measurement.has_ended:
            time.sleep(0.5)
            measurement.refresh_from_db()
        head: dict[str, Any] = {"id": measurement.pk, "state": measurement.state, "progress": measurement.progress}
        self.stdout.write(
            json.dumps(head | {"recommended_limit": measurement.recommended_limit} | measurement.document)
        )
