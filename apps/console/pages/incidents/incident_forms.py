"""Forms that open an incident, add a note to it, review it and authorise its end."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace

from django import forms
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from apps.console.components import cells
from apps.console.components.forms import ConsoleForm, handle_form
from apps.console.components.rendering import get_user, render
from apps.console.pages.base_admin import get_admin, handle_action, redirect_to
from apps.console.pages.operator_controls import describe_load
from apps.core.approval_requests import MAX_COMMENT_LENGTH
from apps.core.rendering.sections import Banner, Button, Row, Table
from apps.core.states import Colour, Mode
from apps.fleet.models import Host, LimitBasis
from apps.incidents import services as incident_services
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Incident, IncidentState
from apps.incidents.permissions import can_authorise, can_note, can_review
from apps.jobs import controls
from apps.jobs.trials import reservations
from apps.policies import permissions
from apps.policies.models import QueuedInIncident, WorkloadClass

_TIMELINE_HELP = "It goes into the timeline for good, for anyone with a role."
_REVIEW_EFFECTS = {
    IncidentState.HELD: "It tries again. Once the condition is gone, it recovers below its limit.",
    IncidentState.CONTAINING: "The recovery begins: it takes jobs again, below its limit and under observation.",
    IncidentState.RECOVERING: "The representative work is tried again. Earlier rounds no longer count.",
}


class _TextForm(ConsoleForm):
    """A form with one text area, named as its service names it in validation errors."""

    def __init__(self, request: HttpRequest, name: str, label: str, *, required: bool = True) -> None:
        super().__init__(request)
        self.fields[name] = forms.CharField(
            label=label,
            required=required,
            help_text=_TIMELINE_HELP if required else f"Optional. {_TIMELINE_HELP}",
            widget=forms.Textarea({"rows": 3, "maxlength": MAX_COMMENT_LENGTH, "class": "ll-words"}),
        )


def get_open_url(scope: Host | WorkloadClass) -> str:
    return cells.filtered_url(Incident, {controls.get_kind(scope): scope.name}, "open")


def can_open_any(user: User) -> bool:
    return permissions.can_operate(user) or user.owned_classes.exists()


def _scopes_table(title: str, scopes: Iterable[Host | WorkloadClass], empty: str) -> Table:
    rows = [
        Row(row.pk, [cells.link(row), cells.state(Mode(row.mode)), cells.button(Button("Choose", get_open_url(row)))])
        for row in scopes
    ]
    return Table(title, ["Name", "Mode", ""], rows, empty)


def _choose_scope_view(request: HttpRequest) -> HttpResponse:
    user = get_user(request)
    permissions.require(can_open_any(user), "Incidents are opened by operators, admins and the owners of classes.")
    is_operator = permissions.can_operate(user)
    classes = WorkloadClass.objects.all() if is_operator else user.owned_classes.all()
    hosts = Host.objects.exclude(mode=Mode.RETIRED).order_by("name")
    sections = [
        Banner("Where is the trouble?", "The next page says what an incident there stops, and asks you to confirm."),
        _scopes_table("In a class", classes.defer("representative").order_by("name"), "There is no class."),
        *([_scopes_table("On a host", hosts, "No host has joined yet.")] if is_operator else []),
    ]
    return render(request, "detail", "Open an incident", crumbs=get_admin(Incident).crumbs(), sections=sections)


def _describe_containment(scope: Host | WorkloadClass) -> Iterator[str]:
    if isinstance(scope, Host):
        classes = FleetSnapshot(timezone.now()).get_classes_on(scope)
        stranded = list(reservations.get_dependent_classes(scope))
        yield "It starts no job, and closes each browser when its jobs have ended."
        if stranded:
            yield f"No other host can run these classes, so they refuse new jobs: {', '.join(map(str, stranded))}."
    else:
        classes = stranded = [scope]
        yield "It refuses new jobs, on every host."
    for workload_class in classes:
        if (grace_s := workload_class.incident_finish_within_s) is not None:
            yield f"Running jobs of {workload_class} are cancelled after {cells.duration(grace_s)}."
        if workload_class.incident_queued == QueuedInIncident.CANCEL and workload_class in stranded:
            yield f"Queued jobs of {workload_class} are cancelled."
    yield "That lasts until someone reviews the incident. The normal limit returns only after a recovery."


def open_view(request: HttpRequest) -> HttpResponse:
    if not request.GET:
        return _choose_scope_view(request)
    scope = incident_services.get_scope_by_name(request.GET.get("class"), request.GET.get("host"))
    user, name = get_user(request), controls.describe(scope)
    permissions.require(controls.can_control(user, scope), f"You may not open one on {name}.")

    def act(form: _TextForm) -> HttpResponse:
        return redirect_to(request, incident_services.declare(user, scope, form.cleaned_data["reason"]))

    effects = "\n".join(_describe_containment(scope))
    notice = Banner(f"Open an incident on {name}?", effects, Colour.WARNING, describe_load(scope))
    form, crumbs = _TextForm(request, "reason", "What is wrong"), get_admin(type(scope)).crumbs(scope)
    page = {"title": "Open an incident", "button": "Open the incident"}
    return handle_form(request, form, act, crumbs=crumbs, notice=notice, **page)


def note_view(request: HttpRequest, incident: Incident) -> HttpResponse:
    """Add a note. The incident's page posts here, so this form is rendered only when a note is refused."""
    permissions.require(can_note(get_user(request), incident), f"You may not add a note to {incident}.")
    page = {"title": "Add a note", "button": "Add the note", "success_url": f"{cells.object_url(incident)}#note"}
    return handle_action(request, incident, _TextForm(request, "text", "Note"), incident_services.add_note, **page)


