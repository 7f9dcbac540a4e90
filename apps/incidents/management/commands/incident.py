from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.management.output import ReportCommand, add_subcommand, get_by_id
from apps.core.rendering.terminal import line
from apps.incidents import schemas, sections, services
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
        show = add_subcommand(actions, "show", "its timeline, and what it needs")
        export = add_subcommand(actions, "export", "print it as Markdown")
        note = add_subcommand(actions, "note", "add to its timeline")
        review = add_subcommand(actions, "review", "let what is held begin its recovery")
        authorise = add_subcommand(actions, "authorise", "restore the normal limit, and close it")
        for action in (show, export, note, review, authorise):
            action.add_argument("id", type=int, metavar="INCIDENT")
        note.add_argument("text", metavar="TEXT")
        review.add_argument("--reason", required=True, help="what you found")
        authorise.add_argument("--comment", default="", help="for the record")

    def handle(self, *args: Any, **options: Any) -> None:
        super().handle(*args, **options | {"json": options["json"] or options["as_json"]})

    def act(self, actor: User, **options: Any) -> None:
        permissions.require_role(actor)
        if (action := options["action"]) in (None, "list"):
            self._list(is_all=options.get("all", False))
            return
        if action == "open":
            scope = services.get_scope_by_name(options["class"], options["host"])
            row = services.declare(actor, scope, options["reason"])
        else:
            row = get_by_id(schemas.get_incidents(), options["id"])
        match action:
            case "note":
                services.add_note(actor, row, options["text"])
            case "review":
                services.review(actor, row, options["reason"])
            case "authorise":
                services.authorise(actor, row, options["comment"])
        self._show(row, action)

    def _list(self, *, is_all: bool) -> None:
        rows = schemas.get_incidents().order_by("-pk")
        listed = rows[:_LIST_LIMIT] if is_all else rows.filter(closed_at=None)
        reports = [schemas.build_incident_report(row) for row in listed]
        nothing = line("There has been no incident." if is_all else "No incident is open.")
        output = sections.format_incidents(reports) if reports else [nothing]
        self.print_report({"results": [report.as_dict() for report in reports]}, output)

    def _show(self, row: Incident, action: str) -> None:
        if action == "export" and self.as_json:
            self.print_report({"id": row.pk, "markdown": sections.export_markdown(row)}, [])
        elif action == "export":
            self.stdout.write(sections.export_markdown(row))
        elif self.as_json:
            self.print_report(schemas.build_incident_detail(row).as_dict(), [])
        elif action == "show":
            self.print_report({}, sections.format_incident_detail(row))
        else:
            self.print_report({}, sections.format_incidents([schemas.build_incident_report(row)]))
