"""Finding overtaken requests among many. Judging one takes several queries, so only those in doubt are judged."""

from django.db.models import Exists, OuterRef

from apps.capacity.limits import services
from apps.capacity.models import LimitRequest
from apps.core.models import Event

MAY_BE_OVERTAKEN = Exists(
    Event.objects.filter(
        kind__in=["class.limit_lowered", "class.limit_approved", "class.limit_ended"],
        subject=OuterRef("measurement__workload_class__name"),
        at__gte=OuterRef("requested_at"),
    )
)
"""For a queryset of requests: a limit of its class has changed since it was made."""


def is_overtaken(request_id: int, *, may_be_overtaken: bool) -> bool:
    return may_be_overtaken and services.is_overtaken(
        LimitRequest.objects.select_related("measurement").get(pk=request_id)
    )
