"""`loadline incident`: list, show, export, open, annotate, review and authorise incidents."""

from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.management.output import ReportCommand, add_subcommand, get_by_id
from apps.core.rendering.terminal import line
from apps.incidents import markdown_export
from apps.incidents import schemas as incident_schemas
from apps.incidents import sections as incident_sections
from apps.incidents import services as incident_services
from apps.incidents.models import Incident
from apps.policies import permissions

_LIST_LIMIT = 50


class Command(ReportCommand):
    help = "List incidents, show or export one's story, open one, add a note, review or authorise a recovery."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", dest="as_json", action="store_true", help="print it as JSON")
        actions = parser.add_subparsers(dest="action")
        parser.set_defaults(json=False)
        listing = add_subcommand(actions, "list", "those that are open; this is the default")
        listing.add_argument("--all", action="store_true", help=f"the latest {_LIST_LIMIT}, closed ones too")
        opening = add_subcommand(actions, "open", "stop the admission of a class or a host, until it is reviewed")
        scope = opening.add_mutually_exclusive_group(required=True)
        scope.add_argument("--class", metavar="NAME")
        scope.add_argument("--host", metavar="NAME")
        opening.add_argument("--reason", required=True, help="what is wrong")
        single_actions = {
            name: add_subcommand(actions, name, summary)
            for name, summary in {
                "show": "its timeline, and what it needs",
                "export": "print it as Markdown",
                "note": "add to its timeline",
                "review": "let what is held begin its recovery",
                "authorise": "restore the normal limit, and close it",
            }.items()
        }
        for action in single_actions.values():
            action.add_argument("id", type=int, metavar="INCIDENT")
        single_actions["note"].add_argument("text", metavar="TEXT")
        single_actions["review"].add_argument("--reason", required=True, help="what you found")
        single_actions["authorise"].add_argument("--comment", default="", help="for the record")

    def handle(self, *args: Any, **options: Any) -> None:
        super().handle(*args, **options | {"json": options["json"] or options["as_json"]})

    def act(self, actor: User, **options: Any) -> None:
        permissions.require_role(actor)
        if (action := options["action"]) in (None, "list"):
            self._list(is_all=options.get("all", False))
            return
        if action == "open":
            row = incident_services.declare(
                actor, incident_services.get_scope_by_name(options["class"], options["host"]), options["reason"]
            )
        else:
            row = get_by_id(incident_schemas.get_incidents(), options["id"])
        match action:
            case "note":
                incident_services.add_note(actor, row, options["text"])
            case "review":
                incident_services.review(actor, row, options["reason"])
            case "authorise":
                incident_services.authorise(actor, row, options["comment"])
        self._show(row, action)

    def _list(self, *, is_all: bool) -> None:
        rows = incident_schemas.get_incidents().order_by("-pk")
        reports = [
            incident_schemas.build_incident_report(row)
            for row in (rows[:_LIST_LIMIT] if is_all else rows.filter(closed_at=None))
        ]
        nothing = line("There has been no incident." if is_all else "No incident is open.")
        self.print_report(
            {"results": [report.as_dict() for report in reports]},
            incident_sections.format_incidents(reports) if reports else [nothing],
        )

    def _show(self, row: Incident, action: str) -> None:
        if action == "export" and self.as_json:
            self.print_report({"id": row.pk, "markdown": markdown_export.render_incident(row)}, [])
        elif action == "export":
            self.stdout.write(markdown_export.render_incident(row))
        else:
            story = incident_schemas.build_incident_detail(row)
            self.print_report(
                story.as_dict(),
                incident_sections.format_incident_detail(row, story)
                if action == "show"
                else incident_sections.format_incidents([story]),
            )
