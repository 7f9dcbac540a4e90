"""The readiness checklist, with a link to each fix. On a new system it guides the first steps."""

from collections.abc import Callable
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
    is_allowed: bool


class FindingRow(NamedTuple):
    class_link: str
    status: str
    message: str
    fixes: list[OfferedFix]


class _RowBuilder:
    def __init__(self, user: User) -> None:
        self.user = user
        self._allowed: dict[tuple[FixRole, bool], bool] = {}

    def _may_fix(self, who: FixRole, workload_class: WorkloadClass | None) -> bool:
        # Apart from ownership, permissions are the same for every class, so one check covers all classes.
        key = who, workload_class is not None and workload_class.owner_id == self.user.pk
        if key not in self._allowed:
            self._allowed[key] = who.includes(self.user, workload_class)
        return self._allowed[key]

    def offer_fix(self, finding: Finding, fix: Fix, style: str = "") -> OfferedFix:
        is_allowed = self._may_fix(fix.who, finding.workload_class)
        if fix.target is None or not is_allowed:
            return OfferedFix(fix, None, is_allowed)
        get_url: Callable[..., str] = cells.url if isinstance(fix.target, type) else cells.object_url
        url = get_url(fix.target, fix.action)
        back = {"next": reverse("admin:readiness")} if fix.action == "edit" else {}
        if query := {**fix.initial, **back}:
            url = cells.with_query(url, query)
        return OfferedFix(fix, Button(fix.what, url, posts=fix.action == "keep_boundary", style=style), is_allowed)

    def build_row(self, finding: Finding, *, is_next: bool = False) -> FindingRow:
        fixes = [
            self.offer_fix(finding, fix, "primary" if is_next and not index else "")
            for index, fix in enumerate(finding.fixes)
        ]
        class_link = cells.link(finding.workload_class) if finding.workload_class else ""
        return FindingRow(class_link, cells.state(finding.status), finding.message, fixes)


def readiness_view(request: HttpRequest) -> HttpResponse:
    result, builder = checklist.build_checklist(), _RowBuilder(get_user(request))
    order, step = list(CheckStatus), result.next_step
    items = []
    for item in result.items:
        findings = sorted(item.findings, key=lambda finding: order.index(finding.status))
        items.append((item, list(map(builder.build_row, findings))))
    return render(
        request,
        "readiness",
        "Readiness",
        checklist=result,
        items=items,
        step=step,
        next_row=step and builder.build_row(step.finding, is_next=True),
        watches=checklist.WATCHED_EVENT_TYPES,
    )


def keep_boundary_view(request: HttpRequest, workload_class: WorkloadClass) -> HttpResponse:
    policy_checks.keep_boundary(get_user(request), workload_class)
    return redirect("admin:readiness")
