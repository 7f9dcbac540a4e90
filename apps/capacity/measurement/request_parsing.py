"""Build a measurement request from the names that a user gave to the API or a command."""

from collections.abc import Sequence

from apps.capacity.measurement.services import MeasurementRequest
from apps.core.db.name_lookup import get_by_name
from apps.fleet.models import Host
from apps.policies.models import Region, Release, WorkloadClass


def parse_measurement_request(
    name: str, others: Sequence[str], *, quick: bool, host: str | None, region: str | None, release: str | None
) -> MeasurementRequest:
    classes = WorkloadClass.objects.all()
    return MeasurementRequest(
        get_by_name(classes, name, "class"),
        quick=quick,
        host=None if host is None else get_by_name(Host.objects.all(), host, "host"),
        region=None if region is None else get_by_name(Region.objects.all(), region, "region"),
        release=None if release is None else get_by_name(Release.objects.all(), release, "release"),
        together_with=[get_by_name(classes, other, "with") for other in others],
    )
