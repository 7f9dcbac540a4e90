"""The fleet map: hosts, their groups and each group's contexts on one page."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple
from uuid import UUID

from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.utils.html import escape
from django.utils.safestring import mark_safe

from apps.console.components import cells
from apps.console.components.rendering import get_user, render
from apps.console.pages.fleet.host_limits import HostUsage, load_usage
from apps.console.pages.operator_controls import FROM_FLEET_MAP
from apps.core.rendering.formats import pluralize
from apps.core.rendering.sections import Button
from apps.core.states import Colour, Mode
from apps.fleet.models import Group, GroupState, Host, HostState
from apps.incidents.models import Incident
from apps.jobs import controls
from apps.jobs.lifecycle import leases
from apps.jobs.models import ContextState, Job

MAX_DETAILED_HOSTS = 6
"""With more hosts than this, each context is only a dot, and each group counts its contexts by class."""
_ICON = '<i class="material-symbols-outlined" aria-hidden="true">{}</i>'
_ICONS = {
    ContextState.PENDING: _ICON.format("more_horiz"),
    ContextState.STARTING: _ICON.format("arrow_upward"),
    ContextState.ACTIVE: _ICON.format("play_arrow"),
    ContextState.CLOSING: _ICON.format("arrow_downward"),
}
_DOTS = {
    state: f'<span class="ll-dot ll-{state.colour}" title="{state.label}">{_ICONS[state]}</span>' for state in _ICONS
}
_OFFLINE_STATES = (HostState.STOPPED, HostState.LOST)
_DEFERRED_FIELDS = ("shares", "processes", "stages_s", "joined_at", "ready_at")
_SEVERITY_ORDER = [Colour.SUCCESS, Colour.NEUTRAL, Colour.INFO, Colour.WARNING, Colour.DANGER]


class ContextRow(NamedTuple):
    state: ContextState
    job_id: UUID
    class_name: str
    started_at: datetime
    is_fenced: bool


def _get_colour(usage: HostUsage) -> Colour:
    return max((colour for _, colour in usage.conditions), key=_SEVERITY_ORDER.index)


def _count(values: Iterable[object]) -> str:
    return ", ".join(f"{count} {value}" for value, count in Counter(values).items())


_TABS: dict[str, tuple[str, Callable[[HostUsage], bool]]] = {
    "": ("All in service", lambda usage: usage.host.mode != Mode.RETIRED),
    "trouble": ("Worth a look", lambda usage: usage.host.mode != Mode.RETIRED and _get_colour(usage) != Colour.SUCCESS),
    "retired": ("Retired", lambda usage: usage.host.mode == Mode.RETIRED),
}


class _MapRenderer:
    """Builds the map's HTML as strings, because with a thousand contexts a template takes ten times as long."""

    def __init__(self, user: User, hosts: Sequence[Host]) -> None:
        self._user, self.is_detailed = user, len(hosts) <= MAX_DETAILED_HOSTS
        self._offered: dict[tuple[type, str, str], list[controls.Control]] = {}
        self.groups: dict[int, list[Group]] = defaultdict(list)
        self.contexts: dict[int, list[ContextRow]] = defaultdict(list)
        open_groups = Group.objects.filter(host__in=hosts).exclude(state=GroupState.CLOSED).select_related("release")
        fields = "host", "state", "mode", "reason", "pool", "limit", "created_at", "release__name"
        for group in open_groups.only(*fields).order_by("id"):
            self.groups[group.host_id].append(group)
        slots = leases.holding_slots().filter(group__host__in=hosts).exclude(context=ContextState.CLOSED)
        columns = "group", "context", "job", "job__workload_class__name", "attempt__started_at", "fenced"
        for group_id, state, *rest in slots.order_by("id").values_list(*columns):
            self.contexts[group_id].append(ContextRow(ContextState(state), *rest))

    def _render_controls(self, target: Host | Group) -> str:
        # The permission check costs a query, and gives the same result for targets of the same type, state and mode.
        if (key := (type(target), target.state, target.mode)) not in self._offered:
            self._offered[key] = controls.get_available(self._user, target)
        name = escape(controls.describe(target))
        links = "".join(
            f'<a href="{cells.object_url(target, control)}?{FROM_FLEET_MAP}" '
            f'aria-label="{control.capitalize()} {name}">{control.capitalize()}</a>'
            for control in self._offered[key]
        )
        return f'<span class="ll-controls">{links}</span>' if links else ""

    def _render_context(self, context: ContextRow) -> str:
        state, colour = ("Fenced", Colour.DANGER) if context.is_fenced else (context.state.label, context.state.colour)
        return (
            f'<a class="ll-context ll-{colour}" data-key="{context.job_id}" href="{cells.url(Job)}{context.job_id}/">'
            f"<b>{escape(context.class_name)}</b>"
            f"<span>{_ICONS[context.state]}{state} {cells.age(context.started_at)}</span></a>"
        )

    def _render_contexts(self, group: Group) -> str:
        contexts = self.contexts[group.pk]
        if not contexts:
            return '<div class="ll-dots ll-note">No job is running.</div>'
        if self.is_detailed:
            return f'<div class="ll-contexts">{"".join(map(self._render_context, contexts))}</div>'
        states = _count(context.state for context in contexts)
        marks = "".join(_DOTS[context.state] for context in contexts)
        classes = _count(context.class_name for context in contexts)
        return (
            f'<div class="ll-dots"><span role="img" aria-label="Contexts: {states}">{marks}</span> '
            f'<span class="ll-note">{escape(classes)} · {cells.age(contexts[0].started_at)}</span></div>'
        )

    def _render_group(self, group: Group) -> str:
        state = Mode.PAUSED if controls.get_mode(group) == Mode.PAUSED else GroupState(group.state)
        reason = escape(group.reason.replace("_", " "))
        facts = [escape(group.release.name), f"up {cells.age(group.created_at)}"]
        if self.is_detailed:
            facts.append(f"pool {escape(group.pool)}" if group.pool else "one job only")
        if reason:
            facts.append(f"retiring: {reason}" if group.state == GroupState.ACTIVE else f"reason: {reason}")
        buttons = self._render_controls(group) if self.is_detailed else ""
        return (
            f'<div class="ll-group ll-{state.colour}" data-key="group {group.pk}"><div class="ll-line">'
            f'<a class="ll-link" href="{cells.object_url(group)}">{group}</a> <b>{state.label}</b> '
            f'<span class="ll-note">{" · ".join(facts)}</span> {buttons}'
            f"</div>{self._render_contexts(group)}</div>"
        )

    def render_host(self, usage: HostUsage) -> str:
        host = usage.host
        labels = " ".join(cells.label(*condition) for condition in usage.conditions)
        notes = "".join(f"<p>{note}</p>" for note in _host_notes(usage))
        groups = "".join(map(self._render_group, self.groups[host.pk])) or '<p class="ll-note">No browser is open.</p>'
        is_online = host.state not in _OFFLINE_STATES
        title, memory = f"<h3>{cells.link(host)}</h3> {labels}", _memory_gauge(usage) if is_online else ""
        if self.is_detailed:
            where = escape(" · ".join(filter(None, [host.zone, host.shape])))
            meters = usage.render_meters() if is_online else ""
            body = (
                f'<div class="ll-line">{title} {self._render_controls(host)}</div>{notes}<div class="ll-figures">'
                f'<div>{meters}</div><div>{memory}<p class="ll-note">{where}</p></div></div>{groups}'
            )
        else:
            body = (
                f'<div class="ll-line">{title} <span class="ll-note">{escape(host.zone)}</span></div>{notes}{groups}'
                f'<div class="ll-line ll-foot">{memory}{self._render_controls(host)}</div>'
            )
        start = f'<section class="ll-card ll-host ll-{_get_colour(usage)}" data-key="host {host.pk}">'
        return mark_safe(f"{start}{body}</section>")


