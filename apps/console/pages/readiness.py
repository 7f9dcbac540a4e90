"""The readiness checklist, with a link to each fix. On a new system it guides the first steps."""

from dataclasses import dataclass
from typing import NamedTuple

from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from apps.configuration.readiness import checklist, policy_checks
from apps.configuration.readiness.findings import CheckStatus, Finding, Fix, FixRole
from apps.console.components import cells
from apps.console.components.rendering import get_user, render
from apps.core.rendering.sections import Button
from apps.policies.models import WorkloadClass


class OfferedFix(NamedTuple):
    """A fix, with its button if the user may apply it in the console."""

    fix: Fix
    button: Button | None
    is_theirs: bool


class FindingRow(NamedTuple):
    of: str
    status: str
    message: str
    ways: list[OfferedFix]


@dataclass
class _RowBuilder:
    user: User

    def __post_init__(self) -> None:
        self._may: dict[tuple[FixRole, bool], bool] = {}

    def _may_fix(self, who: FixRole, workload_class: WorkloadClass | None) -> bool:
        # Apart from ownership, permissions are the same for every class, so one check covers all classes.
        key = who, workload_class is not None and workload_class.owner_id == self.user.pk
        if key not in self._may:
            self._may[key] = who.includes(self.user, workload_class)
        return self._may[key]

    def offer_fix(self, finding: Finding, fix: Fix, style: str = "") -> OfferedFix:
        is_theirs = self._may_fix(fix.who, finding.workload_class)
        if fix.target is None or not is_theirs:
            return OfferedFix(fix, None, is_theirs)
        url = (
            cells.url(fix.target, fix.action)
            if isinstance(fix.target, type)
            else cells.object_url(fix.target, fix.action)
        )
        back = {"next": reverse("admin:readiness")} if fix.action == "edit" else {}
        if query := {**fix.initial, **back}:
            url = cells.with_query(url, query)
        return OfferedFix(fix, Button(fix.what, url, posts=fix.action == "keep_boundary", style=style), is_theirs)

    def build_row(self, finding: Finding, *, is_next: bool = False) -> FindingRow:
        ways = [
            self.offer_fix(finding, fix, "primary" if is_next and not index else "")
            for index, fix in enumerate(finding.fixes)
        ]
        of = cells.link(finding.workload_class) if finding.workload_class else ""
        return FindingRow(of, cells.state(finding.status), finding.message, ways)


def readiness_view(request: HttpRequest) -> HttpResponse:
    found, reader = checklist.build_checklist(), _RowBuilder(get_user(request))
    order, step = list(CheckStatus), found.next_step
    items = [
        (
            item,
            [reader.build_row(found) for found in sorted(item.findings, key=lambda found: order.index(found.status))],
        )
        for item in found.items
    ]
    return render(
        request,
        "readiness",
        "Readiness",
        checklist=found,
        items=items,
        step=step,
        next_line=step and reader.build_row(step.finding, is_next=True),
        watches=checklist.WATCHED_EVENT_TYPES,
    )


def keep_boundary_view(request: HttpRequest, workload_class: WorkloadClass) -> HttpResponse:
    policy_checks.keep_boundary(get_user(request), workload_class)
    return redirect("admin:readiness")
