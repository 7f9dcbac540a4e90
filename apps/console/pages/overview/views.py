"""The overview: the fleet's health, the actions that wait for the user, and the state of each class."""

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
from apps.console.components.rendering import get_user, render
from apps.console.pages.overview import class_table
from apps.console.pages.releases import release_admin
from apps.core.approval_requests import RequestState
from apps.core.rendering.formats import pluralize
from apps.core.rendering.sections import Button, Section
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
    colour: Colour
    title: str
    url: str
    text: object


@dataclass
class ItemList(Section):
    template = "console/sections/overview_items.html"
    items: list[OverviewItem]
    buttons: list[Button]

    def visible_items(self) -> list[OverviewItem]:
        return self.items[:MAX_ITEMS]

    def hidden_count(self) -> int:
        return len(self.items[MAX_ITEMS:])


def _get_approvable_requests() -> list[LimitRequest]:
    """Return the pending limit requests, except those that are superseded or rest on stale evidence."""
    stale = Staleness.objects.exclude(causes=[]).values("measurement")
    pending = LimitRequest.objects.filter(state=RequestState.PENDING).exclude(measurement__in=stale).order_by("id")
    related = ("requested_by", "measurement__workload_class", "measurement__release")
    own_fields = ("per_host", "replaces", "requested_at", "requested_by__username", "measurement__release__state")
    class_fields = ("measurement__workload_class__name", "measurement__workload_class__owner")
    rows = pending.select_related(*related).only(*own_fields, *class_fields)
    rows = rows.annotate(may_be_overtaken=overtaken_requests.MAY_BE_OVERTAKEN)
    return [row for row in rows if not overtaken_requests.is_overtaken(row.pk, may_be_overtaken=row.may_be_overtaken)]


def _limit_request_items(user: User, pending: list[LimitRequest]) -> Iterator[OverviewItem]:
    obstacles: dict[tuple[int, bool], str | None] = {}
    for limit_request in pending:
        workload_class = limit_request.measurement.workload_class
        # The check costs queries, and its result depends only on the class's owner and on who made the request.
        if (key := (workload_class.owner_id, limit_request.requested_by == user)) not in obstacles:
            obstacles[key] = limit_services.find_approval_obstacle(user, limit_request)
        if not obstacles[key]:
            change = f"{limit_request.replaces['per_host']} → {limit_request.per_host} per host"
            title = f"{limit_request}: {workload_class}, {change}"
            text = cells.joined([f"Asked by {limit_request.requested_by}", cells.ago(limit_request.requested_at)], ", ")
            yield OverviewItem("Decide", Colour.INFO, title, cells.object_url(limit_request), text)


def _login_items(user: User, status: FleetStatus) -> Iterator[OverviewItem]:
    """Yield one item for each class whose identities need a login, since a change at the site affects them all."""
    stopped = Identity.objects.filter(needs_login=True).values_list("workload_class")
    by_class = {row[0]: row[1:] for row in stopped.annotate(Count("pk"), Min("pk"), Min("name"))}
    for workload_class in (usage.workload_class for usage in status.classes):
        if workload_class.pk in by_class and permissions.can_manage(user, workload_class):
            count, pk, name = by_class[workload_class.pk]
            title, url = f"The identity {name} needs a login", cells.url(Identity, "change", pk)
            if count > 1:
                title = f"{count:,} identities of {workload_class} need a login"
                url = cells.filtered_url(Identity, {"class": workload_class, "state": "needs_login"})
            yield OverviewItem("Log in", Colour.INFO, title, url, "A login has failed, and no job tries another.")


def _undelivered_webhook_items(user: User) -> Iterator[OverviewItem]:
    if count := deliveries.count_recently_given_up().get(user.pk):
        url = cells.filtered_url(Delivery, {"submitter": user.username, "state": DeliveryState.GIVEN_UP})
        title = f"{pluralize(count, 'webhook')} of your jobs could not be delivered"
        yield OverviewItem("Resend", Colour.INFO, title, url, "Given up in the last day. Each says why.")


def _failing_subscription_items(status: FleetStatus) -> Iterator[OverviewItem]:
    for failure in status.failing_subscriptions:
        url = cells.url(Subscription, "change", failure.id)
        text = cells.concat("Began ", cells.ago(failure.since), ". ", failure.summary) if failure.since else None
        yield OverviewItem("Failing", Colour.DANGER, f"Subscription {failure.name}", url, text or failure.summary)


