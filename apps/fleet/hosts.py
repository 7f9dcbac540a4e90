"""Registering hosts, recording their heartbeats and states, and finding the hosts that can run a class."""

import json
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, TypedDict, cast

from django.conf import settings
from django.core.exceptions import ValidationError
from django.core.validators import RegexValidator
from django.db import transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Now

from apps.core.db import advisory_locks, raw_sql
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Conflict, Invalid
from apps.core.events import event_log
from apps.core.fields import validate_name
from apps.core.states import Mode
from apps.core.system.processes import ProcessRef
from apps.fleet import eligibility, limits, limits_in_force, sql
from apps.fleet.limits_in_force import LimitsInForce
from apps.fleet.models import HEARTBEAT_TIMEOUT, HOST_LIFECYCLE, OPERATIONAL_STATES, Host, HostState
from apps.fleet.start_pacing import HostSample, StartPace
from apps.machine.resources import Resources
from apps.policies.models import Region, Release, WorkloadClass

IS_LIVE = Q(state__in=OPERATIONAL_STATES, heartbeat_at__gt=Now() - HEARTBEAT_TIMEOUT)
"""Matches the hosts that have passed their startup job and are sending heartbeats, whatever their mode."""

if TYPE_CHECKING:
    from django_stubs_ext import WithAnnotations

    class _Liveness(TypedDict):
        is_live: bool

    EligibleHost = WithAnnotations[Host, _Liveness]
else:
    EligibleHost = Host


@dataclass(frozen=True)
class HostOptions:
    """The options that an operator gives when starting a host."""

    name: str
    region: str = "local"
    zone: str = ""
    network_class: str = ""
    dedicated_to: str = ""


@dataclass(frozen=True)
class MachineInfo:
    """What an agent detects about the machine that it runs on."""

    name: str
    resources: Resources
    graphics: str = "software"
    os_image: str = ""


@dataclass(frozen=True)
class HostReleases:
    needed: set[int]
    """The ids of the releases that are active for a class that the host may run."""
    installed: set[int]

    @property
    def missing(self) -> set[int]:
        return self.needed - self.installed

    @property
    def serving(self) -> set[int]:
        return self.needed & self.installed


class HostNameInUse(Conflict):
    pass


def live() -> QuerySet[Host]:
    return Host.objects.filter(IS_LIVE)


def silent_for(duration: timedelta) -> QuerySet[Host]:
    """Return the hosts that are not yet stopped or lost, and have sent no heartbeat for this long."""
    return Host.objects.filter(state__in=HOST_LIFECYCLE.sources[HostState.LOST], heartbeat_at__lte=Now() - duration)


def get_live_with_releases(region_id: int) -> dict[Host, list[int]]:
    """Return the region's live hosts that are not retired, each with the ids of its releases."""
    rows = raw_sql.fetch_all(sql.LIVE_HOSTS_IN_REGION, [region_id])
    return {sql.HOST_FOR_ADMISSION.read(iter(row)): row[-1] for row in rows}


def get_eligible(region: Region | int, workload_class: WorkloadClass) -> list[EligibleHost]:
    """Return the hosts that the class may run on, live or not. `is_live` is true for those that can run it now."""
    hosts = []
    for row in raw_sql.fetch_all(sql.HOSTS_IN_REGION, [region.pk if isinstance(region, Region) else region]):
        host = cast(EligibleHost, sql.HOST_FOR_ADMISSION.read(iter(row)))
        host.is_live = row[-1]
        hosts.append(host)
    # A ready host has every release that it needs, so admission rarely runs this query.
    if on_standby := [host for host in hosts if host.state == HostState.STANDBY]:
        with_release = Host.objects.filter(releases=Release.objects.active_for(workload_class, region))
        for host in set(on_standby) - set(with_release):
            host.is_live = False
    return [host for host in hosts if eligibility.may_run(host, workload_class)]


def get_eligible_classes(host: Host) -> list[WorkloadClass]:
    classes = WorkloadClass.objects.filter(class_routes__region=host.region_id).order_by("pk")
    classes = classes.select_related("isolation").defer("representative")
    return [workload_class for workload_class in classes if eligibility.may_run(host, workload_class)]


def get_serving(region_id: int, workload_class: WorkloadClass, in_force: LimitsInForce) -> list[Host]:
    """Return the hosts that are taking the class's jobs: live, serving, and neither reserved nor stopped."""
    return [
        host
        for host in get_eligible(region_id, workload_class)
        if host.is_live and host.mode == Mode.SERVING
        if host.pk not in in_force.reservations and not in_force.get_stopping_incident(host.pk)
    ]


# A Kubernetes node's name serves as a zone, and is a DNS name of up to 253 characters.
_validate_zone = RegexValidator(
    r"^[^\W_][\w.-]{0,252}\Z",
    "A zone is up to 253 letters, digits, dots, dashes and underscores, and starts with a letter or digit.",
)


def _validate_names(options: HostOptions) -> None:
    for option, value, validate in (
        ("--host", options.name, validate_name),
        ("--zone", options.zone, _validate_zone),
        ("--network-class", options.network_class, validate_name),
    ):
        try:
            if value or option == "--host":
                validate(value)
        except ValidationError as error:
            raise Invalid(error.messages[0], option) from None


