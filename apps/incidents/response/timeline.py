"""Build an incident's timeline and summary from the event log. They hold no page data, and outlive job retention."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NamedTuple

from django.db.models import Q, QuerySet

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
    "host.starting": "is starting, with {shape}.",
    "host.ready": "is ready.",
    "host.lost": "has gone silent.",
    "host.reserved": "is reserved for {purpose}.",
    "host.held": "takes no other work during {purpose}.",
    "host.returned": "is back from {purpose}.",
    "host.starts_resumed": "is no longer short of {shortage}.",
    "host.margin_lost": "has lost its memory margin for {class}. The action is: {action}.",
    "host.margin_restored": "has its memory margin for {class} again.",
    "host.os_image_changed": "now runs on {os_image}.",
    "profile.approved": "is approved for {class} in {region}, on the release {release}.",
    "class.release_promoted": "was promoted in {region}, from {baseline} to {release}.",
    "class.release_rolled_back": "was rolled back in {region}, from {baseline} to {release}.",
    "measurement.running": "has begun.",
    "measurement.conclusive": "recommends a limit of {recommended_limit} for {class}.",
}
_OMITTED_KEYS = ("changes", "stages_s")


class TimelineEvent(NamedTuple):
    event: int
    at: datetime
    kind: str
    part: str
    """`change`, `alert`, `response`, `recovery`, `note` or `fleet`."""
    actor: str
    text: str
    figures: dict[str, Any]


class BeforeAfterRun(NamedTuple):
    workload_class: str
    when: str
    """`before` or `after`."""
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


def build_timeline(incident: Incident) -> list[TimelineEvent]:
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
            entries.append(TimelineEvent(event.pk, event.at, event.kind, part, event.actor, text, figures))
    return entries


def _get_category(event: Event) -> str:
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
    match event.kind:
        case "incident.opened":
            return f"Opened. {data['summary']}"
        case "incident.noted":
            return str(data["note"])
        case "alert.raised" | "alert.repeated":
            return f"{subject} {action}, on {data['where']}. {data['summary']} Advised: `{data['command']}`."
        case "alert.cleared":
            return f"{subject} cleared."
        case "host.restrained" | "class.restrained":
            return f"{subject}: {Level(data['level']).label.lower()}, for incident {data['incident']}."
        case "host.released" | "class.released":
            return f"{subject}: no longer held back by incident {data['incident']}."
        case "response.cancelled_jobs":
            return f"Cancelled by policy: {data['running']} running and {data['queued']} queued."
        case "response.host_kept":
            return (
                f"Stopping has not helped. {data['host']} stays in rotation, as the last host that can serve a class."
            )
        case "recovery.retried":
            return f"The recovery begins again. {data['why']}"
        case "recovery.checked":
            work = "representative job" if data["representative"] else "own jobs"
            verdict = f"did not pass. {' '.join(data['faults'])}" if data["faults"] else "passed."
            return f"The {work} of {data['class']} on {data['host']} {verdict}"
    if sentence := _SENTENCES.get(event.kind):
        values = defaultdict(str, {name: _format_value(value) for name, value in data.items()})
        return f"{subject} {sentence.format_map(values)}"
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


def get_before_after_runs(incident: Incident) -> list[BeforeAfterRun]:
    """Return, for each class, the figures of its jobs and measurements from before and after the incident."""
    runs = []
    for workload_class in incident.affected.order_by("name"):
        name = workload_class.name
        before = incident.figures["before"][name]
        if before["jobs"]:
            runs.append(BeforeAfterRun(name, "before", "its own jobs", before["jobs"]))
        passed = incident.rounds.filter(workload_class=workload_class, finished_at__isnull=False, faults=[])
        if last := passed.order_by("pk").last():
            work = "its representative job" if last.jobs else "its own jobs"
            runs.append(BeforeAfterRun(name, "after", work, last.figures))
        if live_figures := incident.figures.get("after", {}).get(name):
            runs.append(BeforeAfterRun(name, "after", "its own jobs, while recovering", live_figures))
        measured = workload_class.measurements.filter(recommended_limit__isnull=False).order_by("pk")
        after = measured.filter(started_at__gt=incident.opened_at).first()
        for when, measurement in (("before", measured.filter(pk=before["measurement"]).first()), ("after", after)):
            if measurement and measurement.recommended_limit:
                figures: dict[str, float] = {"recommended_limit": measurement.recommended_limit}
                runs.append(BeforeAfterRun(name, when, str(measurement).lower(), figures))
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
