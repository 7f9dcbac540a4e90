from pathlib import Path
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.capacity import schemas
from apps.capacity.management.base import MeasurementCommand
from apps.capacity.measurement import services as measurement_services
from apps.capacity.reports import terminal
from apps.core.db.name_lookup import get_by_name
from apps.core.management.output import add_subcommand, get_by_id
from apps.core.rendering.terminal import line
from apps.policies import permissions
from apps.policies.models import WorkloadClass

_MAX_LISTED = 50


class Command(MeasurementCommand):
    help = "List measurements, or show, export or cancel one."

    def add_arguments(self, parser: CommandParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        listing = add_subcommand(actions, "list", f"the newest {_MAX_LISTED}")
        listing.add_argument("name", nargs="?", metavar="CLASS", help="only those of this class")
        showing = add_subcommand(actions, "show", "its report")
        showing.add_argument("--html", type=Path, metavar="FILE", help="also save it as one HTML file")
        for action in (showing, add_subcommand(actions, "cancel", "stop it, and return its host to service")):
            action.add_argument("id", type=int, metavar="MEASUREMENT")

    def act(self, actor: User, **options: Any) -> None:
        permissions.require_role(actor)
        rows = schemas.get_measurements()
        if options["action"] == "list":
            if options["name"] is not None:
                rows = rows.filter(workload_class=get_by_name(WorkloadClass.objects.all(), options["name"]))
            summaries = [schemas.serialize_summary(row) for row in rows.defer("document").order_by("-pk")[:_MAX_LISTED]]
            self.print_report({"results": summaries}, terminal.render_measurement_list(summaries))
        elif options["action"] == "show":
            self.print_measurement(get_by_id(rows, options["id"]), options["html"])
        else:
            measurement_services.cancel(actor, measurement := get_by_id(rows, options["id"]))
            self.print_report(schemas.serialize_measurement(measurement), [line(f"{measurement} is cancelled.")])
