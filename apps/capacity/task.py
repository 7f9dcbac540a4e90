"""The django-q2 task that carries out a measurement, on the host that it measures."""

import logging

from django import db

from apps.capacity import measurements, mixing, paces
from apps.capacity.evidence import Evidence
from apps.capacity.models import Measurement
from apps.capacity.procedure import Procedure, Tell
from apps.capacity.rig import Ended, Inconclusive, Interrupted, Rig
from apps.core.errors import Refusal
from apps.jobs import trials
from apps.policies.models import WorkloadClass

logger = logging.getLogger(__name__)

_OUTSIDE_S = 8
"""Of the time that a quick run may take, what goes to starting this task and to the command that follows it."""


def run_measurement(measurement_id: int) -> None:
    measurement = Measurement.objects.get(pk=measurement_id)
    evidence = measurement.evidence

    def tell(progress: str) -> None:
        measurements.report(measurement, evidence, progress)

    try:
        _carry_out(measurement, evidence, tell)
    except Ended:
        return
    except (Refusal, Interrupted) as reason:
        measurements.cut_off(measurement, str(reason))
    except Inconclusive as reason:
        measurements.conclude(measurement, evidence, doubt=str(reason))
    except (db.OperationalError, db.InterfaceError):
        db.connection.close()  # if the database is still away, the reservation lapses
        measurements.cut_off(measurement, "The database did not answer.")
    except Exception:
        logger.exception("%s failed.", measurement)
        measurements.cut_off(measurement, "Loadline failed; the worker's log has the cause.")
    else:
        measurements.conclude(measurement, evidence)


def _carry_out(measurement: Measurement, evidence: Evidence, tell: Tell) -> None:
    pace, region, release = paces.QUICK if measurement.quick else paces.FULL, measurement.region, measurement.release
    rig = Rig(measurement.reservation, pace.expected_s)
    what = trials.rehearsal(measurement.workload_class, region)
    rig.take(paces.longest_s(quick=measurement.quick, timeout_s=what.timeout_s) - _OUTSIDE_S, tell)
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
