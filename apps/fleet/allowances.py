"""The releases, limits, reservations and restraints in a region, read in one statement since every claim needs them."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from apps.core import records
from apps.fleet import limits
from apps.fleet.limits import Allowance, Stored
from apps.fleet.models import Host, Level, LimitBasis, ReservationState
from apps.policies.models import WorkloadClass

_IN_FORCE = """
    SELECT (SELECT id FROM policies_release WHERE is_default),
           (SELECT json_agg(json_build_array(workload_class_id, release_id, state, canary_hosts))
            FROM policies_classrelease WHERE region_id = %(region)s AND state IN ('active', 'canary')),
           (SELECT json_agg(json_build_array(
                       workload_class_id, region_id, release_id,
                       coalesce(standing.state IN ('active', 'retired'), release.is_default), shape, basis,
                       per_host, per_group, carried, ceiling, emergency_memory, on_margin_lost))
            FROM fleet_limit JOIN policies_release release ON release.id = release_id
            LEFT JOIN policies_classrelease standing USING (workload_class_id, region_id, release_id)
            WHERE ended_at IS NULL),
           (SELECT json_agg(json_build_array(host_id, workload_class_id, action, is_diverted))
            FROM fleet_breach WHERE ended_at IS NULL),
           (SELECT json_agg(json_build_array(
                       host_id, id, state, purpose, release_id, limits,
                       extract(epoch FROM expected_end_at - statement_timestamp())))
            FROM fleet_reservation WHERE state <> 'ended'),
           (SELECT json_agg(json_build_array(incident_id, host_id, workload_class_id, level)) FROM fleet_restraint)
"""


class Reserved(NamedTuple):
    id: int
    state: str
    purpose: str
    release_id: int
    limits: dict[str, list[int]]
    left_s: float

    @property
    def is_held(self) -> bool:
        return self.state == ReservationState.HELD

    def allowances(self, class_id: int) -> dict[int, Allowance]:
        if not self.is_held or str(class_id) not in self.limits:
            return {}
        per_host, per_group, carried = self.limits[str(class_id)]
        return {self.release_id: Allowance(per_host, per_group, carried, LimitBasis.TRIAL)}


class Restrained(NamedTuple):
    incident_id: int
    host_id: int | None
    class_id: int | None
    level: str


@dataclass(frozen=True)
class InForce:
    default_release_id: int
    active: dict[int, int]
    canaries: dict[int, tuple[int, list[int]]]
    limits: dict[int, list[Stored]]
    breaches: dict[tuple[int, int], tuple[str, bool]]
    reservations: dict[int, Reserved]
    """By the host's id."""
    restraints: list[Restrained]

    def holding_host(self, host_id: int, *levels: Level) -> int | None:
        """The incident that holds the host at one of the levels, if one does."""
        return next((it.incident_id for it in self.restraints if it.host_id == host_id and it.level in levels), None)

    def holding_class(self, class_id: int, *levels: Level) -> int | None:
        return next((it.incident_id for it in self.restraints if it.class_id == class_id and it.level in levels), None)

    def stopping(self, host_id: int) -> int | None:
        return self.holding_host(host_id, Level.STOPPED, Level.OUT)

    def release_of(self, class_id: int) -> int:
        return self.active.get(class_id, self.default_release_id)

    def limit(self, host: Host, class_id: int, release_id: int | None = None) -> Allowance:
        """As it was set, whatever the state of the host. By default, on the class's active release."""
        place = host.region_id, release_id or self.release_of(class_id), host.shape
        return limits.allowance(self.limits.get(class_id, ()), *place, host.provisional_limit)

    def restrained(self, host: Host, class_id: int, release_id: int | None = None) -> Allowance:
        """Halved while an incident's recovery is under observation."""
        limit = self.limit(host, class_id, release_id)
        if self.holding_host(host.pk, Level.REDUCED):
            return replace(limits.halved(limit), carried=max(1, limit.carried // 2))
        return limits.halved(limit) if self.holding_class(class_id, Level.REDUCED) else limit

    def now(self, host: Host, class_id: int, release_id: int | None = None) -> Allowance:
        action, is_diverted = self.breaches.get((host.pk, class_id), (None, False))
        limit = self.restrained(host, class_id, release_id)
        if self.stopping(host.pk):
            return replace(limit, per_host=0)
        return limits.under_pressure(limit, host.memory_share, action, is_diverted=is_diverted)

    def by_release(self, host: Host, workload_class: WorkloadClass) -> dict[int, Allowance]:
        """What the class's own jobs may start in: the active release first, and a canary's one group beside it."""
        class_id = workload_class.pk
        found = {self.release_of(class_id): self.now(host, class_id)}
        release_id, hosts = self.canaries.get(class_id, (0, []))
        if host.pk in hosts:
            allowed = self.now(host, class_id, release_id)
            in_one_group = allowed.per_group if workload_class.pool else 1
            found[release_id] = replace(allowed, per_host=min(allowed.per_host, in_one_group))
        return found


def read(region_id: int) -> InForce:
    [(default, *lists)] = records.fetch(_IN_FORCE, {"region": region_id})
    releases, limit_rows, breaches, reservations, restraints = (rows or [] for rows in lists)
    by_class = defaultdict(list)
    for class_id, *row in limit_rows:
        by_class[class_id].append(Stored(*row))
    return InForce(
        default,
        {class_id: release_id for class_id, release_id, state, _ in releases if state == "active"},
        {class_id: (release_id, hosts) for class_id, release_id, state, hosts in releases if state == "canary"},
        dict(by_class),
        {(host_id, class_id): (action, is_diverted) for host_id, class_id, action, is_diverted in breaches},
        {host_id: Reserved(*row) for host_id, *row in reservations},
        [Restrained(*row) for row in restraints],
    )
