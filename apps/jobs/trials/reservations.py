"""Reserving a host for trial jobs, and returning it to service when the reservation ends or expires."""

from collections.abc import Iterable, Mapping
from datetime import timedelta

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Now

from apps.core.errors import Conflict
from apps.core.events import event_log
from apps.core.states import Mode
from apps.fleet import groups, hosts, limits_in_force
from apps.fleet.limits import EffectiveLimit
from apps.fleet.models import Host, Reservation, ReservationState
from apps.jobs.lifecycle import leases, transitions
from apps.jobs.models import OPEN_STATES, Job
from apps.policies.models import Release, WorkloadClass

INITIAL_DURATION = timedelta(seconds=60)
"""Long enough for the process that owns the reservation to start and renew it."""


def live() -> QuerySet[Reservation]:
    return Reservation.objects.exclude(state=ReservationState.ENDED)


def expired() -> QuerySet[Reservation]:
    return live().filter(lapses_at__lte=Now())


def get_task_queue_name(reservation_id: int) -> str:
    """Return the name of the django-q2 queue for the reservation's task.

    Each reservation has its own, because a cluster prefetches: one that is being killed would lose the next task.
    """
    return f"trials:{reservation_id}"


@transaction.atomic
def reserve(actor: User, host: Host, release: Release, purpose: str, expected_s: float) -> Reservation:
    Host.objects.select_for_update(no_key=True).get(pk=host.pk)  # every later claim will see the reservation
    if other := live().filter(host=host).first():
        raise Conflict(f"The host {host} is reserved already, for {other.purpose}.", "host")
    reservation = Reservation.objects.create(
        host=host,
        release=release,
        purpose=purpose,
        expected_end_at=Now() + timedelta(seconds=expected_s),
        lapses_at=Now() + INITIAL_DURATION,
    )
    event_log.record("host.reserved", host.name, actor=actor, wake=True, purpose=purpose, expected_s=round(expected_s))
    return reservation


def renew(reservation: Reservation, expected_s: float) -> bool:
    """Extend the reservation. Return false if it has expired or ended."""
    times = {"lapses_at": Now() + leases.DURATION, "expected_end_at": Now() + timedelta(seconds=expected_s)}
    return bool(live().filter(pk=reservation.pk, lapses_at__gt=Now()).update(**times))


def get_dependent_classes(host: Host, besides: Iterable[Host] = ()) -> list[WorkloadClass]:
    """Return the classes that would have no host while this host and those in `besides` are reserved."""
    in_force = limits_in_force.load(host.region_id)
    return [
        workload_class
        for workload_class in (hosts.get_eligible_classes(host) if host.mode == Mode.SERVING else [])
        if not set(hosts.get_serving(host.region_id, workload_class, in_force)) - {host, *besides}
    ]


def count_remaining_jobs(host: Host, within_s: float) -> int:
    """Count the host's running jobs, plus queued jobs that only it can run and that are due or expire in `within_s`."""
    classes = [dependent for dependent in get_dependent_classes(host) if dependent.mode != Mode.PAUSED]
    is_urgent = Q(queued_at__lte=Now()) | Q(start_by__lte=Now() + timedelta(seconds=within_s))
    queued = Job.objects.queued().without_trials().filter(is_urgent, region=host.region_id, workload_class__in=classes)
    # One statement, or a job that moves between the queue and a slot could be missed in both.
    return queued.values("pk").union(leases.holding_slots().filter(group__host=host).values("job"), all=True).count()


@transaction.atomic
def hold_when_idle(reservation: Reservation, expected_s: float) -> int:
    """Give the host to the reservation if it has finished its work. Return the number of jobs that remain."""
    host = Host.objects.select_for_update(no_key=True).get(pk=reservation.host_id)
    if remaining := count_remaining_jobs(host, expected_s):
        return remaining
    if live().filter(pk=reservation.pk, state=ReservationState.WAITING).update(state=ReservationState.HELD):
        event_log.record("host.held", host.name, wake=True, purpose=reservation.purpose)
    return 0


def set_trial_limits(reservation: Reservation, release: Release, limits: Mapping[int, EffectiveLimit]) -> None:
    """Set the trial limits, by class id. The agent then opens and closes groups to match."""
    stored = {class_id: [limit.per_host, limit.per_group, limit.carried] for class_id, limit in limits.items()}
    live().filter(pk=reservation.pk).update(release=release, limits=stored)
    event_log.notify_hosts("host.trial_limit", reservation.host.name)


@transaction.atomic
def end(reservation: Reservation, why: str) -> None:
    """End the reservation and return the host to service. Repeated calls do nothing."""
    if not live().filter(pk=reservation.pk).update(state=ReservationState.ENDED, ended_at=Now(), why=why):
        return
    event_log.record("host.returned", reservation.host.name, wake=True, purpose=reservation.purpose, why=why)
    cancel_jobs(reservation)
    for group in groups.open_on(reservation.host).filter(reservation=reservation):
        groups.close_if_pending(group, "trial_ended")
        groups.drain(group, "trial_ended")


def end_on_host(host: Host, why: str) -> None:
    for reservation in live().filter(host=host):
        end(reservation, why)


def cancel_jobs(reservation: Reservation) -> None:
    unfinished = reservation.jobs.filter(state__in=OPEN_STATES, input_removed=False)
    # Queued jobs first, or they would start in the slots that the running ones free.
    for job_id in unfinished.order_by("state").values_list("pk", flat=True):
        transitions.request_cancellation(job_id)


@transaction.atomic
def end_expired() -> None:
    for reservation in expired().select_for_update(no_key=True, skip_locked=True):
        end(reservation, "lapsed")
