"""The checklist of readiness, with a link to each fix. On a new system it is the guided first run."""

from dataclasses import dataclass
from typing import NamedTuple

from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse

from apps.configuration.readiness import checklist, policy
from apps.configuration.readiness.findings import Finding, Fix, Status, Who
from apps.console import cells
from apps.console.rendering import actor, render
from apps.console.sections import Button
from apps.policies.models import WorkloadClass


class Way(NamedTuple):
    """A fix as one person is offered it."""

    fix: Fix
    button: Button | None
    is_theirs: bool


class Line(NamedTuple):
    of: str
    status: str
    message: str
    ways: list[Way]


@dataclass
class _Reader:
    user: User

    def __post_init__(self) -> None:
        self._may: dict[tuple[Who, bool], bool] = {}

    def _includes(self, who: Who, workload_class: WorkloadClass | None) -> bool:
        # Other rights than the owner's hold for every class, so one question answers for all.
        key = who, workload_class is not None and workload_class.owner_id == self.user.pk
        if key not in self._may:
            self._may[key] = who.includes(self.user, workload_class)
        return self._may[key]

    def way(self, finding: Finding, fix: Fix, style: str = "") -> Way:
        is_theirs = self._includes(fix.who, finding.workload_class)
        if fix.on is None or not is_theirs:
            return Way(fix, None, is_theirs)
        address = cells.url(fix.on, fix.action) if isinstance(fix.on, type) else cells.url_of(fix.on, fix.action)
        back = {"next": reverse("admin:readiness")} if fix.action == "edit" else {}
        if query := {**fix.given, **back}:
            address = cells.asking(address, query)
        return Way(fix, Button(fix.what, address, posts=fix.action == "keep_boundary", style=style), is_theirs)

    def line(self, finding: Finding, *, is_next: bool = False) -> Line:
        ways = [self.way(finding, it, "primary" if is_next and not at else "") for at, it in enumerate(finding.fixes)]
        of = cells.link(finding.workload_class) if finding.workload_class else ""
        return Line(of, cells.state(finding.status), finding.message, ways)


def show(request: HttpRequest) -> HttpResponse:
    found, reader = checklist.check(), _Reader(actor(request))
    order, step = list(Status), found.next_step
    items = [
        (it, [reader.line(found) for found in sorted(it.findings, key=lambda found: order.index(found.status))])
        for it in found.items
    ]
    return render(
        request,
        "readiness",
        "Readiness",
        checklist=found,
        items=items,
        step=step,
        next_line=step and reader.line(step.finding, is_next=True),
        watches=checklist.WATCHES,
    )


def keep_boundary(request: HttpRequest, workload_class: WorkloadClass) -> HttpResponse:
    policy.keep_boundary(actor(request), workload_class)
    return redirect("admin:readiness")
