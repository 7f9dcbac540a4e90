"""A region's releases, and the fleet's limits, breaches, reservations and restraints, loaded in one statement."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from apps.core.db import raw_sql
from apps.fleet import limits, sql
from apps.fleet.limits import EffectiveLimit, StoredLimit
from apps.fleet.models import Host, Level, LimitBasis, ReservationState
from apps.policies.models import WorkloadClass


class LiveReservation(NamedTuple):
    id: int
    state: str
    purpose: str
    release_id: int
    limits: dict[str, list[int]]
    remaining_s: float

    @property
    def is_held(self) -> bool:
        return self.state == ReservationState.HELD

    def get_limits_by_release(self, class_id: int) -> dict[int, EffectiveLimit]:
        if not self.is_held or str(class_id) not in self.limits:
            return {}
        per_host, per_group, carried = self.limits[str(class_id)]
        return {self.release_id: EffectiveLimit(per_host, per_group, carried, LimitBasis.TRIAL)}


class ActiveRestraint(NamedTuple):
    incident_id: int
    host_id: int | None
    class_id: int | None
    level: str


@dataclass(frozen=True, eq=False)
class LimitsInForce:
    default_release_id: int
    active: dict[int, int]
    canaries: dict[int, tuple[int, list[int]]]
    limits: dict[int, list[StoredLimit]]
    breaches: dict[tuple[int, int], tuple[str, bool]]
    reservations: dict[int, LiveReservation]
    """By host id."""
    restraints: list[ActiveRestraint]

    def get_host_incident(self, host_id: int, *levels: Level) -> int | None:
        """Return the id of the incident that restrains the host at one of these levels, or None."""
        own = (restraint for restraint in self.restraints if restraint.host_id == host_id)
        return next((restraint.incident_id for restraint in own if restraint.level in levels), None)

    def get_class_incident(self, class_id: int, *levels: Level) -> int | None:
        own = (restraint for restraint in self.restraints if restraint.class_id == class_id)
        return next((restraint.incident_id for restraint in own if restraint.level in levels), None)

    def get_stopping_incident(self, host_id: int) -> int | None:
        return self.get_host_incident(host_id, Level.STOPPED, Level.OUT)

    def get_active_release_id(self, class_id: int) -> int:
        return self.active.get(class_id, self.default_release_id)

    def get_configured_limit(self, host: Host, class_id: int, release_id: int | None = None) -> EffectiveLimit:
        """Return the limit as it was set, ignoring the host's state. The release defaults to the class's active one."""
        place = host.region_id, release_id or self.get_active_release_id(class_id), host.shape
        return limits.resolve(self.limits.get(class_id, ()), *place, host.provisional_limit)

    def get_restrained_limit(self, host: Host, class_id: int, release_id: int | None = None) -> EffectiveLimit:
        """Return the configured limit, halved while an incident's recovery is being observed."""
        limit = self.get_configured_limit(host, class_id, release_id)
        if self.get_host_incident(host.pk, Level.REDUCED):
            return replace(limits.halve(limit), carried=max(1, limit.carried // 2))
        return limits.halve(limit) if self.get_class_incident(class_id, Level.REDUCED) else limit

    def get_current_limit(self, host: Host, class_id: int, release_id: int | None = None) -> EffectiveLimit:
        """Return the limit that applies now, after incidents and memory pressure."""
        action, is_diverted = self.breaches.get((host.pk, class_id), (None, False))
        limit = self.get_restrained_limit(host, class_id, release_id)
        if self.get_stopping_incident(host.pk):
            return replace(limit, per_host=0)
        return limits.apply_memory_pressure(limit, host.memory_share, action, is_diverted=is_diverted)

    def get_limits_by_release(self, host: Host, workload_class: WorkloadClass) -> dict[int, EffectiveLimit]:
        """Return the current limit by release id: the active release first, then one group's worth for a canary."""
        class_id = workload_class.pk
        by_release = {self.get_active_release_id(class_id): self.get_current_limit(host, class_id)}
        release_id, hosts = self.canaries.get(class_id, (0, []))
        if host.pk in hosts:
            limit = self.get_current_limit(host, class_id, release_id)
            in_one_group = limit.per_group if workload_class.pool else 1
            by_release[release_id] = replace(limit, per_host=min(limit.per_host, in_one_group))
        return by_release


def load(region_id: int) -> LimitsInForce:
    [(default, *lists)] = raw_sql.fetch_all(sql.LIMITS_IN_FORCE, {"region": region_id})
    releases, limit_rows, breaches, reservations, restraints = (rows or [] for rows in lists)
    by_class = defaultdict(list)
    for class_id, *row in limit_rows:
        by_class[class_id].append(StoredLimit(*row))
    return LimitsInForce(
        default,
        {class_id: release_id for class_id, release_id, state, _ in releases if state == "active"},
        {class_id: (release_id, hosts) for class_id, release_id, state, hosts in releases if state == "canary"},
        dict(by_class),
        {(host_id, class_id): (action, is_diverted) for host_id, class_id, action, is_diverted in breaches},
        {host_id: LiveReservation(*row) for host_id, *row in reservations},
        [ActiveRestraint(*row) for row in restraints],
    )