@transaction.atomic
def register(options: HostOptions, machine_info: MachineInfo, agent: ProcessRef) -> tuple[Host, Host | None]:
    """Register this agent under the host's name. Return the host, and its row as the previous agent left it, if any."""
    _validate_names(options)
    machine, resources = machine_info.name, machine_info.resources
    advisory_locks.acquire(f"host {options.name}")
    previous = Host.objects.filter(name=options.name).first()
    if previous and previous.processes:
        _require_previous_agent_stopped(previous, machine)
    class_name = options.dedicated_to
    dedicated_to = get_by_name(WorkloadClass.objects.all(), class_name, "--dedicated-to") if class_name else None
    host, _ = Host.objects.update_or_create(
        name=options.name,
        defaults={
            "region": get_by_name(Region.objects.all(), options.region, "--region"),
            "zone": options.zone,
            "network_class": options.network_class,
            "dedicated_to": dedicated_to,
            "machine": machine,
            # The previous agent's groups may still be running, and must claim nothing under the new options.
            "state": HostState.STOPPED,
            "cpus": resources.cpus,
            "memory_bytes": resources.memory_bytes,
            "memory_available_bytes": resources.memory_available_bytes,
            "graphics": machine_info.graphics,
            "os_image": machine_info.os_image,
            "provisional_limit": limits.provisional_limit(resources.cpus, resources.memory_available_bytes),
            "emergency_memory": settings.EMERGENCY_MEMORY,
            "short_since": None,
            "ready_at": None,
            "stages_s": {},
            "sandboxed": None,
            "sandbox_note": "",
            # The previous agent's processes stay recorded until they are known to be dead.
            "processes": [agent, *(previous.processes if previous and previous.machine == machine else [])],
            "joined_at": Now(),
            "heartbeat_at": Now(),
        },
    )
    host.refresh_from_db()
    return host, previous


def _require_previous_agent_stopped(host: Host, machine: str) -> None:
    advice = "Stop it, or choose another name."
    if host.machine == machine:
        if agent := ProcessRef(*host.processes[0]).find():
            raise Conflict(f"The host {host} is running already, as process {agent.pid}. {advice}")
    elif Host.objects.filter(pk=host.pk, heartbeat_at__gt=Now() - HEARTBEAT_TIMEOUT).exists():
        raise HostNameInUse(f"The host {host} is running already, on {host.machine.split()[0]}. {advice}")


def mark_starting(host: Host) -> None:
    HOST_LIFECYCLE.move(host, HostState.STARTING, limit=host.provisional_limit, shape=host.shape)


def mark_ready(host: Host, stages_s: Mapping[str, float]) -> None:
    fields = {"ready_at": Now(), "stages_s": stages_s, "note": ""}
    HOST_LIFECYCLE.move(host, _get_ready_state(host), fields=fields, wake=True, stages_s=stages_s)


def get_releases(
    host: Host, classes: Iterable[WorkloadClass] | None = None, in_force: LimitsInForce | None = None
) -> HostReleases:
    """Return the releases that the host needs and has. Pass `classes` and `in_force` if they are already loaded."""
    in_force = in_force or limits_in_force.load(host.region_id)
    classes = get_eligible_classes(host) if classes is None else classes
    needed = {in_force.get_active_release_id(workload_class.pk) for workload_class in classes}
    return HostReleases(needed, set(Host.releases.through.objects.filter(host=host).values_list("release", flat=True)))


def _get_ready_state(host: Host) -> HostState:
    return HostState.STANDBY if get_releases(host).missing else HostState.READY


def update_standby(host: Host, *, is_missing_release: bool) -> None:
    """Keep a host on standby while it lacks an active release, so a rolling deploy halts with the old hosts serving."""
    if host.state in OPERATIONAL_STATES and is_missing_release != (host.state == HostState.STANDBY):
        HOST_LIFECYCLE.move(host, HostState.STANDBY if is_missing_release else HostState.READY, wake=True)


def set_note(host: Host, note: str) -> None:
    if note != host.note:
        Host.objects.filter(pk=host.pk).update(note=note)
        host.note = note


def mark_stopping(host: Host) -> None:
    HOST_LIFECYCLE.move(host, HostState.STOPPING)


def mark_stopped(host: Host) -> None:
    HOST_LIFECYCLE.move(host, HostState.STOPPED, fields={"processes": []})


def heartbeat(host: Host, sample: HostSample, pace: StartPace, processes: Iterable[ProcessRef]) -> bool:
    """Record a heartbeat and refresh `host`. Return false if another agent has taken its name in the meantime."""
    memory, disk = sample.resources.memory_available_bytes, sample.disk_free_bytes
    figures = memory, disk, sample.cpu_busy, sample.cpu_pressure, str(pace.shortage), pace.interval_s
    pids = sample.resources.pids
    pids_max, pids_available = (pids.limit, pids.available) if pids else (None, None)
    params = [*figures, pids_max, pids_available, json.dumps(list(processes)), host.pk, host.joined_at]
    has_shortage_changed = pace.shortage != host.shortage
    with transaction.atomic() if has_shortage_changed else nullcontext():
        rows = raw_sql.fetch_all(sql.HOST_HEARTBEAT, params)
        if rows and has_shortage_changed:
            event_log.record(
                "host.starts_stopped" if pace.shortage else "host.starts_resumed",
                host.name,
                wake=True,
                shortage=pace.shortage or host.shortage,
                memory_available_bytes=memory,
                disk_free_bytes=disk,
                pids_available=pids_available,
            )
    for stored in (sql.HOST.read(iter(row)) for row in rows):
        for field in Host._meta.concrete_fields:
            setattr(host, field.attname, getattr(stored, field.attname))
    return bool(rows)


def revive(host: Host) -> bool:
    """Return a host that was marked lost to service, now that its heartbeats have resumed."""
    if host.state != HostState.LOST:
        return False
    return HOST_LIFECYCLE.move(host, _get_ready_state(host) if host.ready_at else HostState.STARTING, wake=True)


@transaction.atomic
def mark_silent_as_lost() -> None:
    for host in silent_for(HEARTBEAT_TIMEOUT).select_for_update(no_key=True, skip_locked=True):
        HOST_LIFECYCLE.move(host, HostState.LOST)
