"""Giving a host to trial jobs alone, and making sure that it comes back."""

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
from apps.jobs.lifecycle import leases
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import OPEN_STATES, Job, JobState
from apps.policies.models import Release, WorkloadClass

INITIAL_DURATION = timedelta(seconds=60)
"""For its owner's process to start."""


def live() -> QuerySet[Reservation]:
    return Reservation.objects.exclude(state=ReservationState.ENDED)


def get_task_queue_name(reservation_id: int) -> str:
    """For its owner's task. A cluster reads ahead, so one that is being killed would take the next owner's along."""
    return f"trials:{reservation_id}"


@transaction.atomic
def reserve(actor: User, host: Host, release: Release, purpose: str, expected_s: float) -> Reservation:
    Host.objects.select_for_update(no_key=True).get(pk=host.pk)  # after which every claim sees the reservation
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
    """False once it has lapsed or ended."""
    times = {"lapses_at": Now() + leases.DURATION, "expected_end_at": Now() + timedelta(seconds=expected_s)}
    return bool(live().filter(pk=reservation.pk, lapses_at__gt=Now()).update(**times))


def get_dependent_classes(host: Host, besides: Iterable[Host] = ()) -> list[WorkloadClass]:
    """Those that would have no host while this one, and those `besides`, are reserved."""
    in_force = limits_in_force.load(host.region_id)
    return [
        it
        for it in (hosts.get_eligible_classes(host) if host.mode == Mode.SERVING else [])
        if not set(hosts.get_serving(host.region_id, it, in_force)) - {host, *besides}
    ]


def count_remaining_jobs(host: Host, within_s: float) -> int:
    """The jobs that run on it, and those that only it could run and that are due or would expire `within_s`."""
    classes = [it for it in get_dependent_classes(host) if it.mode != Mode.PAUSED]
    queued = Job.objects.filter(
        Q(queued_at__lte=Now()) | Q(start_by__lte=Now() + timedelta(seconds=within_s)),
        state=JobState.QUEUED,
        trial_host=None,
        region=host.region_id,
        workload_class__in=classes,
    )
    # One statement, or a job that moves between the queue and a slot could be missed in both.
    return queued.values("pk").union(leases.holding_slots().filter(group__host=host).values("job"), all=True).count()


@transaction.atomic
def hold_when_idle(reservation: Reservation, expected_s: float) -> int:
    """Takes the host once it has finished its work. Gives the number of jobs that it is still waiting for."""
    host = Host.objects.select_for_update(no_key=True).get(pk=reservation.host_id)
    if left := count_remaining_jobs(host, expected_s):
        return left
    if live().filter(pk=reservation.pk, state=ReservationState.WAITING).update(state=ReservationState.HELD):
        event_log.record("host.held", host.name, wake=True, purpose=reservation.purpose)
    return 0


def set_trial_limits(reservation: Reservation, release: Release, limits: Mapping[int, EffectiveLimit]) -> None:
    """Sets the trial limits, by the id of the class. The agent opens and closes groups to match."""
    stored = {class_id: [it.per_host, it.per_group, it.carried] for class_id, it in limits.items()}
    live().filter(pk=reservation.pk).update(release=release, limits=stored)
    event_log.notify_hosts("host.trial_limit", reservation.host.name)


@transaction.atomic
def end(reservation: Reservation, why: str) -> None:
    """Returns the host to service. Harmless when repeated."""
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
    # The queued ones first, or they would take the slots of those that are stopped.
    for job_id in unfinished.order_by("state").values_list("pk", flat=True):
        job_transitions.request_cancellation(job_id)


@transaction.atomic
def end_expired() -> None:
    for reservation in live().filter(lapses_at__lte=Now()).select_for_update(no_key=True, skip_locked=True):
        end(reservation, "lapsed")
