"""Draw conclusions from a measurement's steps: the bottleneck, the recommendation, or why there is none."""

import itertools
import math
from collections.abc import Sequence

from apps.capacity.evidence import LOST_MARGINS, Bottleneck, Cause, Evidence, Miss, Recommendation, Soak, Step
from apps.capacity.measurement import concurrency_search as search
from apps.capacity.measurement.concurrency_search import SearchBounds, StopReason
from apps.core.units import MB

MAX_NOISE = 0.3
"""A run is inconclusive if two observations of the same load differ by more than this share."""
_SATURATED = 0.97
_NEARLY_SATURATED = 0.85
_USABLE_CPU = 0.8
_BOTTLENECK_BY_STOP = {
    StopReason.MEMORY: (Cause.MEMORY, "A step above {at} at once would have left less than the margin of memory."),
    StopReason.PROCESSES: (
        Cause.PROCESSES,
        "A step above {at} at once would have come too close to the host's limit on processes and threads, pids.max.",
    ),
    StopReason.ROUTE: (Cause.ROUTE, "At {at} at once, the route's own ceiling was reached."),
    StopReason.IDENTITIES: (
        Cause.IDENTITY,
        "An identity runs one job at a time, and the class has {at} that can run this one.",
    ),
}


def find_bottleneck(steps: Sequence[Step], stop: StopReason | None, *, has_proxy: bool) -> Bottleneck:
    """Return what limited throughput. `stop` is None if the time ran out before the search ended."""
    ordered = sorted(steps, key=lambda step: step.concurrency)
    top = next((step for step in ordered if step.missed), ordered[-1])
    is_cpu_full = top.usage.cpu - top.usage.cpu_of_others / 2 >= _NEARLY_SATURATED and search.is_levelling_off(steps)
    if stop in _BOTTLENECK_BY_STOP and (stop in (StopReason.MEMORY, StopReason.PROCESSES) or not is_cpu_full):
        cause, explanation = _BOTTLENECK_BY_STOP[stop]
        return Bottleneck(cause=cause, explanation=explanation.format(at=top.concurrency))
    if stop != StopReason.FAILED and not search.is_levelling_off(steps):
        return Bottleneck(cause=Cause.NONE, explanation=f"Throughput was still growing at {top.concurrency} at once.")
    at = f"At {top.concurrency} at once"
    if top.missed == Miss.MARGIN:
        return Bottleneck(cause=Cause.MEMORY, explanation=f"{at}, available memory fell below the margin.")
    if top.missed == Miss.PIDS_MARGIN:
        explanation = f"{at}, the host came too close to its limit on processes and threads, pids.max."
        return Bottleneck(cause=Cause.PROCESSES, explanation=explanation)
    if top.missed == Miss.SUCCESS_RATE and (cause_of_errors := _find_cause_from_errors(top)):
        code = max(top.error_codes, key=top.error_codes.__getitem__)
        return Bottleneck(cause=cause_of_errors, explanation=f"{at}, jobs failed as {code}.")

    # Once throughput has levelled off, all of a job's added time is spent at the bottleneck.
    lower = [step for step in ordered if step.concurrency < top.concurrency]
    before = ([step for step in lower if step.concurrency <= 0.8 * top.concurrency] or lower)[-1]
    added, outside, connect = (top.mean_s(phase) - before.mean_s(phase) for phase in ("total", "outside", "connect"))
    cpu = f"{top.usage.cpu:.0%} of the CPU was in use"
    slower = f"{at}, a job took {top.mean_s():.2f} s against {before.mean_s():.2f} s at {before.concurrency}"
    share = min(1, outside / added) if added > 0 else 0
    # On a saturated host, responses also wait to be read, so blaming the site or route takes a higher share.
    if share >= (0.8 if top.usage.cpu >= _SATURATED else 0.5):
        is_route = has_proxy and connect >= outside / 2
        explanation = f"{slower}. {share:.0%} of the added time was a wait for the {'route' if is_route else 'site'}"
        return Bottleneck(cause=Cause.ROUTE if is_route else Cause.SITE, explanation=f"{explanation}, and {cpu}.")
    return Bottleneck(cause=Cause.CPU, explanation=f"{slower}. The added time was spent on the host, and {cpu}.")


