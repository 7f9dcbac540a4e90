"""The readiness checks that depend on hosts: capacity, sandboxes and rollback targets."""

from collections import defaultdict
from collections.abc import Iterator
from operator import attrgetter
from typing import Any, NamedTuple

from django.contrib.postgres.expressions import ArraySubquery
from django.db.models import Exists, F, OuterRef

from apps.capacity import conditions
from apps.capacity.evidence import Recommendation, compute_margin_share
from apps.capacity.limits.overtaken_requests import MAY_BE_OVERTAKEN, is_overtaken
from apps.capacity.limits.services import get_limits_in_force
from apps.capacity.models import LimitRequest, Measurement, Staleness
from apps.configuration.readiness.findings import CheckedClass, CheckStatus, Finding, Fix, FixRole
from apps.core.approval_requests import RequestState
from apps.core.rendering.formats import format_command
from apps.core.states import Mode
from apps.fleet import eligibility, hosts
from apps.fleet.models import Breach, Host, Limit, LimitBasis
from apps.policies.models import ClassRoute, Release
from apps.rollouts.models import Promotion

_SCOPE_FIELDS = ("workload_class_id", "region_id", "release_id", "shape")
_Scope = tuple[int, int, int, str]
_get_scope = attrgetter(*_SCOPE_FIELDS)
_STALE_CAUSES = {
    "representative": "the representative job has changed",
    "host_shape": "the hosts' shape has changed",
    "release": "the release or its OS image has changed",
    "rollback": "the release has been rolled back",
    "objectives": "the objectives are stricter",
    "identities": "the class has more identities",
    "age": "it is too old",
}


class _HostRow(NamedTuple):
    host: Host
    is_live: bool
    release_ids: list[int]
    breached_class_ids: list[int]
    """The classes whose memory margin is lost on this host now."""


class _LimitRow(NamedTuple):
    limit: Limit
    measurement_id: int
    stored_recommendation: dict[str, Any]
    stale_causes: list[str]

    @property
    def recommendation(self) -> Recommendation:
        return Recommendation.model_validate(self.stored_recommendation)


class _MeasurementRow(NamedTuple):
    measurement: Measurement
    is_stale: bool
    pending_request_id: int | None
    may_be_overtaken: bool

    def get_approvable_request_id(self) -> int | None:
        """Return the id of the newest pending request, unless it can no longer be approved."""
        if not (request_id := self.pending_request_id) or self.is_stale:
            return None
        return None if is_overtaken(request_id, may_be_overtaken=self.may_be_overtaken) else request_id


def _load_hosts() -> list[_HostRow]:
    breaches = Breach.objects.filter(host=OuterRef("pk"), ended_at=None)
    rows = Host.objects.exclude(mode=Mode.RETIRED).annotate(
        is_live=hosts.IS_LIVE,
        release_ids=ArraySubquery(Release.objects.filter(hosts=OuterRef("pk")).values("pk")),
        breached_ids=ArraySubquery(breaches.values("workload_class")),
    )
    return [_HostRow(host, host.is_live, host.release_ids, host.breached_ids) for host in rows.order_by("name")]


def _load_measured_limits() -> dict[_Scope, _LimitRow]:
    rows = get_limits_in_force().annotate(
        measurement_id=F("request__measurement"),
        recommended=F("request__measurement__document__recommendation"),
        causes=Staleness.objects.filter(measurement=OuterRef("request__measurement")).values("causes"),
    )
    return {
        _get_scope(row): _LimitRow(row, row.measurement_id, row.recommended, row.causes or [])
        for row in rows.filter(request__isnull=False)
    }


def _load_newest_measurements() -> dict[_Scope, _MeasurementRow]:
    # Skip inconclusive measurements, so that they do not hide an earlier result.
    useful = Measurement.objects.filter(mix={}).exclude(recommended_limit=None, finished_at__isnull=False)
    newest = useful.order_by(*_SCOPE_FIELDS, "-pk").distinct(*_SCOPE_FIELDS)
    pending = LimitRequest.objects.filter(measurement=OuterRef("pk"), state=RequestState.PENDING)
    rows = newest.only(*_SCOPE_FIELDS, "finished_at", "recommended_limit").annotate(
        is_stale=Exists(Staleness.objects.filter(measurement=OuterRef("pk")).exclude(causes=[])),
        pending_id=pending.order_by("-pk").values("pk")[:1],
        may_be_overtaken=Exists(pending.filter(MAY_BE_OVERTAKEN)),
    )
    return {_get_scope(row): _MeasurementRow(row, row.is_stale, row.pending_id, row.may_be_overtaken) for row in rows}


