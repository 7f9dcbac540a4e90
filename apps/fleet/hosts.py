"""Hosts joining, being heard from, and leaving."""

from collections.abc import Iterable
from dataclasses import dataclass

from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now

from apps.browser.resources import Resources
from apps.core import locks
from apps.core.errors import Conflict, Invalid
from apps.core.fields import validate_name
from apps.core.lookup import named
from apps.core.processes import ProcessRef
from apps.fleet import limits
from apps.fleet.models import HOST, SILENCE, Host, HostState
from apps.policies.models import Region, WorkloadClass


@dataclass(frozen=True)
class Declaration:
    """What an operator says of a host when starting it."""

    name: str
    region: str = "local"
    zone: str = ""
    network_class: str = ""
    dedicated_to: str = ""


class HeardElsewhere(Conflict):
    pass


def live() -> QuerySet[Host]:
    return Host.objects.filter(state=HostState.ACTIVE, heartbeat_at__gt=Now() - SILENCE)


def _check_names(declared: Declaration) -> None:
    optional = {"--zone": declared.zone, "--network-class": declared.network_class}
    for option, value in ({"--host": declared.name} | {key: it for key, it in optional.items() if it}).items():
        try:
            validate_name(value)
        except ValidationError as error:
            raise Invalid(error.messages[0], option) from None


@transaction.atomic
def enrol(declared: Declaration, machine: str, resources: Resources, agent: ProcessRef) -> tuple[Host, Host | None]:
    """Takes the host's name for this agent. Also gives the host as its last agent left it, if it had one."""
    _check_names(declared)
    locks.hold(f"host {declared.name}")
    before = Host.objects.filter(name=declared.name).first()
    if before and before.processes:
        _require_gone(before, machine)
    dedicated_to = declared.dedicated_to and named(WorkloadClass.objects.all(), declared.dedicated_to, "--dedicated-to")
    host, _ = Host.objects.update_or_create(
        name=declared.name,
        defaults={
            "region": named(Region.objects.all(), declared.region, "--region"),
            "zone": declared.zone,
            "network_class": declared.network_class,
            "dedicated_to": dedicated_to or None,
            "machine": machine,
            # The last agent's groups may still live, and must claim nothing under the new declaration.
            "state": HostState.STOPPED,
            "cpus": resources.cpus,
            "memory_bytes": resources.memory_bytes,
            "memory_available_bytes": resources.memory_available_bytes,
            "limit": limits.provisional_limit(resources.cpus, resources.memory_available_bytes),
            "sandboxed": None,
            "sandbox_note": "",
            # What the last agent left stays on record until it is known dead.
            "processes": [agent, *(before.processes if before and before.machine == machine else [])],
            "joined_at": Now(),
            "heartbeat_at": Now(),
        },
    )
    host.refresh_from_db()
    return host, before


def _require_gone(host: Host, machine: str) -> None:
    advice = "Stop it, or choose another name."
    if host.machine == machine:
        if agent := ProcessRef(*host.processes[0]).find():
            raise Conflict(f"The host {host} is running already, as process {agent.pid}. {advice}")
    elif Host.objects.filter(pk=host.pk, heartbeat_at__gt=Now() - SILENCE).exists():
        raise HeardElsewhere(f"The host {host} is running already, on {host.machine.split()[0]}. {advice}")


def activate(host: Host) -> None:
    HOST.move(host, HostState.ACTIVE, wake=True, limit=host.limit, limit_basis=host.limit_basis)


def drain(host: Host) -> None:
    HOST.move(host, HostState.DRAINING)


def stop(host: Host) -> None:
    HOST.move(host, HostState.STOPPED, fields={"processes": []})


def heartbeat(host: Host, resources: Resources, processes: Iterable[ProcessRef]) -> bool:
    """False if another agent has taken the name while this one was silent."""
    return bool(
        Host.objects.filter(pk=host.pk, joined_at=host.joined_at).update(
            heartbeat_at=Now(), memory_available_bytes=resources.memory_available_bytes, processes=list(processes)
        )
    )


def revive(host: Host) -> None:
    """For a host that was taken for lost, and is heard from again."""
    if Host.objects.filter(pk=host.pk, state=HostState.LOST).exists():
        activate(host)


@transaction.atomic
def mark_silent_as_lost() -> None:
    silent = Host.objects.filter(state__in=HOST.sources[HostState.LOST], heartbeat_at__lte=Now() - SILENCE)
    for host in silent.select_for_update(no_key=True, skip_locked=True):
        HOST.move(host, HostState.LOST)
