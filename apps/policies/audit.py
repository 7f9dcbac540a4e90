"""The audit log of policy changes: who changed what, and why."""

import json
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Q, QuerySet
from django.utils.crypto import salted_hmac

from apps.core.errors import Invalid
from apps.core.events import event_log
from apps.core.models import Event
from apps.policies.models import WorkloadClass

MAX_REASON_LENGTH = 500


def clean_reason(text: str) -> str:
    reason = " ".join(text.split())
    if len(reason) > MAX_REASON_LENGTH or not reason.isprintable():
        raise Invalid(f"Must be at most {MAX_REASON_LENGTH} printable characters.", "reason")
    return reason


def log(kind: str, subject: object, actor: User, reason: str = "", /, **data: Any) -> None:
    reason_field = {"reason": reason} if (reason := clean_reason(reason)) else {}
    event_log.record(kind, subject, actor=actor, wake=True, **data, **reason_field)


def fingerprint(place: str, value: Any) -> str:
    """Return a short hash that shows that a private value changed. It is keyed, so it cannot confirm a guess."""
    return "#" + salted_hmac(place, json.dumps(value, sort_keys=True), algorithm="sha256").hexdigest()[:8]


def get_class_history(workload_class: WorkloadClass) -> QuerySet[Event]:
    """Return the events in which a user changed the class or its profile approvals, newest first."""
    own = Q(kind__startswith="class.", subject=workload_class.name)
    approvals = Q(kind__startswith="profile.approv", data__contains={"class": workload_class.name})
    return Event.objects.exclude(actor="").filter(own | approvals).order_by("-id")
