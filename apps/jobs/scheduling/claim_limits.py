"""The limits that apply to one claim: the limits in force, or a reservation's trial limits."""

from dataclasses import dataclass
from datetime import datetime

from apps.core.states import Mode
from apps.fleet import eligibility, hosts, limits
from apps.fleet.limits import EffectiveLimit
from apps.fleet.limits_in_force import LimitsInForce
from apps.fleet.models import OPERATIONAL_STATES, Group, Host
from apps.jobs.models import Job
from apps.jobs.queue import ceilings
from apps.jobs.scheduling import placement
from apps.policies import profile_approvals
from apps.policies.models import ClassRoute, WorkloadClass


@dataclass(frozen=True)
class ClaimLimits:
    host: Host
    group: Group
    """The group that is claiming."""
    in_force: LimitsInForce
    is_trial: bool

    def _get_limits_by_release(self, workload_class: WorkloadClass) -> dict[int, EffectiveLimit]:
        host, reserved = self.host, self.in_force.reservations.get(self.host.pk)
        if self.group.reservation_id:
            if self.is_trial and reserved and reserved.id == self.group.reservation_id:
                return reserved.get_limits_by_release(workload_class.pk)
            return {}
        if self.is_trial and host.state not in OPERATIONAL_STATES:
            return {self.group.release_id: limits.build_provisional(host.provisional_limit)}
        if self.is_trial:  # an incident recovery's trial jobs run beside the class's own, under the same limit
            if reserved and reserved.is_held:
                return {}
            release_id = self.in_force.get_active_release_id(workload_class.pk)
            return {release_id: self.in_force.get_current_limit(host, workload_class.pk)}
        if workload_class.mode == Mode.PAUSED or not eligibility.may_run(host, workload_class):
            return {}
        # While it waits to be reserved, a host still takes the jobs that no other host could run.
        if reserved and (reserved.is_held or hosts.get_serving(host.region_id, workload_class, self.in_force)):
            return {}
        return self.in_force.get_limits_by_release(host, workload_class)

    def build_waiting_class(self, class_route: ClassRoute, waiting_since: datetime) -> placement.WaitingClass | None:
        workload_class = class_route.workload_class
        if not (allowed := self._get_limits_by_release(workload_class)):
            return None
        ceiling = min((limit.ceiling for limit in allowed.values() if limit.ceiling), default=None)
        is_at_ceiling = not self.is_trial and (
            ceilings.is_route_at_ceiling(class_route.route) or ceilings.is_class_at_ceiling(workload_class.pk, ceiling)
        )
        return placement.WaitingClass(
            workload_class.pk,
            workload_class.pool,
            workload_class.isolation.require_sandbox,
            workload_class.weight,
            waiting_since,
            allowed,
            is_at_ceiling,
            ceiling,
        )

    def should_canary_skip(self, job: Job) -> bool:
        """Return true if this is a canary's group, and the job would fail as its profile is not approved there."""
        release_id = self.group.release_id
        if self.is_trial or release_id == self.in_force.get_active_release_id(job.workload_class_id):
            return False
        scope = {"workload_class": job.workload_class_id, "region": job.region_id, "release": release_id}
        return not profile_approvals.in_force().filter(profile=job.profile_id, **scope).exists()

    def build_used_slot(self, class_id: int, release_id: int, group_id: int) -> placement.UsedSlot:
        reserved = self.in_force.reservations.get(self.host.pk)
        on_trial = reserved.get_limits_by_release(class_id).get(release_id) if reserved else None
        allowed = on_trial or self.in_force.get_restrained_limit(self.host, class_id, release_id)
        return placement.UsedSlot(class_id, release_id, group_id, 1 / allowed.carried, 1 / allowed.per_group)
