"""Each class's running jobs on a host, against the limit in force there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from django.db.models import Count

from apps.capacity.models import Measurement
from apps.capacity.reports.sections import describe_limit
from apps.console.components import cells
from apps.core.rendering.formats import join_truncated
from apps.core.rendering.sections import Banner, Row, Table
from apps.core.states import Colour, Mode, State
from apps.fleet import eligibility, limits, limits_in_force
from apps.fleet.limits import EffectiveLimit
from apps.fleet.limits_in_force import ActiveRestraint, LimitsInForce, LiveReservation
from apps.fleet.models import Host, HostState, Level, Limit, LimitBasis, MarginAction, ReservationState
from apps.incidents.models import Incident
from apps.jobs.lifecycle import leases
from apps.policies.models import ClassRoute, WorkloadClass

_HEADINGS = ["Class", "Running, of its limit", "Per group", "Ceiling for the whole fleet", "A job's part of the host"]


class ClassUsage(NamedTuple):
    workload_class: WorkloadClass
    running: int
    limit: EffectiveLimit
    breach: MarginAction | None


@dataclass(frozen=True)
class HostUsage:
    """What runs on a host, and the reservation and incident restraints that restrict it."""

    host: Host
    classes: list[ClassUsage]
    reservation: LiveReservation | None
    restraints: list[ActiveRestraint]

    @cached_property
    def conditions(self) -> list[tuple[str, Colour]]:
        """A label and colour for the host's state, and for everything else that restricts it."""
        states: list[State] = [HostState(self.host.state)]
        if self.host.mode != Mode.SERVING:
            states.append(Mode(self.host.mode))
        states += dict.fromkeys(Level(restraint.level) for restraint in self.restraints)
        if self.reservation:
            states.append(ReservationState(self.reservation.state))
        conditions = [(state.label, state.colour) for state in states]
        if self.host.shortage:
            conditions.append((f"Short of {self.host.shortage}", Colour.DANGER))
        if any(usage.breach for usage in self.classes):
            conditions.append(("Margin lost", Colour.DANGER))
        return conditions

    @property
    def emergency_memory(self) -> float:
        """The highest emergency threshold that applies: the host's own, or that of a class's limit."""
        return max([self.host.emergency_memory, *(usage.limit.emergency_memory for usage in self.classes)])

    def render_meters(self) -> str:
        """Return a meter for each class. Classes that share the provisional limit share one meter."""
        provisional = limits.build_provisional(self.host.provisional_limit)
        is_reserved = self.reservation and self.reservation.is_held
        shown = [usage for usage in self.classes if usage.limit.per_host or usage.running or not is_reserved]
        own = [usage for usage in shown if usage.limit != provisional]
        lines = [cells.spaced(_class_names([usage]), _meter(usage.running, usage.limit)) for usage in own]
        if rest := [usage for usage in shown if usage.limit == provisional]:
            meter = _meter(sum(usage.running for usage in rest), provisional)
            lines.append(cells.spaced(_class_names(rest) if lines else "", meter))
        return cells.stacked(lines)

    def get_banners(self) -> Iterator[Banner]:
        for restraint in self.restraints:
            level, incident = Level(restraint.level), Incident(pk=restraint.incident_id)
            text = cells.spaced(cells.link(incident), "holds it back until it has recovered. Resume does not end that.")
            yield Banner(level.label, text, level.colour)
        if reserved := self.reservation:
            text = "It runs only trial jobs." if reserved.is_held else "It is finishing the work that it had accepted."
            if measurement := Measurement.objects.filter(reservation=reserved.id).only("pk").first():
                text = cells.spaced(text, cells.link(measurement, "See the measurement."))
            note = f"It should return to service in about {cells.duration(max(1, round(reserved.remaining_s)))}."
            yield Banner(f"It is reserved for {reserved.purpose}", text, Colour.INFO, note)
        for workload_class, _, _, breach in self.classes:
            if breach:
                text = f"Available memory fell below the emergency threshold of its limit. In effect: {breach.label}."
                yield Banner(f"The class {workload_class} has lost its margin here", text, Colour.DANGER)

    def build_table(self) -> Table:
        rows = []
        for workload_class, running, limit, _ in self.classes:
            share = f"1/{limit.carried}" if limit.carried else cells.NOTHING
            figures = [_meter(running, limit), limit.per_group, cells.plain(limit.ceiling), share]
            rows.append(Row(workload_class.pk, [cells.link(workload_class), *figures]))
        footer = "The parts of all running jobs add up to one host at most." if rows else ""
        return Table("Limits", _HEADINGS, rows, "No class may run here.", footer=footer)


