"""Create incidents, alerts and readings directly in the database."""

from django.utils import timezone

from apps.fleet.models import Level, Restraint
from apps.incidents import periods
from apps.incidents.models import Alert, Incident, Reading


def add_incident(host, level=Level.OUT, **fields):
    """Create an incident on a host, with its restraint."""
    fields["figures"] = {"subjects": {}, "releases": [], "images": [], "shapes": [], "groups": []}
    incident = Incident.objects.create(cause="memory", host=host, summary="8% of its memory is free.", **fields)
    Restraint.objects.create(incident_id=incident.pk, host=host, level=level)
    return incident


def add_alert(workload_class):
    now = timezone.now()
    return Alert.objects.create(
        kind="queue_age",
        workload_class=workload_class,
        summary="Its oldest job has waited longer at every reading.",
        action="drain",
        command=f"loadline drain class {workload_class}",
        **dict.fromkeys(("raised_at", "seen_at", "told_at"), now),
    )


def add_readings(scope, subject, count, figures, *, without=()):
    """Create readings that end now. `figures` returns the fields of each from its index."""
    now, period = timezone.now(), periods.to_timedelta(1)
    Reading.objects.bulk_create(
        Reading(
            scope=scope, subject=subject, at=now - (count - 1 - index) * period, span_s=period.seconds, **figures(index)
        )
        for index in range(count)
        if index not in without
    )
