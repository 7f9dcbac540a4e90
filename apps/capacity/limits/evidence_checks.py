"""Check whether a measurement supports a requested limit."""

import math

from apps.capacity import conditions
from apps.capacity.evidence import Recommendation
from apps.capacity.measurement import services as measurement_services
from apps.capacity.models import Measurement
from apps.core.errors import AboveEvidence, EvidenceMissing, EvidenceStale, Refusal


def require_recommendation(measurement: Measurement) -> Recommendation:
    if measurement.recommended_limit is None or not (recommendation := measurement.evidence.recommendation):
        what = "confirms classes together" if measurement.mix else f"is {measurement.state}"
        raise EvidenceMissing(f"{measurement} {what}, and recommends no limit.", "measurement")
    return recommendation


def find_refusal(measurement: Measurement, per_host: int, per_group: int) -> Refusal | None:
    recommended = require_recommendation(measurement)
    if changes := conditions.find_changes(measurement):
        why = " ".join(change.message for change in changes)
        return EvidenceStale(f"{measurement} is stale. {why} Measure again.", "measurement")
    if per_host > recommended.per_host:
        return AboveEvidence(f"The evidence supports {recommended.per_host} per host at most.", "per_host")
    layouts = measurement.evidence.layouts
    tried = [layout.per_group for layout in layouts if not layout.missed and layout.concurrency == recommended.per_host]
    most, least = max([recommended.per_group, *tried]), min([recommended.per_group, *tried])
    if per_group > most:
        return AboveEvidence(f"The evidence supports {most} per group at most.", "per_group")
    # Smaller groups mean more browsers, whose memory nobody has measured.
    if (groups := math.ceil(per_host / per_group)) > (measured := math.ceil(recommended.per_host / least)):
        return AboveEvidence(f"That takes {groups} groups, and the evidence supports {measured} at most.", "per_group")
    return _find_newer_evidence_refusal(measurement, per_host)


def _find_newer_evidence_refusal(measurement: Measurement, per_host: int) -> Refusal | None:
    """Return a refusal if a newer measurement supports less, so that nobody can cite the best of several runs."""
    alike = measurement_services.get_recommending_measurements(measurement.workload_class).filter(
        region=measurement.region_id, release=measurement.release_id, shape=measurement.shape, pk__gt=measurement.pk
    )
    if not (newer := next((other for other in alike if not conditions.find_changes(other)), None)):
        return None
    recommended = require_recommendation(newer)
    if recommended.per_host < per_host:
        return AboveEvidence(f"{newer} is newer, and supports {recommended.per_host} per host at most.", "per_host")
    if recommended.ceiling and recommended.ceiling < (require_recommendation(measurement).ceiling or math.inf):
        message = f"{newer} is newer, and found a ceiling of {recommended.ceiling} for the whole fleet. Cite that one."
        return AboveEvidence(message, "measurement")
    return None
