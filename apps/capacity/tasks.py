"""The django-q2 task that runs a measurement, on the host that it measures."""

from functools import partial

from apps.capacity.evidence import Evidence
from apps.capacity.loadtest.aborts import OVERHEAD_S, Inconclusive, Interrupted, ReservationEnded, record_abort
from apps.capacity.loadtest.harness import TrialHarness
from apps.capacity.measurement import durations, mixed_classes, warm_comparison
from apps.capacity.measurement import services as measurement_services
from apps.capacity.measurement.procedure import MeasurementProcedure, ProgressCallback
from apps.capacity.models import Measurement
from apps.jobs.trials import services as trials
from apps.policies.models import WorkloadClass


def run_measurement(measurement_id: int) -> None:
    measurement = Measurement.objects.get(pk=measurement_id)
    evidence = measurement.evidence
    conclude = partial(measurement_services.conclude, measurement, evidence)
    interrupt = partial(measurement_services.interrupt, measurement)
    with record_abort(measurement, on_inconclusive=conclude, on_interrupted=interrupt):
        _measure(measurement, evidence, partial(measurement_services.save_progress, measurement, evidence))
        conclude()


def _measure(measurement: Measurement, evidence: Evidence, report_progress: ProgressCallback) -> None:
    host, region, release = measurement.host, measurement.region, measurement.release
    lengths = durations.QUICK if measurement.quick else durations.FULL
    harness = TrialHarness(measurement.reservation, lengths.expected_s)
    trial = trials.build_workload(measurement.workload_class, region)
    longest_s = durations.get_max_duration_s(quick=measurement.quick, timeout_s=trial.timeout_s)
    harness.acquire_host(longest_s - OVERHEAD_S, report_progress)
    if not measurement_services.mark_running(measurement):
        raise ReservationEnded
    if not measurement.mix:
        run = harness, trial, release, lengths, evidence, report_progress
        try:
            MeasurementProcedure(*run).run()
        except Inconclusive as reason:
            # The comparison needs no recommendation, so it is still worth running.
            if measurement.compare_warm and not isinstance(reason, Interrupted):
                warm_comparison.compare(*run)
            raise
        if measurement.compare_warm:
            warm_comparison.compare(*run)
        return
    classes = {
        trials.build_workload(member, region): measurement_services.get_current_recommendation(member, host, release)
        for member in WorkloadClass.objects.filter(name__in=measurement.mix).order_by("name")
    }
    mixed_classes.confirm_together(harness, classes, measurement.mix, release, lengths, evidence, report_progress)
