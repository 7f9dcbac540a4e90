"""The readiness checks that depend on hosts: capacity, sandboxes and rollback targets."""

from collections import defaultdict
from collections.abc import Iterator

from django.contrib.postgres.expressions import ArraySubquery
from django.db.models import Exists, F, OuterRef

from apps.capacity import conditions
from apps.capacity.evidence import Recommendation, compute_margin_share
from apps.capacity.limits import overtaken_requests
from apps.capacity.limits import services as limit_services
from apps.capacity.models import LimitRequest, Measurement, Staleness
from apps.configuration.readiness.findings import CheckedClass, CheckStatus, Finding, Fix, FixRole
from apps.core.approval_requests import RequestState
from apps.core.rendering.formats import format_command
from apps.core.states import Mode
from apps.fleet import eligibility, hosts
from apps.fleet.models import Breach, Host, Limit, LimitBasis
from apps.policies.models import ClassRoute, ProfileApproval, Release
from apps.rollouts.models import Promotion

_SCOPE_FIELDS = ("workload_class_id", "region_id", "release_id", "shape")
_Scope = tuple[int, int, int, str]
_STALE_CAUSES = {
    "representative": "the representative job has changed",
    "host_shape": "the hosts' shape has changed",
    "release": "the release or its OS image has changed",
    "rollback": "the release has been rolled back",
    "objectives": "the objectives are stricter",
    "identities": "the class has more identities",
    "age": "it is too old",
}


def _get_scope(row: Limit | Measurement) -> _Scope:
    return row.workload_class_id, row.region_id, row.release_id, row.shape


def _get_recommendation(limit: Limit) -> Recommendation:
    return Recommendation.model_validate(vars(limit)["recommended"])


def _get_approvable_request_id(measurement: Measurement) -> int | None:
    """Return the id of the measurement's newest pending request, unless it can no longer be approved."""
    pending: int | None = vars(measurement)["pending"]
    if not pending or vars(measurement)["is_stale"]:
        return None
    return (
        None if overtaken_requests.is_overtaken(pending, may_be_overtaken=vars(measurement)["is_in_doubt"]) else pending
    )


