"""Applying a limit's action when a host's available memory falls below its threshold, and ending it on recovery."""

from collections.abc import Iterable
from datetime import timedelta

from django.db import transaction
from django.db.models import Q
from django.db.models.functions import Now

from apps.core.events import event_log
from apps.core.states import Mode
from apps.fleet import hosts
from apps.fleet.limits import EffectiveLimit
from apps.fleet.limits_in_force import LimitsInForce
from apps.fleet.models import Breach, Host, MarginAction
from apps.policies.models import WorkloadClass

RECOVERY_TIME = timedelta(seconds=60)


def update_breaches(host: Host, classes: Iterable[WorkloadClass], in_force: LimitsInForce) -> None:
    """Open, update or close each class's breach on the host. `host` must have its latest memory sample."""
    is_any_short = bool(host.shortage) and not _is_on_trial(host, in_force)
    for workload_class in classes:
        limit = in_force.get_configured_limit(host, workload_class.pk)
        is_short = host.memory_share < limit.emergency_memory and not _is_on_trial(host, in_force)
        is_any_short |= is_short
        if (host.pk, workload_class.pk) in in_force.breaches:
            _update_breach(host, workload_class, in_force, is_short=is_short)
        elif is_short:
            _open_breach(host, workload_class, limit, in_force)
    if is_any_short != (host.short_since is not None):
        Host.objects.filter(pk=host.pk).update(short_since=Now() if is_any_short else None)


def get_emergency_threshold(host: Host, classes: Iterable[WorkloadClass], in_force: LimitsInForce) -> float:
    """Return the highest emergency memory threshold that applies on the host."""
    limits = (in_force.get_configured_limit(host, workload_class.pk) for workload_class in classes)
    return max([host.emergency_memory, *(limit.emergency_memory for limit in limits)])


def _is_on_trial(host: Host, in_force: LimitsInForce) -> bool:
    """Return true if the host is running a trial, or its last sample still includes a trial's browsers.

    A trial uses up memory on purpose, so only the host's own threshold applies to it.
    """
    reserved = in_force.reservations.get(host.pk)
    in_sample = host.groups.filter(Q(closed_at=None) | Q(closed_at__gt=host.heartbeat_at), reservation__isnull=False)
    return bool(reserved and reserved.is_held) or in_sample.exists()


def _has_other_host(host: Host, workload_class: WorkloadClass, in_force: LimitsInForce) -> bool:
    return any(
        other != host and not other.shortage and (other.pk, workload_class.pk) not in in_force.breaches
        for other in hosts.get_serving(host.region_id, workload_class, in_force)
    )


@transaction.atomic
def _open_breach(host: Host, workload_class: WorkloadClass, limit: EffectiveLimit, in_force: LimitsInForce) -> None:
    action = limit.on_margin_lost
    is_diverted = action == MarginAction.DIVERT and _has_other_host(host, workload_class, in_force)
    Breach.objects.create(host=host, workload_class=workload_class, action=action, is_diverted=is_diverted)
    figures = {"memory_share": round(host.memory_share, 3), "threshold": limit.emergency_memory}
    data = {"class": workload_class.name, "action": action, "diverted": is_diverted, **figures}
    event_log.record("host.margin_lost", host.name, actor=None, wake=True, **data)
    if action == MarginAction.DRAIN and Host.objects.filter(pk=host.pk, mode=Mode.SERVING).update(mode=Mode.DRAINING):
        event_log.record("host.draining", host.name, wake=True, was=Mode.SERVING, reason="margin_lost")


@transaction.atomic
def _update_breach(host: Host, workload_class: WorkloadClass, in_force: LimitsInForce, *, is_short: bool) -> None:
    breach = Breach.objects.filter(host=host, workload_class=workload_class, ended_at=None)
    if is_short:
        breach.update(short_at=Now())
    elif breach.filter(short_at__lt=Now() - RECOVERY_TIME).update(ended_at=Now()):
        event_log.record("host.margin_restored", host.name, actor=None, wake=True, **{"class": workload_class.name})
        return
    action, was_diverted = in_force.breaches[host.pk, workload_class.pk]
    if action == MarginAction.DIVERT and was_diverted != _has_other_host(host, workload_class, in_force):
        breach.update(is_diverted=not was_diverted)
        data = {"class": workload_class.name, "diverted": not was_diverted}
        event_log.record("host.diversion_changed", host.name, actor=None, wake=True, **data)
