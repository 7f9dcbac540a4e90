"""The django-q2 task that carries out a measurement, on the host that it measures."""

from functools import partial

from apps.capacity import measurements, mixing, paces
from apps.capacity.endings import OUTSIDE_S, Ended, reported
from apps.capacity.evidence import Evidence
from apps.capacity.models import Measurement
from apps.capacity.procedure import Procedure, Tell
from apps.capacity.rig import Rig
from apps.jobs import trials
from apps.policies.models import WorkloadClass


def run_measurement(measurement_id: int) -> None:
    measurement = Measurement.objects.get(pk=measurement_id)
    evidence = measurement.evidence
    conclude = partial(measurements.conclude, measurement, evidence)
    with reported(measurement, inconclusive=conclude, cut_off=partial(measurements.cut_off, measurement)):
        _carry_out(measurement, evidence, partial(measurements.report, measurement, evidence))
        conclude()


def _carry_out(measurement: Measurement, evidence: Evidence, tell: Tell) -> None:
    pace, region, release = paces.QUICK if measurement.quick else paces.FULL, measurement.region, measurement.release
    rig = Rig(measurement.reservation, pace.expected_s)
    what = trials.rehearsal(measurement.workload_class, region)
    rig.take(paces.longest_s(quick=measurement.quick, timeout_s=what.timeout_s) - OUTSIDE_S, tell)
    if not measurements.begin(measurement):
        raise Ended
    if not measurement.mix:
        Procedure(rig, what, release, pace, evidence, tell).carry_out()
        return
    classes = {
        trials.rehearsal(it, region): measurements.recommendation_for(it, measurement.host, release)
        for it in WorkloadClass.objects.filter(name__in=measurement.mix).order_by("name")
    }
    mixing.confirm(rig, classes, measurement.mix, release, pace, evidence, tell)
