"""Find the pending requests that a later lowering has overtaken, without several queries for each request."""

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
"""An annotation for limit requests: true if a limit of the class has changed since the request was made."""


def is_overtaken(request_id: int, *, may_be_overtaken: bool) -> bool:
    requests = LimitRequest.objects.select_related("measurement")
    return may_be_overtaken and services.is_overtaken(requests.get(pk=request_id))
