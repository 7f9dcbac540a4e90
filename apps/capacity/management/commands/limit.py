from dataclasses import fields
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.capacity import schemas
from apps.capacity.limits import services as limit_services
from apps.capacity.limits import staleness
from apps.capacity.limits.services import LimitSettings
from apps.capacity.models import LimitRequest
from apps.capacity.reports import terminal
from apps.core.approval_requests import RequestState
from apps.core.db.name_lookup import get_by_name
from apps.core.management.output import ReportCommand, add_subcommand, get_by_id
from apps.core.rendering.terminal import line
from apps.fleet.models import MarginAction
from apps.policies import permissions
from apps.policies.models import WorkloadClass


class Command(ReportCommand):
    help = "List limits, request one on a measurement, decide on a request, or lower a limit."

    def add_arguments(self, parser: CommandParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        add_subcommand(actions, "list", "the limits in force, and the requests that wait for approval")

        requesting = add_subcommand(actions, "request", "ask for a limit; what is left out is as recommended")
        requesting.add_argument("id", type=int, metavar="MEASUREMENT")
        approving = add_subcommand(actions, "approve", "put a requested limit in force")
        rejecting = add_subcommand(actions, "reject", "turn a request down")
        for action in (approving, rejecting, add_subcommand(actions, "withdraw", "take your own request back")):
            action.add_argument("id", type=int, metavar="REQUEST")
        approving.add_argument("--comment", default="", help="for the record")
        rejecting.add_argument("--comment", default="", help="why, for the requester; it is required")
        lowering = add_subcommand(actions, "lower", "cap every limit of a class at once, with no approval")
        lowering.add_argument("name", metavar="CLASS")

        for action in (requesting, lowering):
            action.add_argument("--per-host", type=int, metavar="N", help="jobs at once on one host")
            action.add_argument("--per-group", type=int, metavar="N", help="jobs at once in one browser")
            action.add_argument("--reason", default="", help="why, for the record")
        lowering.add_argument("--ceiling", type=int, metavar="N", help="jobs at once in the whole fleet")
        requesting.add_argument(
            "--emergency-memory",
            type=float,
            metavar="SHARE",
            help="the margin is lost when less than this share of memory is available, as in 0.15",
        )
        requesting.add_argument("--on-margin-lost", choices=MarginAction.values, help="what happens then")

    def act(self, actor: User, **options: Any) -> None:
        permissions.require_role(actor)
        match options["action"]:
            case "list":
                self._list()
            case "lower":
                workload_class = get_by_name(WorkloadClass.objects.all(), options["name"])
                caps = {name: options[name] for name in ("per_host", "per_group", "ceiling", "reason")}
                limits = limit_services.lower_limits(actor, workload_class, **caps)
                rows = [schemas.serialize_limit(limit) for limit in limits]
                self.print_report({"results": rows}, (part for row in rows for part in terminal.render_limit(row)))
            case "request":
                measurement = get_by_id(schemas.get_measurements(), options["id"])
                overrides = {field.name: options[field.name] for field in fields(LimitSettings)}
                settings = limit_services.build_settings(measurement, **overrides)
                request = limit_services.request_limit(actor, measurement, settings, options["reason"])
                self._print_request(actor, request)
            case action:
                request = get_by_id(schemas.get_limit_requests(), options["id"])
                if action == "withdraw":
                    limit_services.withdraw(actor, request)
                else:
                    decide = limit_services.approve if action == "approve" else limit_services.reject
                    decide(actor, request, options["comment"])
                self._print_request(actor, request)

    def _list(self) -> None:
        staleness.update_staleness()  # the periodic task does this only while a host is running
        rows = schemas.get_limits().filter(ended_at=None).order_by("workload_class__name", "pk")
        limits = [schemas.serialize_limit(limit) for limit in rows]
        pending = schemas.get_limit_requests().filter(state=RequestState.PENDING).order_by("pk")
        waiting = [schemas.serialize_request(request) for request in pending]
        parts = [part for limit in limits for part in (*terminal.render_limit(limit), line())]
        parts += [part for request in waiting for part in (*terminal.render_request(request), line())]
        others = WorkloadClass.objects.exclude(name__in={limit["class"] for limit in limits}).order_by("name")
        if provisional := list(others.values_list("name", flat=True)):
            parts.append(line(f"At each host's provisional limit: {', '.join(provisional)}."))
        self.print_report({"limits": limits, "requests": waiting, "provisional": provisional}, parts)

    def _print_request(self, actor: User, request: LimitRequest) -> None:
        document = schemas.serialize_request(request)
        parts = list(terminal.render_request(document))
        if request.state == RequestState.PENDING:
            command = f"loadline limit approve {request.pk}"
            if limit_services.find_approval_obstacle(actor, request):
                others = permissions.get_approvers(request.measurement.workload_class).exclude(pk=actor.pk)[:5]
                parts.append(line(f"Next, one of {', '.join(map(str, others))}: {command} --as USER"))
            else:
                parts.append(line(f"Next: {command}"))
        elif request.state == RequestState.APPROVED:
            parts.append(line("The limit is in force."))
        self.print_report(document, parts)
