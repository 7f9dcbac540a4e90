from collections.abc import Iterator
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser
from rich.text import Text

from apps.configuration.readiness import checklist, policy_checks
from apps.configuration.readiness.findings import CheckStatus
from apps.core.db.name_lookup import get_by_name
from apps.core.management.output import ReportCommand
from apps.core.rendering.terminal import fact, line
from apps.policies import permissions
from apps.policies.models import WorkloadClass

_STYLES = {CheckStatus.DONE: "green", CheckStatus.TO_DO: "bold yellow", CheckStatus.WAITING: "dim"}


def _format_checklist(result: checklist.ReadinessChecklist) -> Iterator[Text]:
    for item in result.items:
        yield line(f"{item.status.label:<9}", _STYLES[item.status]) + line(item.check.title, "bold")
        if item.status != CheckStatus.DONE:
            yield line(f"{'':9}{item.check.why}", "dim")
        for finding in item.findings:
            if finding.status != CheckStatus.DONE:
                prefix = f"{finding.workload_class}: " if finding.workload_class else ""
                yield line(f"{'':9}{prefix}{finding.message}")
                yield from (line(f"{'':11}{fix.what}: {fix.how}") for fix in finding.fixes)
    yield line()
    if result.left_out:
        yield line(result.left_out, "dim")
    yield line(f"{result.done} of {len(result.items)} done.", "bold")
    if step := result.next_step:
        yield fact("Next", f"{step}: {step.fix.how}")


class Command(ReportCommand):
    help = "Check whether the system is fit for production, and say what to do next."
    error_defaults = {"ready": None}

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--json", action="store_true", help="print it as JSON")
        parser.add_argument("--keep-boundary", metavar="CLASS", help="record that this class's default is a choice")

    def act(self, actor: User, **options: Any) -> None:
        permissions.require_role(actor)
        if (name := options["keep_boundary"]) is not None:
            policy_checks.keep_boundary(actor, get_by_name(WorkloadClass.objects.all(), name, "--keep-boundary"))
        result = checklist.build_checklist()
        self.print_report(checklist.to_dict(result), _format_checklist(result))