def review_view(request: HttpRequest, incident: Incident) -> HttpResponse:
    permissions.require(can_review(get_user(request), incident), f"You may not review {incident}.")
    is_due = incident_services.needs_review(incident)
    effect = _REVIEW_EFFECTS[IncidentState(incident.state)] if is_due else "It waits for no review now."
    notice = Banner(incident.title, effect, Colour.INFO if is_due else Colour.WARNING, incident.summary)
    form = _TextForm(request, "reason", "What you found")
    page = {"title": "Review", "button": "Let it recover", "success_message": f"Reviewed {str(incident).lower()}."}
    return handle_action(request, incident, form, incident_services.review, notice=notice, **page)


def _describe_restored_limits(incident: Incident) -> Iterator[str]:
    """Describe how each limit changes when the incident ends. Another incident may still restrict a host."""
    fleet, scope = FleetSnapshot(timezone.now()), incident.scope
    if isinstance(scope, Host):
        places = [(workload_class, scope) for workload_class in fleet.get_classes_on(scope)]
    else:
        places = [(scope, host) for host in fleet.get_hosts_for(scope)]
        yield f"{scope} is admitted as usual again."
    hosts_by_change = defaultdict(list)
    for workload_class, host in places:
        held = fleet.get_limits(host.region_id)
        others = [restraint for restraint in held.restraints if restraint.incident_id != incident.pk]
        freed = replace(held, restraints=others)
        before, after = (in_force.get_current_limit(host, workload_class.pk).per_host for in_force in (held, freed))
        normal = held.get_configured_limit(host, workload_class.pk)
        hosts_by_change[workload_class, before, after, normal.per_host, LimitBasis(normal.basis)].append(host.name)
    for (workload_class, before, after, normal_limit, basis), hosts in hosts_by_change.items():
        change = f"stays at {before}" if before == after else f"goes from {before} to {after}"
        limit = f"its {basis.label.lower()} limit"
        rest = f", {limit}." if after == normal_limit else f". Something else keeps it below {limit} of {normal_limit}."
        yield f"{workload_class} on {', '.join(hosts)} {change} at once{rest}"


def authorise_view(request: HttpRequest, incident: Incident) -> HttpResponse:
    permissions.require(can_authorise(get_user(request), incident), f"You may not authorise the end of {incident}.")
    if incident.state == IncidentState.VERIFIED:
        closing = f"This closes {str(incident).lower()} in your name."
        changes = "\n".join(_describe_restored_limits(incident))
        notice = Banner("Restore the normal limit?", changes, Colour.INFO, closing)
    else:
        state = f"Its state is: {IncidentState(incident.state).label}."
        notice = Banner(f"{incident} does not wait for authorisation", state, Colour.WARNING)
    form = _TextForm(request, "comment", "Comment", required=False)
    message = f"{incident} is closed, and no longer holds {controls.describe(incident.scope)} back."
    page = {"title": "Authorise", "notice": notice, "success_message": message}
    return handle_action(request, incident, form, incident_services.authorise, **page)
