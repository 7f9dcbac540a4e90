"""Factories for stored measurements and approved limits. They use the services, and no browser."""

import math

from apps.capacity.evidence import (
    Arrivals,
    Bottleneck,
    Cause,
    Cuts,
    Distribution,
    Evidence,
    Lifecycle,
    Miss,
    Objectives,
    Soak,
    Step,
    Usage,
)
from apps.capacity.limits import services as limit_services
from apps.capacity.measurement import analysis, durations, mixed_classes, procedure
from apps.capacity.measurement import services as measurement_services
from apps.capacity.measurement.concurrency_search import SearchBounds
from apps.core.units import MB
from apps.fleet.limits import MAX_PER_GROUP
from apps.policies import permissions
from tests.support.factories.records import PAGE

_PHASES = {
    "queued": 0.01,
    "total": 1,
    "context": 0.1,
    "navigation": 0.6,
    "work": 0.25,
    "close": 0.05,
    "outside": 0.5,
    "connect": 0.02,
}


def distribution(mean_ms):
    shares = {"mean": 1, "p50": 0.95, "p95": 1.3, "p99": 1.5, "max": 1.7}
    return Distribution(**{name: round(mean_ms * share, 1) for name, share in shares.items()})


def step(at, jobs_per_s, *, per_group=None, memory_bytes=64_000 * MB, cpu=0.5, **fields):
    """Return a step with every slot busy. At 0 jobs a second, no job completed."""
    per_group = per_group or math.ceil(at / math.ceil(at / MAX_PER_GROUP))
    groups = math.ceil(at / per_group)
    rest, working = groups * 220 * MB, at * 60 * MB
    free = int(memory_bytes * 0.8)
    usage = Usage(
        available_at_rest_bytes=free - rest,
        available_at_peak_bytes=free - rest - working,
        pss_at_rest_bytes=rest,
        pss_at_peak_bytes=rest + working,
        cpu=cpu,
        cpu_pressure=round(cpu / 3, 3),
        open_files=200 + 40 * at,
        disk_free_bytes=20_000 * MB,
        disk_bytes_per_s=30_000 * jobs_per_s,
        network_bytes_per_s=250_000 * jobs_per_s,
    )
    phases = {name: distribution(1000 * at / jobs_per_s * share) for name, share in _PHASES.items() if jobs_per_s}
    figures = {
        "concurrency": at,
        "per_group": per_group,
        "groups": groups,
        "seconds": 15,
        "busy": round(at * 0.98, 2),
        "completed": round(15 * jobs_per_s),
        "jobs_per_s": round(jobs_per_s, 3),
        "failures": {},
        "error_codes": {},
        "phases_ms": phases,
        "usage": usage,
        "spread": 0.03,
    }
    return Step(**figures | fields)


def _offered(at, rate, **options):
    count = round(15 * rate)
    arrivals = Arrivals(rate=rate, offered=count, started=count, completed=count, dropped=0)
    base = step(at, rate / procedure.FIXED_RATE_SHARE, arrivals=arrivals, **options)
    phases = base.phases_ms | {"response": distribution(base.phases_ms["total"].mean * 1.01)}
    return base.model_copy(update={"jobs_per_s": rate, "completed": count, "phases_ms": phases})


