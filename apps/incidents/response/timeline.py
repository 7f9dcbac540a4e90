"""Build an incident's timeline and summary from the event log. They hold no page data, and outlive job retention."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

from django.db.models import Q, QuerySet
from pydantic import Field

from apps.capacity.models import Measurement
from apps.core.models import Event
from apps.core.rendering.formats import format_duration, pluralize
from apps.core.units import MB
from apps.fleet.models import Group, Level
from apps.incidents import periods
from apps.incidents.metrics.counters import NORMAL_CLOSE_REASONS
from apps.incidents.models import Alert, Incident
from apps.incidents.response import selectors
from apps.rollouts.models import Canary

MAX_EVENTS_PER_KIND = 200
"""So that a flapping host does not flood the timeline. The event log keeps the rest."""
_IGNORED_KINDS = ("class.retention_applied", "measurement.progressed", "measurement.waiting", "host.releases_changed")
_SENTENCES = {
    "incident.opened": "Opened. {summary}",
    "incident.noted": "{note}",
    "alert.raised": "{subject} raised, on {where}. {summary} Advised: `{command}`.",
    "alert.repeated": "{subject} repeated, on {where}. {summary} Advised: `{command}`.",
    "alert.cleared": "{subject} cleared.",
    "response.cancelled_jobs": "Cancelled by policy: {running} running and {queued} queued.",
    "response.host_kept": "Stopping has not helped. {host} stays in rotation, as the last host that can serve a class.",
    "recovery.retried": "The recovery begins again. {why}",
    "host.released": "{subject}: no longer held back by incident {incident}.",
    "class.released": "{subject}: no longer held back by incident {incident}.",
    "host.starting": "{subject} is starting, with {shape}.",
    "host.ready": "{subject} is ready.",
    "host.lost": "{subject} has gone silent.",
    "host.reserved": "{subject} is reserved for {purpose}.",
    "host.held": "{subject} takes no other work during {purpose}.",
    "host.returned": "{subject} is back from {purpose}.",
    "host.starts_resumed": "{subject} is no longer short of {shortage}.",
    "host.margin_lost": "{subject} has lost its memory margin for {class}. The action is: {action}.",
    "host.margin_restored": "{subject} has its memory margin for {class} again.",
    "host.os_image_changed": "{subject} now runs on {os_image}.",
    "profile.approved": "{subject} is approved for {class} in {region}, on the release {release}.",
    "class.release_promoted": "{subject} was promoted in {region}, from {baseline} to {release}.",
    "class.release_rolled_back": "{subject} was rolled back in {region}, from {baseline} to {release}.",
    "measurement.running": "{subject} has begun.",
    "measurement.conclusive": "{subject} recommends a limit of {recommended_limit} for {class}.",
}
_OMITTED_KEYS = ("changes", "stages_s")

Category = Literal["change", "alert", "response", "recovery", "note", "fleet"]


@dataclass(frozen=True)
class TimelineEntry:
    event: int
    at: datetime
    kind: str
    part: Category
    actor: str
    text: str
    figures: dict[str, float]


@dataclass(frozen=True)
class ComparableRun:
    workload_class: Annotated[str, Field(serialization_alias="class")]
    when: Literal["before", "after"]
    what: str
    figures: dict[str, float]


def _get_nearby_events(incident: Incident) -> QuerySet[Event]:
    """Return the events about the incident's hosts, classes and policy, from an hour before it opened to its close."""
    start, classes = incident.opened_at - periods.to_timedelta(periods.RECENT), incident.affected.all()
    within = Q(at__gte=start) & (Q(at__lte=incident.closed_at) if incident.closed_at else Q())
    groups = Group.objects.filter(Q(closed_at=None) | Q(closed_at__gte=start), host=incident.host_id or 0)
    troubled = groups.exclude(reason__in=NORMAL_CLOSE_REASONS).order_by("pk").values_list("pk", flat=True)[:1000]
    alerts = Alert.objects.filter(Q(host=incident.host_id or 0) | Q(workload_class__in=classes))
    subjects = incident.figures["subjects"] | {
        # A group's reason can change when it closes, and its events must not then vanish from the timeline.
        "group": [*troubled, *(incident.figures["groups"] if incident.host_id else ())],
        "alert": alerts.filter(Q(cleared_at=None) | Q(cleared_at__gte=start)).values_list("pk", flat=True),
        "measurement": Measurement.objects.filter(workload_class__in=classes).values_list("pk", flat=True),
        "canary": Canary.objects.filter(workload_class__in=classes).values_list("pk", flat=True),
    }
    events = selectors.get_events_about(subjects).filter(within).exclude(kind__in=_IGNORED_KINDS)
    return events.exclude(Q(kind__startswith="group.") & ~Q(kind__in=["group.draining", "group.closed"]))


def build_timeline(incident: Incident) -> list[TimelineEntry]:
    subjects = {family: [incident.pk] for family in ("incident", "response", "recovery")}
    subjects["alert"] = list(incident.alerts.values_list("pk", flat=True))
    restraint_events = selectors.get_events_about(incident.figures["subjects"]).filter(data__incident=incident.pk)
    events = selectors.get_events_about(subjects) | restraint_events | _get_nearby_events(incident)
    seen: Counter[str] = Counter()
    entries = []
    for event in events.order_by("at", "pk").iterator():
        seen[event.kind] += 1
        if seen[event.kind] <= MAX_EVENTS_PER_KIND or event.actor:
            part, text, figures = _get_category(event), _describe_event(event), event.data.get("figures") or {}
            entries.append(TimelineEntry(event.pk, event.at, event.kind, part, event.actor, text, figures))
    return entries


