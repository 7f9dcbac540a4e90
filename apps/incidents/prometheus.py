"""Prometheus metrics. All come from the database, so every web process returns the same. No label names a job."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from apps.core.db import clock
from apps.fleet.models import GroupState, HostState
from apps.incidents import periods, status
from apps.incidents.metrics import history
from apps.incidents.metrics.aggregates import QUANTILES, Aggregate
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import AlertKind, IncidentState, Scope, Total, Watch
from apps.jobs.models import ContextState

QUANTILE_READINGS = 60
_OVERRUNS_HELP = "Jobs that were stopped or fenced while they held an identity."
# For each stored counter: the metric's name, its second label if it has one, and its help text.
_COUNTERS = {
    (Scope.CLASS, "admitted"): ("jobs_admitted", "", "Jobs that were accepted."),
    (Scope.CLASS, "completed"): ("jobs_completed", "state", "Jobs that ended, by their final state."),
    (Scope.CLASS, "failed"): ("job_failures", "kind", "Jobs that failed or expired, by the kind of error."),
    (Scope.CLASS, "refused"): ("jobs_refused", "code", "Jobs that admission refused."),
    (Scope.CLASS, "retries"): ("job_retries", "", "Attempts after which the job was queued again."),
    (Scope.CLASS, "attempts"): ("attempts", "outcome", "Attempts that ended."),
    (Scope.CLASS, "overruns"): ("identity_overruns", "", _OVERRUNS_HELP),
    (Scope.HOST, "attempts"): ("host_attempts", "outcome", "Attempts that ended on the host."),
    (Scope.HOST, "launches"): ("browser_launches", "outcome", "Launches of a browser."),
    (Scope.HOST, "replaced"): ("group_replacements", "reason", "Groups that were closed for wear or a fault."),
    (Scope.ROUTE, "attempts"): ("route_attempts", "outcome", "Attempts that ended on the route."),
    (Scope.ROUTE, "connections"): ("route_connections", "outcome", "Connections that jobs asked the route for."),
}
_SUMMARIES = {Scope.CLASS: "phase_seconds", Scope.HOST: "host_phase_seconds", Scope.ROUTE: "route_phase_seconds"}


def collect(fleet_status: status.FleetStatus) -> Iterator[Metric]:
    totals = list(Total.objects.order_by("scope", "subject", "name"))
    fleet = FleetSnapshot(clock.now())
    yield from _collect_counters(totals, [class_status.workload_class.name for class_status in fleet_status.classes])
    yield from _collect_summaries(totals, fleet)
    yield from _collect_class_gauges(fleet_status.classes)
    yield from _collect_host_gauges(fleet_status.hosts, fleet)
    yield from _collect_group_gauges(fleet)
    alerts = Counter(alert.kind for alert in fleet_status.alerts)
    yield build_gauge("alerts_open", "Open alerts.", ["kind"], {kind: alerts[kind] for kind in AlertKind.values})
    incidents = Counter(incident.state for incident in fleet_status.incidents)
    by_state = {state: incidents[state] for state in IncidentState.values if state != IncidentState.CLOSED}
    yield build_gauge("incidents_open", "Open incidents.", ["state"], by_state)
    age_s = (fleet.at - Watch.objects.get().read_at).total_seconds()
    yield build_gauge("reading_age_seconds", "Time since the counters were brought up to date.", [], {(): age_s})


def build_gauge(name: str, text: str, labels: list[str], values: Mapping[Any, float | None]) -> Metric:
    """Build a gauge from values keyed by a label or a tuple of labels. Unknown values are omitted, not shown as 0."""
    family = GaugeMetricFamily(f"loadline_{name}", text, labels=labels)
    for key, value in values.items():
        if value is not None:
            family.add_metric([str(label) for label in (key if isinstance(key, tuple) else [key])], value)
    return family


def _collect_counters(totals: list[Total], classes: list[str]) -> Iterator[Metric]:
    values: dict[tuple[str, str], dict[tuple[str, ...], float]] = defaultdict(dict)
    # Start counters at 0: if one first appears at 1, `rate()` misses that increase.
    for name in classes:
        for counter in ("admitted", "retries", "overruns"):
            values[Scope.CLASS, counter][name,] = 0
        for state in ("succeeded", "failed", "cancelled", "expired"):
            values[Scope.CLASS, "completed"][name, state] = 0
    for total in totals:
        counter, _, label = total.name.partition(":")
        values[total.scope, counter][(total.subject, label) if label else (total.subject,)] = total.value
    for (scope, counter), (name, label, text) in _COUNTERS.items():
        family = CounterMetricFamily(f"loadline_{name}", text, labels=[scope.value, *filter(None, [label])])
        for key, value in values[scope, counter].items():
            family.add_metric(key, value)
        yield family


def _collect_summaries(totals: list[Total], fleet: FleetSnapshot) -> Iterator[Metric]:
    series = history.get_series_since(fleet.at - periods.to_timedelta(QUANTILE_READINGS), *_SUMMARIES)
    recent = defaultdict(Aggregate, {key: Aggregate.from_readings(readings) for key, readings in series.items()})
    sums = {(total.scope, total.subject, total.name): total.value for total in totals}
    for scope, name in _SUMMARIES.items():
        family = Metric(f"loadline_{name}", "Time in each phase. Quantiles are of the last minutes.", "summary")
        for total in (total for total in totals if total.scope == scope and total.name.startswith("phase_count:")):
            phase = total.name.removeprefix("phase_count:")
            labels = {scope.value: total.subject, "phase": phase}
            for share in QUANTILES.values():
                if (seconds := recent[scope, total.subject].get_percentile_s(phase, share)) is not None:
                    family.add_sample(family.name, labels | {"quantile": str(share)}, seconds)
            family.add_sample(f"{family.name}_count", labels, total.value)
            family.add_sample(f"{family.name}_sum", labels, sums[scope, total.subject, f"phase_s:{phase}"])
        yield family


def _collect_class_gauges(classes: list[status.ClassStatus]) -> Iterator[Metric]:
    for name, text, field in (
        ("queue_depth", "Jobs that are due and wait.", "queued"),
        ("jobs_scheduled", "Jobs whose time has not come.", "scheduled"),
        ("queue_age_seconds", "The wait of the oldest job that is due.", "queue_age_s"),
        ("jobs_active", "Slots that the class holds.", "running"),
        ("limit", "Jobs at once that the hosts would start now.", "limit"),
    ):
        yield build_gauge(name, text, ["class"], {row.workload_class: getattr(row, field) for row in classes})
    causes: dict[tuple, float] = defaultdict(float)
    for row in classes:
        for share in row.why.shares:
            causes[row.workload_class, share.cause] += share.share
    yield build_gauge("wait_share", "The part of a backlog's wait that has this cause.", ["class", "cause"], causes)


def _collect_host_gauges(hosts: list[status.HostStatus], fleet: FleetSnapshot) -> Iterator[Metric]:
    states = Counter(row.host.state for row in hosts)
    yield build_gauge("hosts", "Hosts by state.", ["state"], {state: states[state] for state in HostState.values})
    regions = {row.region.name for row in fleet.class_routes} | {row.host.region.name for row in hosts}
    available = Counter(row.host.region.name for row in hosts if row.is_available)
    by_region = {region: available[region] for region in sorted(regions)}
    yield build_gauge("hosts_available", "Hosts that could start a job.", ["region"], by_region)
    reporting = [row for row in hosts if row.is_reporting]
    running = {row.host: row.running for row in reporting}
    yield build_gauge("host_jobs_active", "Slots that are taken.", ["host"], running)
    margins = {row.host: row.host.memory_share - fleet.get_memory_threshold(row.host) for row in reporting}
    yield build_gauge("host_memory_margin_ratio", "Available memory, less the emergency threshold.", ["host"], margins)
    for name, text, field in (
        ("host_memory_available_bytes", "Memory that is available.", "memory_available_bytes"),
        ("host_memory_bytes", "Memory in all, within its cgroup.", "memory_bytes"),
        ("host_disk_free_bytes", "Free space on its fullest disk.", "disk_free_bytes"),
        ("host_pids_max", "Its cgroup's limit on processes and threads, if it has one.", "pids_max"),
        ("host_pids_available", "Processes and threads that can still start under that limit.", "pids_available"),
        ("host_cpu_busy_ratio", "CPU in use.", "cpu_busy"),
        ("host_cpu_pressure_ratio", "The share of time in which work waited for a CPU.", "cpu_pressure"),
    ):
        yield build_gauge(name, text, ["host"], {row.host: getattr(row.host, field) for row in reporting})


def _collect_group_gauges(fleet: FleetSnapshot) -> Iterator[Metric]:
    hosts = {host.pk: host for host in fleet.hosts if fleet.is_reporting(host)}
    groups = [group for group in fleet.groups if group.host_id in hosts]
    in_state, running = Counter((group.host_id, group.state) for group in groups), fleet.count_running("group_id")
    contexts: Counter[tuple[int, str]] = Counter()
    for slots in fleet.slots:
        contexts[slots.host_id, slots.context] += slots.taken
    for name, states, counts in (("groups", GroupState, in_state), ("contexts", ContextState, contexts)):
        values = {(hosts[pk], state): counts[pk, state] for pk in hosts for state in states.values if state != "closed"}
        yield build_gauge(name, f"Open {name} by state.", ["host", "state"], values)
    # A browser for a single job lives for a second, so labelling it would create a series for every job.
    shared = {(hosts[group.host_id], group.pk): group for group in groups if group.pool}
    active = {key: running[group.pk] for key, group in shared.items()}
    yield build_gauge("group_jobs_active", "Slots that are taken.", ["host", "group"], active)
    residual = {key: group.residual_bytes for key, group in shared.items()}
    yield build_gauge("group_residual_bytes", "Memory that belongs to no job.", ["host", "group"], residual)
