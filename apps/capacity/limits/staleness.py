"""Mark limits whose evidence is stale, and log an event for their owners. A stale limit stays in force."""

from django.db import transaction
from django.db.models import Max, Q

from apps.capacity import conditions
from apps.capacity.limits.services import get_limits_in_force
from apps.capacity.models import LimitRequest, Measurement, Staleness
from apps.core.approval_requests import RequestState
from apps.core.db import advisory_locks
from apps.core.events import event_log
from apps.fleet.models import LimitBasis
from apps.policies.models import Release


def update_staleness() -> None:
    """Check the measurements behind limits in force and pending requests, and the newest for each scope."""
    scopes = Measurement.objects.exclude(recommended_limit=None).values("workload_class", "region", "release", "shape")
    newest = [row["newest"] for row in scopes.annotate(newest=Max("pk"))]
    cited = get_limits_in_force().values("request__measurement")
    requested = LimitRequest.objects.filter(state=RequestState.PENDING).values("measurement")
    watched = Measurement.objects.filter(Q(pk__in=newest) | Q(pk__in=cited) | Q(pk__in=requested))
    recorded_causes = dict(Staleness.objects.filter(measurement__in=watched).values_list("measurement", "causes"))
    related = ("workload_class__isolation", "workload_class__profile", "workload_class__owner", "region", "release")
    for measurement in watched.select_related(*related):
        causes = sorted({change.cause for change in conditions.find_changes(measurement)})
        if causes != recorded_causes.get(measurement.pk, []):
            _record_causes(measurement, causes)


@transaction.atomic
def _record_causes(measurement: Measurement, causes: list[str]) -> None:
    # Several hosts may find the change, and only one must log it.
    advisory_locks.acquire(f"staleness of {measurement.pk}")
    record, _ = Staleness.objects.get_or_create(measurement=measurement, defaults={"causes": []})
    if record.causes == causes:
        return
    record.causes = causes
    record.save()
    limits = get_limits_in_force().filter(request__measurement=measurement)
    has_limit = bool(limits.update(basis=LimitBasis.STALE if causes else LimitBasis.APPROVED))
    workload_class = measurement.workload_class
    in_force = has_limit and measurement.release == Release.objects.active_for(workload_class, measurement.region)
    data = {"class": workload_class.name, "owner": workload_class.owner.username, "limit_in_force": in_force}
    kind = "measurement.stale" if causes else "measurement.current"
    event_log.record(kind, measurement.pk, actor=None, wake=False, causes=causes, **data)
