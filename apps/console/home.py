"""The first page: what waits for a person, the hosts, the queue and the latest jobs."""

from collections.abc import Iterator

from django.contrib.postgres.expressions import ArraySubquery
from django.db.models import Func, IntegerField, OuterRef, Q, Subquery
from django.http import HttpRequest, HttpResponse

from apps.capacity.models import LimitRequest
from apps.console import cells
from apps.console.pages import limits, releases
from apps.console.pages.base import page_of
from apps.console.rendering import render
from apps.console.sections import Banner, Button, Row, Section, Table
from apps.core.approving import RequestState
from apps.core.states import Colour
from apps.fleet import readiness
from apps.fleet.models import Host, Limit
from apps.jobs.models import Job, JobState
from apps.policies.models import ClassRoute

_LATEST = 10
_MOST_COUNTED = 5000
_WATCHES = "job host group lease class measurement limit_request release comparison canary"


def _queue() -> Table:
    # By class and region, in the order of the queue's index, so that a deep queue is never read to its end.
    queued = Job.objects.filter(
        state=JobState.QUEUED, workload_class=OuterRef("workload_class"), region=OuterRef("region")
    ).order_by("queued_at")
    counted = ArraySubquery(queued.values("queued_at")[: _MOST_COUNTED + 1])
    lines = ClassRoute.objects.select_related("workload_class", "region").annotate(
        depth=Func(counted, function="cardinality", output_field=IntegerField()),
        since=Subquery(queued.values("created_at")[:1]),
    )
    rows = []
    for line in lines.defer("workload_class__representative").order_by("workload_class__name", "position"):
        if line.depth:
            depth = line.depth if line.depth <= _MOST_COUNTED else f"over {_MOST_COUNTED}"
            where = [cells.link(line.workload_class), cells.link(line.region)]
            rows.append(Row(line.pk, [*where, depth, line.workload_class.queue_max_jobs, cells.moment(line.since)]))
    buttons = [Button("Queued jobs", cells.filtered(Job, {"state": "queued"}))] if rows else []
    headings = ["Class", "Region", "Queued", "The class's bound", "First in line, submitted"]
    return Table("Queue", headings, rows, "No job is waiting.", buttons)


def _for_people() -> Iterator[Table]:
    for title, model, where, state, without in (
        ("Requests that wait for approval", LimitRequest, Q(state=RequestState.PENDING), "pending", ["decided"]),
        ("Stale limits", Limit, limits.STALE, "stale", []),
    ):
        page = page_of(model)
        if rows := page.rows().filter(where).order_by("id")[:_LATEST]:
            table = page.table(title, rows, without=without)
            table.buttons = [Button("See all", cells.filtered(model, {"state": state}))]
            yield table


def show(request: HttpRequest) -> HttpResponse:
    hosts, jobs = page_of(Host), page_of(Job)
    latest = jobs.table("Latest jobs", jobs.rows().filter(trial_host=None).order_by("-created_at")[:_LATEST])
    latest.buttons = [Button("All jobs", cells.url(Job))]
    sections: list[Section] = [
        *releases.under_way(),
        *_for_people(),
        hosts.table("Hosts", hosts.rows().order_by("name")),
        _queue(),
        latest,
    ]
    if obstacle := readiness.obstacle():
        sections.insert(0, Banner("No job can run now", obstacle, Colour.WARNING))
    return render(request, "detail", "Overview", sections=sections, watches=_WATCHES)