def evidence(limit=6, *, rate=None, bottleneck="cpu", per_group=None, quick=False, begun=None):
    """Throughput grows up to `limit`, and the step above it adds none. `rate` is the confirmed arrival rate.

    A `bottleneck` outside the host (`site`, `route`, `identity`) makes `limit` the fleet's ceiling too.
    """
    begun = begun or Evidence(
        objectives=Objectives(p95_s=2, success_rate=0.99), memory_bytes=4096 * MB, emergency_memory=0.1
    )
    result, cause = begun.model_copy(deep=True), Cause(bottleneck)
    rate = rate or round(procedure.FIXED_RATE_SHARE * 2 * limit, 3)
    best, top_cpu = rate / procedure.FIXED_RATE_SHARE, 0.9 if cause == Cause.CPU else 0.2
    host = {"memory_bytes": result.memory_bytes}
    own = host | {"per_group": per_group, "cpu": top_cpu}
    for at in sorted({1, math.ceil(limit / 3), math.ceil(limit * 2 / 3)} - {limit}):
        share = (at / limit) ** 0.85
        result.steps.append(step(at, best * share, cpu=round(top_cpu * share, 3), **host))
    chosen = step(limit, best, **own)
    result.steps += [chosen, step(math.ceil(limit * 1.5), best * 1.02, cpu=top_cpu, missed=Miss.NO_GROWTH, **host)]
    result.layouts = [chosen]
    if chosen.per_group > 1:
        result.layouts.append(step(limit, best * 0.97, **own | {"per_group": math.ceil(chosen.per_group / 2)}))
    result.fixed_rate = [_offered(limit, rate, **own)]
    pace = durations.QUICK if quick else durations.FULL
    cuts = Cuts(cancelled=4, timed_out=3, close_ms=distribution(40), released=True)
    rounds = [step(limit, best * 0.99, cuts=cuts, **own) for _ in range(pace.soak_rounds)]
    result.soak = Soak(rounds=rounds, residual_bytes=[soak_round.usage.pss_at_rest_bytes for soak_round in rounds])
    job_s = round(result.steps[0].mean_s(), 3)
    result.lifecycle = Lifecycle(
        launch_s=1.4,
        cold_job_s=2 * job_s,
        warm_job_s=job_s,
        idle_s=pace.idle_s,
        cpu_when_idle=0.02,
        job_after_idle_s=job_s,
        shutdown_s=0.6,
    )
    explanation = f"At {result.steps[-1].concurrency} at once, the added time was spent on the {cause}."
    result.bottleneck = Bottleneck(cause=cause, explanation=explanation)
    result.left_out = list(pace.left_out)
    bounds = SearchBounds(margin_bytes=result.margin_share * result.memory_bytes)
    result.recommendation = analysis.build_recommendation(result, chosen, bounds)
    return result


def begun(workload_class, host, *, by=None, **asked):
    """A running measurement. A class without a representative job is given one. `asked` is as in `Asked`."""
    if workload_class.representative is None:
        workload_class.representative = {"url": PAGE}
        workload_class.save(update_fields=["representative"])
    wanted = measurement_services.MeasurementRequest(workload_class, host=host, **asked)
    measurement = measurement_services.start(by or workload_class.owner, wanted, confirmed=True)
    assert measurement_services.mark_running(measurement)
    measurement.refresh_from_db()
    return measurement


def measured(workload_class, host, *, limit=6, by=None, release=None, quick=False, inconclusive="", **options):
    """A finished measurement. `inconclusive` is why it recommends nothing, and `options` are those of `evidence`."""
    measurement = begun(workload_class, host, by=by, release=release, quick=quick)
    result = evidence(limit, quick=quick, begun=measurement.evidence, **options)
    if inconclusive:
        result.recommendation = None
    measurement_services.conclude(measurement, result, inconclusive)
    return measurement


def measured_together(classes, host, *, by=None):
    """Return a finished measurement of the classes together. Each must have been measured alone."""
    measurement = begun(classes[0], host, by=by, together_with=classes[1:])
    alone = {
        member.name: measurement_services.get_current_recommendation(member, host, measurement.release)
        for member in classes
    }
    result = measurement.evidence
    for name, rate in mixed_classes.compute_arrival_rates(measurement.mix, alone).items():
        result.together[name] = _offered(alone[name].per_host, round(rate, 3), memory_bytes=host.memory_bytes)
    measurement_services.conclude(measurement, result)
    return measurement


def requested(measurement, *, by=None, reason="", **terms):
    """`terms` that are left out are as recommended."""
    actor = by or measurement.workload_class.owner
    return limit_services.request_limit(actor, measurement, limit_services.build_settings(measurement, **terms), reason)


def approved(workload_class, host, *, terms=None, **options):
    """The approved request, with its `limit` and `measurement`. `options` are those of `measured`."""
    request = requested(measured(workload_class, host, **options), **terms or {})
    approver = (
        permissions.get_approvers(workload_class).exclude(pk=request.requested_by_id).first() or request.requested_by
    )
    limit_services.approve(approver, request)
    return request
