"""The first page: whether the fleet is healthy, what waits for this person, and how each class is doing."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from django.contrib.auth.models import User
from django.db.models import Count, Min, prefetch_related_objects
from django.http import HttpRequest, HttpResponse

from apps.capacity.limits import overtaken_requests
from apps.capacity.limits import services as limit_services
from apps.capacity.models import LimitRequest, Staleness
from apps.configuration import fleet_status
from apps.console.components import cells
from apps.console.components.readings import shared
from apps.console.components.rendering import get_user, render
from apps.console.components.sections import Button, Section
from apps.console.pages.overview import class_table
from apps.console.pages.releases import release_admin
from apps.core.approval_requests import RequestState
from apps.core.rendering.formats import pluralize
from apps.core.states import Colour
from apps.fleet.models import Host, Limit, LimitBasis
from apps.identities.models import Identity
from apps.incidents import services as incident_services
from apps.incidents.models import Alert, AlertKind, Incident, IncidentState
from apps.incidents.status import FleetStatus, Health
from apps.jobs.models import Job
from apps.notifications import access_expiry, deliveries
from apps.notifications.models import Delivery, DeliveryState, Subscription
from apps.policies import permissions

MAX_ITEMS = 5
_WATCHES = (
    "clock job host group lease class identity measurement limit_request release comparison canary incident alert "
    "subscription"
)
_HEALTH_ICONS = {
    Health.HEALTHY: "check",
    Health.UNKNOWN: "question_mark",
    Health.DEGRADED: "priority_high",
    Health.DOWN: "close",
}


class OverviewItem(NamedTuple):
    label: str
    title: str
    url: str
    text: object


@dataclass
class ItemList(Section):
    template = "console/sections/items.html"
    items: list[OverviewItem]
    buttons: list[Button]

    def shown(self) -> list[OverviewItem]:
        return self.items[:MAX_ITEMS]

    def left_out(self) -> int:
        return len(self.items[MAX_ITEMS:])


def _get_approvable_requests() -> list[LimitRequest]:
    """Without those that nobody can approve: on stale evidence, or overtaken."""
    stale = Staleness.objects.exclude(causes=[]).values("measurement")
    pending = LimitRequest.objects.filter(state=RequestState.PENDING).exclude(measurement__in=stale).order_by("id")
    related = ("requested_by", "measurement__workload_class", "measurement__release")
    shown = ("per_host", "replaces", "requested_at", "requested_by__username", "measurement__release__state")
    of_class = ("measurement__workload_class__name", "measurement__workload_class__owner")
    rows = (
        pending.select_related(*related)
        .only(*shown, *of_class)
        .annotate(is_in_doubt=overtaken_requests.MAY_BE_OVERTAKEN)
    )
    return [it for it in rows if not overtaken_requests.is_overtaken(it.pk, may_be_overtaken=it.is_in_doubt)]


def _limit_request_items(user: User, pending: list[LimitRequest]) -> Iterator[OverviewItem]:
    obstacles: dict[tuple[int, bool], str | None] = {}
    for it in pending:
        workload_class = it.measurement.workload_class
        # Each answer costs queries, and depends only on who owns the class and on who asked.
        if (alike := (workload_class.owner_id, it.requested_by == user)) not in obstacles:
            obstacles[alike] = limit_services.find_approval_obstacle(user, it)
        if not obstacles[alike]:
            title = f"{it}: {workload_class}, {it.replaces['per_host']} → {it.per_host} per host"
            text = cells.joined([f"Asked by {it.requested_by}", cells.ago(it.requested_at)], ", ")
            yield OverviewItem(cells.label("Decide", Colour.INFO), title, cells.object_url(it), text)


def _login_items(user: User, now: FleetStatus) -> Iterator[OverviewItem]:
    """One for each class, since a change at the site stops all of its identities."""
    stopped = Identity.objects.filter(needs_login=True).values_list("workload_class")
    by_class = {row[0]: row[1:] for row in stopped.annotate(Count("pk"), Min("pk"), Min("name"))}
    for own in (it.workload_class for it in now.classes if it.workload_class.pk in by_class):
        if permissions.can_manage(user, own):
            count, pk, name = by_class[own.pk]
            title, url = f"The identity {name} needs a login", cells.url(Identity, "change", pk)
            if count > 1:
                title = f"{count:,} identities of {own} need a login"
                url = cells.filtered_url(Identity, {"class": own, "state": "needs_login"})
            yield OverviewItem(
                cells.label("Log in", Colour.INFO), title, url, "A login has failed, and no job tries another."
            )


def _undelivered_webhook_items(user: User, counts: dict[int, int]) -> Iterator[OverviewItem]:
    # Compared and not looked up, so that users without any can share one rendering of the page.
    if count := next((count for submitter_id, count in counts.items() if user.pk == submitter_id), 0):
        url = cells.filtered_url(Delivery, {"submitter": user.username, "state": DeliveryState.GIVEN_UP})
        title = f"{pluralize(count, 'webhook')} of your jobs could not be delivered"
        yield OverviewItem(cells.label("Resend", Colour.INFO), title, url, "Given up in the last day. Each says why.")


def _failing_subscription_items(now: FleetStatus) -> Iterator[OverviewItem]:
    for failure in now.failing_subscriptions:
        url = cells.url(Subscription, "change", failure.id)
        text = cells.joined(["Began ", cells.ago(failure.since), ". ", failure.summary], "") if failure.since else None
        yield OverviewItem(
            cells.label("Failing", Colour.DANGER), f"Subscription {failure.name}", url, text or failure.summary
        )


def _expiry_item(expiry: access_expiry.Expiry) -> OverviewItem:
    text = f"{expiry.summary} {expiry.advice}".replace("`", "")
    return OverviewItem(cells.label("Renew", Colour.WARNING), expiry.title, cells.object_url(expiry.record), text)


def _action_items(user: User, now: FleetStatus, pending: list[LimitRequest]) -> Iterator[OverviewItem]:
    prefetch_related_objects(now.incidents, "affected")
    for it in now.incidents:
        if incident_services.is_waiting_for(user, it):
            verb = "Authorise" if it.state == IncidentState.VERIFIED else "Review"
            text = cells.joined([it, "has waited", cells.age(it.since)], " ")
            yield OverviewItem(cells.label(verb, Colour.INFO), it.title, cells.object_url(it), text)
    yield from _login_items(user, now)
    yield from _limit_request_items(user, pending)
    for own in (it.workload_class for it in now.classes if it.basis == LimitBasis.STALE):
        if permissions.can_manage(user, own):
            text = "Something has changed since it was measured. It stays in force meanwhile."
            stale = cells.filtered_url(Limit, {"class": own, "state": "stale"})
            yield OverviewItem(cells.label("Measure", Colour.INFO), f"The limit of {own} is stale", stale, text)


def _incident_and_alert_items(now: FleetStatus) -> Iterator[OverviewItem]:
    for it in now.incidents:
        state = IncidentState(it.state)
        text = cells.joined([state.label, cells.joined(["opened", cells.ago(it.opened_at)], " ")])
        yield OverviewItem(
            cells.label("Incident", state.colour),
            it.title,
            cells.object_url(it),
            cells.joined([text, it.summary], ". "),
        )
    for alert in now.alerts:
        title = f"{AlertKind(alert.kind).label}: {alert.where}"
        text = cells.joined(["Raised ", cells.ago(alert.raised_at), ". ", alert.summary], "")
        yield OverviewItem(cells.label("Alert", Colour.WARNING), title, cells.object_url(alert), text)


def _totals(now: FleetStatus) -> list[tuple[str, str, str]]:
    available = sum(it.is_available for it in now.hosts)
    return [
        (f"{available} of {len(now.hosts)}", "hosts available", cells.url(Host, "map")),
        (f"{sum(it.running for it in now.classes):,}", "running", cells.filtered_url(Job, {"state": "running"})),
        (f"{sum(it.queued for it in now.classes):,}", "queued", cells.filtered_url(Job, {"state": "queued"})),
        (class_table.format_rate(sum(it.jobs_per_s for it in now.classes)), "jobs/s", cells.url(Job)),
    ]


def overview_view(request: HttpRequest) -> HttpResponse:
    now, pending = shared(request, fleet_status.get_status), shared(request, _get_approvable_requests)
    mine = list(_action_items(get_user(request), now, pending))
    if permissions.is_admin(get_user(request)):
        mine += map(_expiry_item, shared(request, access_expiry.find_expiries_stopping_work))
    mine += _undelivered_webhook_items(get_user(request), shared(request, deliveries.count_recently_given_up))
    lists = [
        ItemList(
            "Waiting for you", mine, [Button("Limit requests", cells.url(LimitRequest))] * (len(mine) > MAX_ITEMS)
        ),
        ItemList(
            "Open incidents and alerts",
            list(_incident_and_alert_items(now)),
            [Button("Incidents", cells.url(Incident)), Button("Alerts", cells.url(Alert))],
        ),
        ItemList(
            "Failing subscriptions",
            list(_failing_subscription_items(now)),
            [Button("Undelivered", cells.url(Delivery, "undelivered"))],
        ),
    ]
    return render(
        request,
        "home",
        "Overview",
        now=now,
        sign=_HEALTH_ICONS[now.health],
        mine=len(mine),
        totals=_totals(now),
        is_new=all(it.basis == LimitBasis.PROVISIONAL for it in now.classes),
        lists=[it for it in lists if it.items],
        classes=class_table.build_table(now, pending),
        sections=list(release_admin.rollout_sections()),
        watches=_WATCHES,
    )