def _meter(running: int, limit: EffectiveLimit) -> str:
    return cells.spaced(cells.meter(running, limit.per_host), cells.state(LimitBasis(limit.basis)))


def _class_names(classes: Sequence[ClassUsage]) -> str:
    return cells.narrow(cells.note(join_truncated([usage.workload_class.name for usage in classes], limit=3)))


def _load_limits_by_region(hosts: Sequence[Host]) -> dict[int, LimitsInForce]:
    return {region_id: limits_in_force.load(region_id) for region_id in {host.region_id for host in hosts}}


def load_usage(hosts: Sequence[Host]) -> Iterator[HostUsage]:
    """Yield each host's usage, with the same number of queries for any number of hosts."""
    by_region = _load_limits_by_region(hosts)
    routes = ClassRoute.objects.filter(region__in=by_region).select_related("workload_class__isolation")
    fields = (f"workload_class__{field}" for field in ("name", "isolation__boundary", "isolation__require_sandbox"))
    routes = routes.only("region", *fields).order_by("workload_class__name")
    slots = leases.holding_slots().filter(group__host__in=hosts).values_list("group__host", "job__workload_class")
    running = {(host, class_id): count for host, class_id, count in slots.order_by().annotate(count=Count("*"))}
    for host in hosts:
        in_force = by_region[host.region_id]
        classes = [
            _build_class_usage(host, workload_class, running.get((host.pk, workload_class.pk), 0), in_force)
            for workload_class in (route.workload_class for route in routes if route.region_id == host.region_id)
            if eligibility.may_run(host, workload_class) or (host.pk, workload_class.pk) in running
        ]
        restraints = [restraint for restraint in in_force.restraints if restraint.host_id == host.pk]
        yield HostUsage(host, classes, in_force.reservations.get(host.pk), restraints)


def _build_class_usage(host: Host, workload_class: WorkloadClass, running: int, in_force: LimitsInForce) -> ClassUsage:
    limit = in_force.get_current_limit(host, workload_class.pk)
    if (reserved := in_force.reservations.get(host.pk)) and reserved.is_held:
        trial_limits = reserved.get_limits_by_release(workload_class.pk)
        limit = trial_limits.get(reserved.release_id, EffectiveLimit(0, 0, 0, LimitBasis.TRIAL))
    breach = in_force.breaches.get((host.pk, workload_class.pk))
    return ClassUsage(workload_class, running, limit, MarginAction(breach[0]) if breach else None)


def class_limits_table(workload_class: WorkloadClass, refreshed: Sequence[Limit]) -> Table:
    """Return a table of a class's limits, with one row for all hosts that have the same limit and shape.

    The `basis` of each of `refreshed` is newer than the stored one, and replaces it.
    """
    bases = {(row.region_id, row.release_id, row.shape): row.basis for row in refreshed}
    regions = workload_class.class_routes.values("region")
    in_service = Host.objects.filter(region__in=regions).exclude(mode=Mode.RETIRED).order_by("name")
    hosts = [host for host in in_service if eligibility.may_run(host, workload_class)]
    by_region = _load_limits_by_region(hosts)
    hosts_by_limit: dict[tuple[str, EffectiveLimit], list[Host]] = {}
    for host in hosts:
        in_force = by_region[host.region_id]
        allowed = in_force.get_configured_limit(host, workload_class.pk)
        release_id = in_force.get_active_release_id(workload_class.pk)
        basis = bases.get((host.region_id, release_id, host.shape), allowed.basis)
        hosts_by_limit.setdefault((host.shape, replace(allowed, basis=LimitBasis(basis))), []).append(host)
    rows = []
    for (shape, applied), matching in hosts_by_limit.items():
        limit = cells.spaced(describe_limit(applied), cells.state(LimitBasis(applied.basis)))
        rows.append(Row(matching[0].pk, [limit, shape, cells.wrapped(cells.links(matching))]))
    return Table("Limits in force", ["Limit", "Host shape", "Hosts"], rows, "No host may run this class yet.")