def _find_cause_from_errors(step: Step) -> Cause | None:
    if not step.error_codes:
        return None
    code, kind = (max(counts, key=counts.__getitem__) for counts in (step.error_codes, step.failures))
    if code.startswith("proxy_"):
        return Cause.ROUTE
    if code in ("page_crashed", "out_of_memory"):
        return Cause.MEMORY
    if code == "out_of_processes":
        return Cause.PROCESSES
    if code == "http_error" or kind == "network":
        return Cause.SITE
    if kind == "infrastructure":
        return Cause.HOST
    # A job that times out on a host with spare CPU is waiting for something outside the host.
    return Cause.CPU if step.usage.cpu >= _USABLE_CPU else Cause.SITE


def record_soak_growth(soak: Soak) -> None:
    """Record any steady growth in residual memory or close time. Skip the first round, which fills the caches."""
    rounds, residual = soak.rounds[1:], soak.residual_bytes[1:]
    if len(rounds) < 3:
        return
    if _keeps_growing(residual) and residual[-1] - residual[0] > max(20 * MB, residual[0] / 20):
        soak.residual_growth_bytes_per_job = (residual[-1] - residual[0]) / sum(step.completed for step in rounds[1:])
    closes = [step.phases_ms["close"].p50 if "close" in step.phases_ms else 0 for step in rounds]
    if _keeps_growing(closes) and closes[-1] > max(closes[0] * 1.5, closes[0] + 25):
        soak.close_growth = round(closes[-1] / max(closes[0], 1), 2)


def find_soak_miss(soak: Soak) -> Miss | None:
    """Return why the soak failed: two rounds missed an objective, or any round lost a margin."""
    missed = [step.missed for step in soak.rounds if step.missed]
    return missed[-1] if len(missed) > 1 or LOST_MARGINS.keys() & missed else None


def _keeps_growing(values: Sequence[float]) -> bool:
    return all(before < after for before, after in itertools.pairwise(values))


def is_disturbed(step: Step) -> bool:
    """Return true if the host's CPU was saturated and other programs used much of it."""
    return step.usage.cpu > 0.85 and step.usage.cpu_of_others > 0.4


def describe_disturbance(steps: Sequence[Step], chosen: Step) -> str | None:
    """Return a message if other programs' CPU use may have changed the chosen step."""
    disturbed = [step for step in steps if is_disturbed(step)]
    # The choice is not in doubt if the highest step was chosen and none failed.
    is_highest = chosen.concurrency == max(step.concurrency for step in steps)
    if not disturbed or (is_highest and not any(step.missed for step in steps)):
        return None
    worst = max(disturbed, key=lambda step: step.usage.cpu_of_others)
    return (
        f"It was too noisy: at {worst.concurrency} at once, something else was using "
        f"{worst.usage.cpu_of_others:.0%} of the host's CPU."
    )


def find_inconclusive_reason(evidence: Evidence, chosen: Step, jobs_per_group: float) -> str | None:
    """Return why the run is unreliable or does not confirm the chosen step, or None if it is conclusive."""
    soak, at = evidence.soak, f"at {chosen.concurrency} at once"
    if chosen.spread > MAX_NOISE:
        return f"It was too noisy: {at}, the time of a job moved by {chosen.spread:.0%} within one step."
    if missed := find_soak_miss(soak):
        return f"The soak {at} {describe_miss(missed)}."
    if not all(step.cuts.released for step in soak.rounds if step.cuts):
        return "A job that was stopped on purpose did not give back its lease or its storage."
    for later in soak.rounds if len(soak.rounds) > 1 else ():
        if not later.failures and abs(later.jobs_per_s - chosen.jobs_per_s) > MAX_NOISE * chosen.jobs_per_s:
            return f"It was too noisy: {at}, it gave {chosen.jobs_per_s:.2f} jobs/s, and later {later.jobs_per_s:.2f}."
    if soak.close_growth:
        return f"In the soak {at}, closing a context kept getting slower, to {soak.close_growth:g} times as long."
    if growth := soak.residual_growth_bytes_per_job:
        room = chosen.usage.available_at_peak_bytes - evidence.margin_share * evidence.memory_bytes
        if growth * jobs_per_group * chosen.groups > room:
            return f"In the soak {at}, memory grew by {growth / MB:.2f} MB a job, which would use up the margin."
    return None