def _host_notes(usage: HostUsage) -> Iterator[str]:
    host = usage.host
    if host.state in _OFFLINE_STATES:
        yield f"Last heard {cells.ago(host.heartbeat_at)}."
    if host.note:
        yield escape(host.note)
    if host.dedicated_to:
        yield f"Dedicated to {cells.link(host.dedicated_to)}."
    if usage.restraints:
        yield f"Held back by {cells.links(Incident(pk=restraint.incident_id) for restraint in usage.restraints)}."


def _memory_gauge(usage: HostUsage) -> str:
    """Draw the memory in use. The line marks the emergency threshold, and the gap before it is the margin."""
    free, threshold = usage.host.memory_share, usage.emergency_memory
    margin = f"{(free - threshold) * usage.host.memory_bytes / 2**30:.1f} GB" if free > threshold else "No"
    return (
        f'<div class="ll-memory ll-{Colour.NEUTRAL if free > threshold else Colour.DANGER}" '
        f'title="{free:.0%} of its memory is free. Starts stop below {threshold:.0%}.">'
        f'<span class="ll-gauge"><span style="width: {1 - free:.0%}"></span>'
        f'<i style="right: {threshold:.0%}"></i></span>'
        f"{margin} memory margin</div>"
    )


def _natural_sort_key(host: Host) -> tuple[str, str]:
    """Sort by region and name, with `worker-2` before `worker-10`."""
    return host.region.name, re.sub("[0-9]+", lambda number: number[0].zfill(20), host.name)


def fleet_map_view(request: HttpRequest) -> HttpResponse:
    hosts = list(Host.objects.select_related("region", "dedicated_to").defer(*_DEFERRED_FIELDS))
    query, tab = request.GET.get("q", "").strip(), request.GET.get("show", "")
    tab = tab if tab in _TABS else ""
    matching = [host for host in hosts if query.lower() in f"{host.name} {host.zone} {host.region}".lower()]
    matches = list(load_usage(sorted(matching, key=_natural_sort_key)))
    shown = list(filter(_TABS[tab][1], matches))
    renderer = _MapRenderer(get_user(request), [usage.host for usage in shown])
    regions = defaultdict(list)
    for usage in shown:
        regions[usage.host.region.name].append(renderer.render_host(usage))
    totals = [
        pluralize(len(shown), "host"),
        pluralize(sum(map(len, renderer.groups.values())), "group"),
        pluralize(sum(map(len, renderer.contexts.values())), "context"),
    ]
    return render(
        request,
        "fleet_map",
        "Fleet",
        has_hosts=bool(hosts),
        query=query,
        current_tab=tab,
        tabs=[(name, title, sum(map(includes, matches))) for name, (title, includes) in _TABS.items()],
        totals=" · ".join(totals),
        legend=[(mark_safe(mark), state.label) for state, mark in _DOTS.items()],
        regions=list(regions.items()),
        is_detailed=renderer.is_detailed,
        buttons=[Button("As a table", cells.url(Host))],
        watches="clock host group job lease class measurement incident",
    )