class FleetSnapshot:
    """Hosts, limits and measurements, loaded in a few queries and one more for each distinct set of eligible hosts."""

    def __init__(self) -> None:
        self._hosts = list(
            Host.objects.exclude(mode=Mode.RETIRED)
            .annotate(
                is_live=Exists(hosts.live().filter(pk=OuterRef("pk"))),
                held=ArraySubquery(Release.objects.filter(hosts=OuterRef("pk")).values("pk")),
                short_for=ArraySubquery(
                    Breach.objects.filter(host=OuterRef("pk"), ended_at=None).values("workload_class")
                ),
            )
            .order_by("name")
        )
        self._in_use_cache: dict[tuple[Host, ...], list[Host]] = {}
        limits = limit_services.get_limits_in_force().filter(request__isnull=False)
        limits = limits.annotate(
            recommended=F("request__measurement__document__recommendation"),
            cited=F("request__measurement"),
            causes=Staleness.objects.filter(measurement=OuterRef("request__measurement")).values("causes"),
        )
        self._limits = {_get_scope(limit): limit for limit in limits}
        # Skip inconclusive measurements, so that they do not hide an earlier result.
        useful = Measurement.objects.filter(mix={}).exclude(recommended_limit=None, finished_at__isnull=False)
        newest = (
            useful.order_by(*_SCOPE_FIELDS, "-pk")
            .distinct(*_SCOPE_FIELDS)
            .only(*_SCOPE_FIELDS, "finished_at", "recommended_limit")
        )
        pending = LimitRequest.objects.filter(measurement=OuterRef("pk"), state=RequestState.PENDING)
        newest = newest.annotate(
            is_stale=Exists(Staleness.objects.filter(measurement=OuterRef("pk")).exclude(causes=[])),
            pending=pending.order_by("-pk").values("pk")[:1],
            is_in_doubt=Exists(pending.filter(overtaken_requests.MAY_BE_OVERTAKEN)),
        )
        self._measurements = {_get_scope(row): row for row in newest}
        latest = (
            Promotion.objects.order_by(*_SCOPE_FIELDS[:2], "-pk")
            .distinct(*_SCOPE_FIELDS[:2])
            .select_related("baseline")
        )
        self._promotions = {(row.workload_class_id, row.region_id): row for row in latest.defer("evidence", "limits")}

    def _get_hosts_in_use(self, checked: CheckedClass, class_route: ClassRoute) -> list[Host]:
        in_region = (host for host in self._hosts if host.region_id == class_route.region_id)
        eligible = tuple(host for host in in_region if eligibility.may_run(host, checked.row))
        # The result depends only on the eligible hosts, which most classes have in common.
        if eligible not in self._in_use_cache:
            used = conditions.get_hosts_in_use(checked.row, class_route.region)
            self._in_use_cache[eligible] = [host for host in eligible if host in used]
        return self._in_use_cache[eligible]

    def _group_hosts_by_scope(self, checked: CheckedClass, class_route: ClassRoute) -> dict[_Scope, list[Host]]:
        by_scope = defaultdict(list)
        if release := checked.active_releases.get(class_route.region_id):
            for host in self._get_hosts_in_use(checked, class_route):
                by_scope[checked.row.pk, class_route.region_id, release.pk, host.shape].append(host)
        return by_scope

    def get_max_jobs_per_s(self, checked: CheckedClass) -> float | None:
        """Return the throughput with every slot busy and no other class running, or None if a host has no approved
        limit.
        """
        scopes = {
            scope: scope_hosts
            for route in checked.routes
            for scope, scope_hosts in self._group_hosts_by_scope(checked, route).items()
        }
        if not scopes or not scopes.keys() <= self._limits.keys():
            return None
        limits = [(self._limits[place], len(alike)) for place, alike in scopes.items()]
        slots = sum(limit.per_host * count for limit, count in limits)
        rate = sum(limit.per_host * count / _get_recommendation(limit).mean_s for limit, count in limits)
        return rate * min([slots, *(limit.ceiling for limit, _ in limits if limit.ceiling)]) / slots

    def check_capacity(self, checked: CheckedClass, *, can_measure: bool) -> Iterator[Finding]:
        for class_route in checked.routes:
            if not (scopes := self._group_hosts_by_scope(checked, class_route)):
                needs, how = eligibility.describe_missing_host(checked.row, class_route.region.name)
                yield checked.finding(CheckStatus.TO_DO, needs, Fix("Start a host", FixRole.ANYONE, how))
            for scope, scope_hosts in scopes.items():
                release = checked.active_releases[class_route.region_id]
                where = f"on {release}{checked.region_suffix(class_route)}, on hosts with {scope_hosts[0].shape}"
                yield self._check_scope_capacity(checked, scope, scope_hosts, where, can_measure)

    def _check_scope_capacity(
        self, checked: CheckedClass, scope: _Scope, scope_hosts: list[Host], where: str, can_measure: bool
    ) -> Finding:
        limit, newest = self._limits.get(scope), self._measurements.get(scope)
        if limit and limit.basis == LimitBasis.APPROVED:
            if not (fault := _describe_missing_margin(limit, scope_hosts)):
                margin = f"{_get_recommendation(limit).memory_margin:.0%} of memory to spare"
                return checked.finding(
                    CheckStatus.DONE, f"{limit.per_host} per host is approved {where}, with {margin}."
                )
        elif limit:
            causes = ", and ".join(
                _STALE_CAUSES.get(name, f"the {name} has changed") for name in vars(limit)["causes"] or ()
            )
            fault = f"Its limit {where} is stale: {causes}."
        else:
            fault = f"It has only the provisional limit {where}."
        if newest and newest.finished_at is None:
            watch = Fix("Watch it", FixRole.ANYONE, format_command("measurement", "show", newest.pk), newest)
            return checked.finding(CheckStatus.WAITING, f"{fault} {newest} is under way.", watch)
        if newest and (pending := _get_approvable_request_id(newest)):
            decide = Fix(
                "Decide on the limit",
                FixRole.OWNER_OR_APPROVER,
                format_command("limit", "approve", pending),
                LimitRequest(pending),
            )
            return checked.finding(CheckStatus.TO_DO, f"{fault} Request {pending} waits for approval.", decide)
        if not can_measure:
            return checked.finding(
                CheckStatus.WAITING, f"{fault} It needs a representative job that can be rehearsed first."
            )
        if newest and not vars(newest)["is_stale"] and (not limit or vars(limit)["cited"] < newest.pk):
            ask = Fix(
                "Request the limit", FixRole.REQUESTER, format_command("limit", "request", newest.pk), newest, "request"
            )
            return checked.finding(CheckStatus.TO_DO, f"{fault} {newest} recommends {newest.recommended_limit}.", ask)
        host = next((host for host in scope_hosts if vars(host)["is_live"]), scope_hosts[0])
        how = format_command("measure", checked.row, "--host", host)
        measure = Fix(
            "Measure again" if limit else "Measure",
            FixRole.OWNER_OR_OPERATOR,
            how,
            checked.row,
            "measure",
            {"host": host},
        )
        return checked.finding(CheckStatus.TO_DO, fault, measure)

    def check_sandboxes(self) -> Iterator[Finding]:
        """Yield a finding for each running host whose browser has no sandbox."""
        for host in self._hosts:
            if vars(host)["is_live"] and host.sandboxed is False:
                fix = Fix("Enable the sandbox", FixRole.ANYONE, "loadline doctor", host)
                yield Finding(CheckStatus.TO_DO, f"The host {host} has no sandbox. {host.sandbox_note}", fixes=(fix,))

    def check_rollback(self, checked: CheckedClass) -> Iterator[Finding]:
        for class_route in checked.routes:
            region, where = class_route.region, checked.region_suffix(class_route)
            live = [host for host in self._get_hosts_in_use(checked, class_route) if vars(host)["is_live"]]
            if not live or not (active := checked.active_releases.get(region.pk)):
                yield checked.finding(CheckStatus.WAITING, f"It needs a ready host{where} first.")
                continue
            promotion = self._promotions.get((checked.row.pk, region.pk))
            if promotion and promotion.undoes_id is None:
                target, summary = promotion.baseline, f"A rollback{where} returns it to {promotion.baseline}"
            else:
                target, summary = (
                    active,
                    f"It has no upgrade to undo{where}. The next one can be rolled back to {active}",
                )
            if not (holders := sum(target.pk in vars(host)["held"] for host in live)):
                options = (f"--option={option}" for option in target.options)
                how = format_command("release", "add", target, "BROWSER_PATH", *options)
                add = Fix("Give a host the release", FixRole.ANYONE, how, target)
                yield checked.finding(CheckStatus.TO_DO, f"{summary}, but no ready host holds that.", add)
            elif (checked.row.profile.name, region.pk, target.pk) not in checked.approved:
                how = "List the class under the profile's `approved` in a policy file, and `loadline apply` it."
                approve = Fix(
                    "Approve the profile",
                    FixRole.OWNER_OR_APPROVER,
                    how,
                    ProfileApproval,
                    "changelist",
                    {"class": checked.row},
                )
                yield checked.finding(CheckStatus.TO_DO, f"{summary}, where its profile is not approved.", approve)
            else:
                yield checked.finding(
                    CheckStatus.DONE, f"{summary}. Ready hosts that hold it: {holders} of {len(live)}."
                )


def _describe_missing_margin(limit: Limit, scope_hosts: list[Host]) -> str | None:
    if short := [host.name for host in scope_hosts if limit.workload_class_id in vars(host)["short_for"]]:
        return f"Its limit is approved, but the margin of memory is lost now on {', '.join(short)}."
    emergency = max(limit.emergency_memory, *(host.emergency_memory for host in scope_hosts))
    if (margin := _get_recommendation(limit).memory_margin) < compute_margin_share(emergency):
        return f"Its measured limit leaves {margin:.0%} of memory, too near the emergency threshold of {emergency:.0%}."
    return None
