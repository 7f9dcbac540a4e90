"""Limit the number and the age of waiting deliveries, and delete old ones."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

from django.db import transaction
from django.db.models import Count, Exists, Min, OuterRef, QuerySet
from django.db.models.functions import Greatest, Now

from apps.core.db import advisory_locks
from apps.core.events import event_log
from apps.notifications import subscription_health
from apps.notifications.models import Delivery, DeliveryState, FailureReason, Reason, Receiver


class BacklogLimits(NamedTuple):
    per_receiver: int
    overall: int


LIMITS = {False: BacklogLimits(10_000, 100_000), True: BacklogLimits(1000, 10_000)}
"""Keyed by whether deliveries are urgent, so that a flood of other events cannot displace an alert."""
MAX_AGE = timedelta(days=1)
MAX_DELAY = timedelta(minutes=10)
RETENTION = {DeliveryState.DELIVERED: timedelta(days=3), DeliveryState.GIVEN_UP: timedelta(days=14)}
MAX_RETAINED = 100_000
_BATCH_SIZE = 5000


def lock() -> None:
    """Take the lock that guards every multi-statement change to deliveries, receivers and lanes."""
    advisory_locks.acquire("deliveries")


def get_waiting() -> QuerySet[Delivery]:
    return Delivery.objects.filter(state=DeliveryState.WAITING)


def count_by_receiver(is_urgent: bool) -> dict[int, int]:
    return dict(get_waiting().filter(is_urgent=is_urgent).values_list("receiver").annotate(size=Count("*")))


def compute_excess(backlogs: Mapping[int, int], bounds: BacklogLimits) -> dict[int, int]:
    """Return how many deliveries to drop for each receiver. The longest backlogs are cut first."""
    room, over = bounds.overall, {}
    for index, (receiver, size) in enumerate(sorted(backlogs.items(), key=lambda item: item[1])):
        kept = min(size, bounds.per_receiver, room // (len(backlogs) - index))
        room -= kept
        if kept < size:
            over[receiver] = size - kept
    return over


def trim(is_urgent: bool) -> None:
    for receiver, count in compute_excess(count_by_receiver(is_urgent), LIMITS[is_urgent]).items():
        oldest = get_waiting().filter(receiver=receiver, is_urgent=is_urgent).order_by("queued_at", "pk")[:count]
        give_up(Delivery.objects.filter(pk__in=oldest.values("pk")), Reason.BACKLOG_FULL)


def give_up(deliveries: QuerySet[Delivery], reason: Reason, error: str = "") -> None:
    """Mark the waiting deliveries as given up, and record the failure. The caller holds the lock."""
    by_receiver = defaultdict(list)
    for receiver_id, pk in deliveries.filter(state=DeliveryState.WAITING).values_list("receiver", "pk"):
        by_receiver[receiver_id].append(pk)
    counts: Counter[str] = Counter()
    for receiver in Receiver.objects.filter(pk__in=by_receiver).select_related("subscription"):
        of_receiver = Delivery.objects.filter(pk__in=by_receiver[receiver.pk], state=DeliveryState.WAITING)
        counts[str(receiver)] += of_receiver.update(state=DeliveryState.GIVEN_UP, reason=reason, ended_at=Now())
        if reason not in (Reason.DISABLED, Reason.RESTORED):  # these are not the receiver's failures
            subscription_health.record_failure(receiver.pk, FailureReason(reason), error)
    for name, count in counts.items():
        event_log.record("delivery.given_up", name, reason=reason, deliveries=count)


@transaction.atomic
def check_receivers() -> None:
    """Find the failures that no attempt reports: faults in the configuration, and deliveries that only wait."""
    lock()
    of_receiver, cutoff = Delivery.objects.filter(receiver=OuterRef("pk")), Now() - MAX_DELAY
    delayed = Receiver.objects.filter(
        Exists(of_receiver.filter(state=DeliveryState.WAITING, queued_at__lt=cutoff)),
        ~Exists(of_receiver.filter(state=DeliveryState.DELIVERED, ended_at__gt=cutoff)),
        failing_since=None,
    )
    for receiver_id in delayed.values_list("pk", flat=True):
        subscription_health.record_failure(receiver_id, FailureReason.DELAYED)
    subscription_health.announce_changes()


def delete_old_deliveries() -> bool:
    """Give up deliveries that waited too long, and delete those past retention. Return true if more remain."""
    if not Receiver.objects.exists():
        return False
    with transaction.atomic():
        lock()
        old = list(get_waiting().filter(queued_at__lt=Now() - MAX_AGE).values_list("pk", flat=True)[:_BATCH_SIZE])
        give_up(Delivery.objects.filter(pk__in=old), Reason.TOO_OLD)
        removed = [len(old)]
        for state, kept in RETENTION.items():
            ended = Delivery.objects.filter(state=state, ended_at__isnull=False).values("pk")
            surplus = ended.filter(is_urgent=False).order_by("-ended_at")[MAX_RETAINED : MAX_RETAINED + _BATCH_SIZE]
            for gone in (ended.filter(ended_at__lt=Now() - kept)[:_BATCH_SIZE], surplus):
                removed.append(Delivery.objects.filter(pk__in=gone).delete()[0])
        unused = Receiver.objects.filter(~Exists(Delivery.objects.filter(receiver=OuterRef("pk"))), subscription=None)
        Receiver.objects.filter(pk__in=unused.values("pk")[:_BATCH_SIZE]).delete()
    return _BATCH_SIZE in removed


class BacklogStats(NamedTuple):
    by_state: dict[str, int]
    """The number of stored deliveries in each state."""
    oldest_due_s: float
    """How long the oldest due delivery has waited for its lane, not counting back-off or time set aside."""


def get_stats() -> BacklogStats:
    counts = dict(Delivery.objects.values_list("state").annotate(count=Count("*")))
    age = get_waiting().aggregate(age=Now() - Min(Greatest("due_at", "receiver__aside_until")))["age"] or timedelta()
    return BacklogStats({state: counts.get(state, 0) for state in DeliveryState.values}, max(0, age.total_seconds()))
