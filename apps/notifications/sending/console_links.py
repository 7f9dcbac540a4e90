"""Build the console URL of an event's subject."""

from typing import Any

from django.conf import settings
from django.contrib.auth.models import User

from apps.capacity.models import LimitRequest, Measurement
from apps.core.db.name_lookup import get_name_field
from apps.core.models import Token
from apps.fleet.models import Host
from apps.identities.models import Identity
from apps.incidents.models import Alert, Incident
from apps.jobs.models import Job
from apps.notifications.models import Subscription
from apps.policies.models import Release, WorkloadClass
from apps.rollouts.models import Canary, Comparison

_BY_ID: dict[str, Any] = {
    "job": Job,
    "alert": Alert,
    "incident": Incident,
    "limit_request": LimitRequest,
    "measurement": Measurement,
    "comparison": Comparison,
    "canary": Canary,
    "token": Token,
}
_BY_NAME: dict[str, Any] = {
    "release": Release,
    "class": WorkloadClass,
    "host": Host,
    "identity": Identity,
    "subscription": Subscription,
    "user": User,
}


def get_console_url(kind: str, subject: str) -> str | None:
    """Return the URL, or None if no public URL is set or the subject has been deleted."""
    if not settings.PUBLIC_URL:
        return None
    family = kind.partition(".")[0]
    if model := _BY_NAME.get(family):
        pk = model.objects.filter(**{get_name_field(model): subject}).values_list("pk", flat=True).first()
    else:
        model, pk = _BY_ID[family], subject
    # Built without reverse(), since a worker does not load the console.
    return pk and f"{settings.PUBLIC_URL}/admin/{model._meta.app_label}/{model._meta.model_name}/{pk}/"