def _load_latest_promotions() -> dict[tuple[int, int], Promotion]:
    latest = Promotion.objects.order_by(*_SCOPE_FIELDS[:2], "-pk").distinct(*_SCOPE_FIELDS[:2])
    rows = latest.select_related("baseline").defer("evidence", "limits")
    return {(row.workload_class_id, row.region_id): row for row in rows}


class FleetReadinessData:
    """Hosts, limits and measurements, loaded in a few queries and one more for each distinct set of eligible hosts."""

    def __init__(self) -> None:
        self._hosts = _load_hosts()
        self._limits = _load_measured_limits()
        self._measurements = _load_newest_measurements()
        self._promotions = _load_latest_promotions()
        self._in_use_cache: dict[tuple[Host, ...], list[_HostRow]] = {}

    def _get_hosts_in_use(self, checked: CheckedClass, class_route: ClassRoute) -> list[_HostRow]:
        in_region = (row.host for row in self._hosts if row.host.region_id == class_route.region_id)
        eligible = tuple(host for host in in_region if eligibility.may_run(host, checked.row))
        # The result depends only on the eligible hosts, which most classes have in common.
        if eligible not in self._in_use_cache:
            in_use = set(eligible) & set(conditions.get_hosts_in_use(checked.row, class_route.region))
            self._in_use_cache[eligible] = [row for row in self._hosts if row.host in in_use]
        return self._in_use_cache[eligible]

    def _group_hosts_by_scope(self, checked: CheckedClass, class_route: ClassRoute) -> dict[_Scope, list[_HostRow]]:
        by_scope = defaultdict(list)
        if release := checked.active_releases.get(class_route.region_id):
            for row in self._get_hosts_in_use(checked, class_route):
                by_scope[checked.row.pk, class_route.region_id, release.pk, row.host.shape].append(row)
        return by_scope

    def get_max_jobs_per_s(self, checked: CheckedClass) -> float | None:
        """Return the throughput with every slot busy with this class, or None if a host has no approved limit."""
        slots, rate, ceilings = 0, 0.0, []
        for class_route in checked.routes:
            for scope, host_rows in self._group_hosts_by_scope(checked, class_route).items():
                if not (measured := self._limits.get(scope)):
                    return None
                slots += measured.limit.per_host * len(host_rows)
                rate += measured.limit.per_host * len(host_rows) / measured.recommendation.mean_s
                ceilings.append(measured.limit.ceiling)
        return rate * min([slots, *filter(None, ceilings)]) / slots if slots else None

    def check_capacity(self, checked: CheckedClass, *, can_measure: bool) -> Iterator[Finding]:
        for class_route in checked.routes:
            if not (scopes := self._group_hosts_by_scope(checked, class_route)):
                message, how = eligibility.describe_missing_host(checked.row, class_route.region.name)
                yield checked.to_do(message, Fix("Start a host", FixRole.ANYONE, how))
            for scope, host_rows in scopes.items():
                release = checked.active_releases[class_route.region_id]
                where = f"on {release}{checked.region_suffix(class_route)}, on hosts with {host_rows[0].host.shape}"
                measured = self._limits.get(scope)
                if problem := _describe_limit_problem(measured, host_rows, where):
                    yield self._suggest_next_step(checked, scope, host_rows, problem, can_measure)
                elif measured:
                    margin = f"{measured.recommendation.memory_margin:.0%} of memory to spare"
                    yield checked.done(f"{measured.limit.per_host} per host is approved {where}, with {margin}.")

    def _suggest_next_step(
        self, checked: CheckedClass, scope: _Scope, host_rows: list[_HostRow], problem: str, can_measure: bool
    ) -> Finding:
        """Return a finding whose fix is the next step towards a limit: measure, wait, request or approve."""
        measured, newest = self._limits.get(scope), self._measurements.get(scope)
        if newest and (running := newest.measurement).finished_at is None:
            fix = Fix("Watch it", FixRole.ANYONE, format_command("measurement", "show", running.pk), running)
            return checked.waiting(f"{problem} {running} is under way.", fix)
        if newest and (request_id := newest.get_approvable_request_id()):
            how = format_command("limit", "approve", request_id)
            fix = Fix("Decide on the limit", FixRole.OWNER_OR_APPROVER, how, LimitRequest(request_id))
            return checked.to_do(f"{problem} Request {request_id} waits for approval.", fix)
        if not can_measure:
            return checked.waiting(f"{problem} It needs a representative job that can be rehearsed first.")
        if newest and not newest.is_stale and (not measured or measured.measurement_id < newest.measurement.pk):
            measurement, how = newest.measurement, format_command("limit", "request", newest.measurement.pk)
            fix = Fix("Request the limit", FixRole.REQUESTER, how, measurement, "request")
            return checked.to_do(f"{problem} {measurement} recommends {measurement.recommended_limit}.", fix)
        host = next((row for row in host_rows if row.is_live), host_rows[0]).host
        what, how = "Measure again" if measured else "Measure", format_command("measure", checked.row, "--host", host)
        return checked.to_do(problem, Fix(what, FixRole.OWNER_OR_OPERATOR, how, checked.row, "measure", {"host": host}))

    def check_sandboxes(self) -> Iterator[Finding]:
        """Yield a finding for each running host whose browser has no sandbox."""
        for host in (row.host for row in self._hosts if row.is_live and row.host.sandboxed is False):
            fix = Fix("Enable the sandbox", FixRole.ANYONE, "loadline doctor", host)
            yield Finding(CheckStatus.TO_DO, f"The host {host} has no sandbox. {host.sandbox_note}", fixes=(fix,))

    def check_rollback(self, checked: CheckedClass) -> Iterator[Finding]:
        for class_route in checked.routes:
            region, where = class_route.region, checked.region_suffix(class_route)
            live = [row for row in self._get_hosts_in_use(checked, class_route) if row.is_live]
            if not live or not (target := checked.active_releases.get(region.pk)):
                yield checked.waiting(f"It needs a ready host{where} first.")
                continue
            summary = f"It has no upgrade to undo{where}. The next one can be rolled back to {target}"
            promotion = self._promotions.get((checked.row.pk, region.pk))
            if promotion and promotion.undoes_id is None:
                target, summary = promotion.baseline, f"A rollback{where} returns it to {promotion.baseline}"
            if not (holders := sum(target.pk in row.release_ids for row in live)):
                options = (f"--option={option}" for option in target.options)
                how = format_command("release", "add", target, "BROWSER_PATH", *options)
                fix = Fix("Give a host the release", FixRole.ANYONE, how, target)
                yield checked.to_do(f"{summary}, but no ready host holds that.", fix)
            elif (checked.row.profile.name, region.pk, target.pk) not in checked.approved:
                yield checked.to_do(f"{summary}, where its profile is not approved.", checked.approve_profile_fix())
            else:
                yield checked.done(f"{summary}. Ready hosts that hold it: {holders} of {len(live)}.")


def _describe_limit_problem(measured: _LimitRow | None, host_rows: list[_HostRow], where: str) -> str | None:
    """Return why the limit is not fit for production: it is provisional, stale or short of memory margin."""
    if measured is None:
        return f"It has only the provisional limit {where}."
    limit = measured.limit
    if limit.basis != LimitBasis.APPROVED:
        causes = ", and ".join(_STALE_CAUSES.get(name, f"the {name} has changed") for name in measured.stale_causes)
        return f"Its limit {where} is stale: {causes}."
    if breached := [row.host.name for row in host_rows if limit.workload_class_id in row.breached_class_ids]:
        return f"Its limit is approved, but the margin of memory is lost now on {', '.join(breached)}."
    emergency = max(limit.emergency_memory, *(row.host.emergency_memory for row in host_rows))
    if (margin := measured.recommendation.memory_margin) < compute_margin_share(emergency):
        return f"Its measured limit leaves {margin:.0%} of memory, too near the emergency threshold of {emergency:.0%}."
    return None