def describe_miss(missed: Miss) -> str:
    return {
        Miss.P95: "missed the objective for p95",
        Miss.SUCCESS_RATE: "missed the objective for success",
        Miss.MARGIN: "lost the margin of memory",
        Miss.PIDS_MARGIN: "lost the margin of processes and threads",
        Miss.DROPPED: "dropped jobs",
        Miss.NO_GROWTH: "added too little throughput",
    }[missed]


def build_recommendation(evidence: Evidence, chosen: Step, bounds: SearchBounds) -> Recommendation:
    assert evidence.bottleneck is not None
    concurrency, confirmed = chosen.concurrency, evidence.fixed_rate[-1]
    assert confirmed.arrivals is not None
    at_limit = [chosen, confirmed, *evidence.soak.rounds]
    is_outside = evidence.bottleneck.cause.is_outside_host
    by_cpu = int(concurrency * _USABLE_CPU / max(chosen.usage.cpu, 0.01))
    by_memory = search.max_concurrency_by_memory(chosen, evidence.steps, bounds, chosen.per_group)
    by_pids = search.max_concurrency_by_pids(chosen, chosen.per_group)
    above = [step for step in [*evidence.steps, *evidence.fixed_rate] if step.concurrency > concurrency]
    failed = min((step for step in above if step.missed), key=lambda step: step.concurrency, default=None)
    share = min(1, chosen.jobs_per_s / search.get_best_rate(evidence.steps, bounds))
    memory = min(step.usage.available_at_peak_bytes for step in at_limit) / evidence.memory_bytes
    margin = f"It gives {share:.0%} of the best throughput, and leaves {memory:.0%} of memory available."
    if failed and failed.missed:
        below = 1 - concurrency / failed.concurrency
        margin += f" It is {below:.0%} below the step of {failed.concurrency}, which {describe_miss(failed.missed)}."
    return Recommendation(
        per_host=concurrency,
        per_group=chosen.per_group,
        carried=max(concurrency, min(by_cpu, by_memory, by_pids)) if is_outside else concurrency,
        ceiling=(concurrency if failed else max(step.concurrency for step in evidence.steps)) if is_outside else None,
        jobs_per_s=chosen.jobs_per_s,
        confirmed_rate=confirmed.arrivals.rate,
        mean_s=round(chosen.mean_s(), 3),
        p95_s=round(chosen.phases_ms["total"].p95 / 1000, 3),
        share_of_best=round(share, 3),
        failed_at=failed.concurrency if failed else None,
        memory_margin=round(memory, 3),
        margin=margin,
        slot_bytes=_estimate_slot_bytes([*evidence.steps, *evidence.soak.rounds], concurrency),
        rest_bytes=chosen.usage.pss_at_rest_bytes,
        timeouts_s={
            "job": _suggest_timeout_s(at_limit, "total"),
            "step": _suggest_timeout_s(at_limit, "navigation", "work"),
        },
    )


def _estimate_slot_bytes(steps: Sequence[Step], concurrency: int) -> int:
    """Return the most memory per job in any step near the limit. One step's few samples can all fall between jobs."""
    near = [step for step in steps if step.concurrency >= concurrency / 2]
    by_pss = max((step.usage.pss_at_peak_bytes - step.usage.pss_at_rest_bytes) // step.concurrency for step in near)
    return by_pss if by_pss > 0 else int(search.estimate_slot_bytes(steps))


def _suggest_timeout_s(steps: Sequence[Step], *phases: str) -> int:
    """Return three times the p99 or twice the maximum, whichever is more, and at least 5 s."""
    seen = [step.phases_ms[phase] for step in steps for phase in phases if phase in step.phases_ms]
    return max(5, *(math.ceil(max(3 * times.p99, 2 * times.max) / 1000) for times in seen))