def _expiry_item(expiry: access_expiry.Expiry) -> OverviewItem:
    text = f"{expiry.summary} {expiry.advice}".replace("`", "")
    return OverviewItem("Renew", Colour.WARNING, expiry.title, cells.object_url(expiry.record), text)


def _action_items(user: User, status: FleetStatus, pending: list[LimitRequest]) -> Iterator[OverviewItem]:
    prefetch_related_objects(status.incidents, "affected")
    for incident in status.incidents:
        if incident_services.is_waiting_for(user, incident):
            verb = "Authorise" if incident.state == IncidentState.VERIFIED else "Review"
            text = cells.spaced(incident, "has waited", cells.age(incident.since))
            yield OverviewItem(verb, Colour.INFO, incident.title, cells.object_url(incident), text)
    yield from _login_items(user, status)
    yield from _limit_request_items(user, pending)
    for workload_class in (usage.workload_class for usage in status.classes if usage.basis == LimitBasis.STALE):
        if permissions.can_manage(user, workload_class):
            text = "Something has changed since it was measured. It stays in force meanwhile."
            stale = cells.filtered_url(Limit, {"class": workload_class, "state": "stale"})
            yield OverviewItem("Measure", Colour.INFO, f"The limit of {workload_class} is stale", stale, text)


def _incident_and_alert_items(status: FleetStatus) -> Iterator[OverviewItem]:
    for incident in status.incidents:
        state = IncidentState(incident.state)
        text = cells.concat(state.label, ", opened ", cells.ago(incident.opened_at), ". ", incident.summary)
        yield OverviewItem("Incident", state.colour, incident.title, cells.object_url(incident), text)
    for alert in status.alerts:
        title = f"{AlertKind(alert.kind).label}: {alert.where}"
        text = cells.concat("Raised ", cells.ago(alert.raised_at), ". ", alert.summary)
        yield OverviewItem("Alert", Colour.WARNING, title, cells.object_url(alert), text)


def _totals(status: FleetStatus) -> list[tuple[str, str, str]]:
    available = sum(host.is_available for host in status.hosts)
    running, queued = sum(usage.running for usage in status.classes), sum(usage.queued for usage in status.classes)
    return [
        (f"{available} of {len(status.hosts)}", "hosts available", cells.url(Host, "map")),
        (f"{running:,}", "running", cells.filtered_url(Job, {"state": "running"})),
        (f"{queued:,}", "queued", cells.filtered_url(Job, {"state": "queued"})),
        (class_table.format_rate(sum(usage.jobs_per_s for usage in status.classes)), "jobs/s", cells.url(Job)),
    ]


def overview_view(request: HttpRequest) -> HttpResponse:
    user = get_user(request)
    status, pending = fleet_status.get_status(), _get_approvable_requests()
    actions = list(_action_items(user, status, pending))
    if permissions.is_admin(user):
        actions += map(_expiry_item, access_expiry.find_expiries_stopping_work())
    actions += _undelivered_webhook_items(user)
    action_buttons = [Button("Limit requests", cells.url(LimitRequest))] if len(actions) > MAX_ITEMS else []
    incident_buttons = [Button("Incidents", cells.url(Incident)), Button("Alerts", cells.url(Alert))]
    undelivered = Button("Undelivered", cells.url(Delivery, "undelivered"))
    lists = [
        ItemList("Waiting for you", actions, action_buttons),
        ItemList("Open incidents and alerts", list(_incident_and_alert_items(status)), incident_buttons),
        ItemList("Failing subscriptions", list(_failing_subscription_items(status)), [undelivered]),
    ]
    return render(
        request,
        "overview",
        "Overview",
        fleet=status,
        health_icon=_HEALTH_ICONS[status.health],
        action_count=len(actions),
        totals=_totals(status),
        is_new=all(usage.basis == LimitBasis.PROVISIONAL for usage in status.classes),
        lists=[item_list for item_list in lists if item_list.items],
        classes=class_table.build_table(status, pending),
        sections=list(release_admin.rollout_sections()),
        watches=_WATCHES,
    )