def _get_category(event: Event) -> Category:
    family = event.kind.partition(".")[0]
    if event.kind == "incident.noted":
        return "note"
    if family == "recovery" or event.kind in ("incident.recovering", "incident.verified", "incident.closed"):
        return "recovery"
    if family in ("incident", "response") or "incident" in (event.data.get("reason"), *event.data):
        return "response"
    if selectors.is_cost_change(event) or event.kind.endswith((".changed", ".created")) or family == "canary":
        return "change"
    return "alert" if family == "alert" else "fleet"


def _describe_event(event: Event) -> str:
    data, (family, _, action) = event.data, event.kind.partition(".")
    subject = f"{family.replace('_', ' ').capitalize()} {event.subject}"
    if sentence := _SENTENCES.get(event.kind):
        values = {name: _format_value(value) for name, value in data.items()}
        return sentence.format_map(defaultdict(str, values, subject=subject))
    if event.kind in ("host.restrained", "class.restrained"):
        return f"{subject}: {Level(data['level']).label.lower()}, for incident {data['incident']}."
    if event.kind == "recovery.checked":
        work = "representative job" if data["representative"] else "own jobs"
        verdict = f"did not pass. {' '.join(data['faults'])}" if data["faults"] else "passed."
        return f"The {work} of {data['class']} on {data['host']} {verdict}"
    if family == "incident":
        return f"{action.capitalize()}. {data['why']}"
    changes = {} if action == "created" else data.get("changes", {})
    details = [f"{path} from {_format_value(to['from'])} to {_format_value(to['to'])}" for path, to in changes.items()]
    details += [_format_detail(name, value) for name, value in data.items() if name not in _OMITTED_KEYS]
    return f"{subject}: {action.replace('_', ' ')}" + (f" ({'; '.join(details)})." if details else ".")


def _format_detail(name: str, value: Any) -> str:
    if name.endswith("_bytes") and value is not None:
        name, value = name.removesuffix("_bytes"), f"{value / MB:,.0f} MB"
    return f"{name.replace('_', ' ')} {_format_value(value)}"


def _format_value(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_format_value, value)) or "none"
    if isinstance(value, dict):
        return ", ".join(f"{name} {_format_value(item)}" for name, item in value.items())
    return "none" if value in (None, "") else str(value)


_FIGURE_FORMATS = {
    "attempts": "{:.0f} attempts",
    "succeeded": "{:.0f} succeeded",
    "running": "{:.0f} running",
    "queued": "{:.0f} queued",
    "queue_age_s": "oldest {}",
    "p50_s": "p50 {}",
    "p95_s": "p95 {}",
    "close_p95_s": "close p95 {}",
    "memory_share": "memory free {:.0%}",
    "cpu_busy": "CPU {:.0%}",
    "recommended_limit": "limit {:.0f}",
}


def format_figures(figures: Mapping[str, float]) -> str:
    parts = []
    for name, template in _FIGURE_FORMATS.items():
        if name in figures and (figures[name] or name != "queue_age_s"):
            parts.append(template.format(format_duration(figures[name]) if name.endswith("_s") else figures[name]))
    return ", ".join(parts)


def get_before_after_runs(incident: Incident) -> list[ComparableRun]:
    """Return, for each class, the figures of its jobs and measurements from before and after the incident."""
    runs = []
    for workload_class in incident.affected.order_by("name"):
        name = workload_class.name
        before = incident.figures["before"][name]
        if before["jobs"]:
            runs.append(ComparableRun(name, "before", "its own jobs", before["jobs"]))
        passed = incident.rounds.filter(workload_class=workload_class, finished_at__isnull=False, faults=[])
        if last := passed.order_by("pk").last():
            work = "its representative job" if last.jobs else "its own jobs"
            runs.append(ComparableRun(name, "after", work, last.figures))
        if live_figures := incident.figures.get("after", {}).get(name):
            runs.append(ComparableRun(name, "after", "its own jobs, while recovering", live_figures))
        measured = workload_class.measurements.filter(recommended_limit__isnull=False).order_by("pk")
        earlier, later = measured.filter(pk=before["measurement"]), measured.filter(started_at__gt=incident.opened_at)
        for measurements in (earlier, later):
            if (measurement := measurements.first()) and (limit := measurement.recommended_limit):
                when: Literal["before", "after"] = "before" if measurements is earlier else "after"
                runs.append(ComparableRun(name, when, str(measurement).lower(), {"recommended_limit": limit}))
    return sorted(runs, key=lambda run: (run.workload_class, run.when != "before"))


def get_facts(incident: Incident) -> dict[str, str]:
    figures, times = incident.figures, {"Opened": incident.opened_at, "Closed": incident.closed_at}
    duration = incident.closed_at and format_duration((incident.closed_at - incident.opened_at).total_seconds())
    facts = {
        "State": incident.get_state_display(),
        "Where": incident.where,
        **{name: f"{at:%Y-%m-%d %H:%M:%S} UTC" for name, at in times.items() if at},
        "Lasted": duration,
        "Opened by": str(incident.opened_by or ""),
        "Authorised by": str(incident.authorised_by or ""),
        "Returned": pluralize(incident.returns, "time") if incident.returns else "",
        "Classes": ", ".join(incident.class_names),
        "Followed a change of": ", ".join(incident.changed),
        "Release": ", ".join(figures["releases"]),
        "OS image": "; ".join(figures["images"]),
        "Host shape": "; ".join(figures["shapes"]),
        "Groups": ", ".join(map(str, figures["groups"])),
    }
    return {name: value for name, value in facts.items() if value}
