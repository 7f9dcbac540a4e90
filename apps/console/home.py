"""The first page: the hosts, the queue and the latest jobs."""

from django.db.models import Count, Min
from django.http import HttpRequest, HttpResponse

from apps.console import cells
from apps.console.pages.base import page_of
from apps.console.rendering import render
from apps.console.sections import Banner, Button, Row, Section, Table
from apps.core.states import Colour
from apps.fleet import readiness
from apps.fleet.models import Host
from apps.jobs.models import Job, JobState
from apps.policies.models import WorkloadClass

_LATEST = 10


def _queue() -> Table:
    queued = Job.objects.filter(state=JobState.QUEUED).values_list("workload_class")
    waiting = {pk: (count, since) for pk, count, since in queued.annotate(n=Count("*"), at=Min("queued_at"))}
    rows = []
    for it in WorkloadClass.objects.filter(pk__in=waiting).only("name", "queue_max_jobs").order_by("name"):
        count, since = waiting[it.pk]
        rows.append(Row(it.pk, [cells.link(it), cells.meter(count, it.queue_max_jobs), cells.moment(since)]))
    buttons = [Button("Queued jobs", cells.filtered(Job, {"state": "queued"}))] if rows else []
    return Table("Queue", ["Class", "Queued, of its bound", "First in line since"], rows, "No job is waiting.", buttons)


def show(request: HttpRequest) -> HttpResponse:
    hosts, jobs = page_of(Host), page_of(Job)
    latest = jobs.table("Latest jobs", jobs.rows().order_by("-created_at")[:_LATEST])
    latest.buttons = [Button("All jobs", cells.url(Job))]
    sections: list[Section] = [hosts.table("Hosts", hosts.rows().order_by("name")), _queue(), latest]
    if obstacle := readiness.obstacle():
        sections.insert(0, Banner("No job can run now", obstacle, Colour.WARNING))
    return render(request, "detail", "Overview", sections=sections, watches="job host group lease")
