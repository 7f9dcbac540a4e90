"""Each class's running jobs on a host, against the limit in force there."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from django.db.models import Count

from apps.capacity.models import Measurement
from apps.capacity.reports.sections import describe_limit
from apps.console.components import cells
from apps.core.rendering.sections import Banner, Row, Table
from apps.core.states import Colour, Mode, State
from apps.fleet import eligibility, limits, limits_in_force
from apps.fleet.limits import EffectiveLimit
from apps.fleet.limits_in_force import ActiveRestraint, LimitsInForce, LiveReservation
from apps.fleet.models import Host, HostState, Level, Limit, LimitBasis, MarginAction, ReservationState
from apps.incidents.models import Incident
from apps.jobs.lifecycle import leases
from apps.policies.models import ClassRoute, WorkloadClass

_MAX_NAMED_CLASSES = 3


class ClassUsage(NamedTuple):
    workload_class: WorkloadClass
    running: int
    allowed: EffectiveLimit
    breach: MarginAction | None

    def meter(self) -> str:
        return _meter(self.running, self.allowed)


@dataclass(frozen=True)
class HostUsage:
    uses: list[ClassUsage]
    reserved: LiveReservation | None
    restraints: list[ActiveRestraint]

    @property
    def is_held(self) -> bool:
        return self.reserved is not None and self.reserved.is_held


def _meter(running: int, allowed: EffectiveLimit) -> str:
    return cells.joined([cells.meter(running, allowed.per_host), cells.state(LimitBasis(allowed.basis))], " ")


def prepare(hosts: Sequence[Host]) -> None:
    in_force = {region: limits_in_force.load(region) for region in {host.region_id for host in hosts}}
    routed = ClassRoute.objects.filter(region__in=in_force).select_related("workload_class__isolation")
    needed = ("name", "isolation__boundary", "isolation__require_sandbox")
    class_routes = routed.only("region", *(f"workload_class__{field}" for field in needed)).order_by(
        "workload_class__name"
    )
    slots = leases.holding_slots().filter(group__host__in=hosts).values_list("group__host", "job__workload_class")
    running = {(host, class_id): count for host, class_id, count in slots.order_by().annotate(count=Count("*"))}
    for host in hosts:
        here = in_force[host.region_id]
        classes = [route.workload_class for route in class_routes if route.region_id == host.region_id]
        uses = [
            _build_class_usage(host, workload_class, running.get((host.pk, workload_class.pk), 0), here)
            for workload_class in classes
            if eligibility.may_run(host, workload_class) or (host.pk, workload_class.pk) in running
        ]
        restraints = [restraint for restraint in here.restraints if restraint.host_id == host.pk]
        vars(host)["standing"] = HostUsage(uses, here.reservations.get(host.pk), restraints)


def _build_class_usage(host: Host, workload_class: WorkloadClass, running: int, in_force: LimitsInForce) -> ClassUsage:
    allowed = in_force.get_current_limit(host, workload_class.pk)
    if (reserved := in_force.reservations.get(host.pk)) and reserved.is_held:
        allowed = reserved.get_limits_by_release(workload_class.pk).get(
            reserved.release_id, EffectiveLimit(0, 0, 0, LimitBasis.TRIAL)
        )
    breach = in_force.breaches.get((host.pk, workload_class.pk))
    return ClassUsage(workload_class, running, allowed, MarginAction(breach[0]) if breach else None)


def _standing(host: Host) -> HostUsage:
    standing: HostUsage = vars(host)["standing"]
    return standing


def get_conditions(host: Host) -> Iterator[tuple[str, Colour]]:
    """Yield a label and colour for the host's state, and for everything else that restricts it."""
    standing = _standing(host)
    states: list[State] = [HostState(host.state)]
    if host.mode != Mode.SERVING:
        states.append(Mode(host.mode))
    states += dict.fromkeys(Level(restraint.level) for restraint in standing.restraints)
    if standing.reserved:
        states.append(ReservationState(standing.reserved.state))
    yield from ((state.label, state.colour) for state in states)
    if host.shortage:
        yield f"Short of {host.shortage}", Colour.DANGER
    if any(use.breach for use in standing.uses):
        yield "Margin lost", Colour.DANGER


def incident_links(host: Host) -> str:
    """Return links to the incidents that restrict the host, or an empty string."""
    incidents = [Incident(pk=restraint.incident_id) for restraint in _standing(host).restraints]
    return cells.links(incidents) if incidents else ""


def get_emergency_memory(host: Host) -> float:
    """Return the highest emergency threshold that applies: the host's own, or that of a class's limit."""
    return max([host.emergency_memory, *(use.allowed.emergency_memory for use in _standing(host).uses)])


def meters(host: Host) -> str:
    """Return a meter for each class. Classes without their own limit share the provisional one, and so one meter."""
    standing, provisional = _standing(host), limits.build_provisional(host.provisional_limit)
    uses = [use for use in standing.uses if use.allowed.per_host or use.running or not standing.is_held]
    lines = [cells.joined([_class_names([use]), use.meter()], " ") for use in uses if use.allowed != provisional]
    if rest := [use for use in uses if use.allowed == provisional]:
        meter = _meter(sum(use.running for use in rest), provisional)
        lines.append(cells.joined([_class_names(rest) if lines else "", meter], " "))
    return cells.stacked(lines)


def _class_names(uses: Sequence[ClassUsage]) -> str:
    more = f" and {len(uses) - _MAX_NAMED_CLASSES} more" if len(uses) > _MAX_NAMED_CLASSES else ""
    return cells.narrow(
        cells.with_note("", ", ".join(use.workload_class.name for use in uses[:_MAX_NAMED_CLASSES]) + more)
    )


def get_banners(host: Host) -> Iterator[Banner]:
    standing = _standing(host)
    for restraint in standing.restraints:
        level, incident = Level(restraint.level), Incident(pk=restraint.incident_id)
        text = cells.joined(
            [cells.link(incident), "holds it back until it has recovered. Resume does not end that."], " "
        )
        yield Banner(level.label, text, level.colour)
    if reserved := standing.reserved:
        doing = "It runs only trial jobs." if reserved.is_held else "It is finishing the work that it had accepted."
        measurement = Measurement.objects.filter(reservation=reserved.id).only("pk").first()
        text = cells.joined([doing, *([cells.link(measurement, "See the measurement.")] if measurement else [])], " ")
        note = f"It should return to service in about {cells.format_duration(max(1, round(reserved.remaining_s)))}."
        yield Banner(f"It is reserved for {reserved.purpose}", text, Colour.INFO, note)
    for use in standing.uses:
        if use.breach:
            text = f"Available memory fell below the emergency threshold of its limit. In effect: {use.breach.label}."
            yield Banner(f"The class {use.workload_class} has lost its margin here", text, Colour.DANGER)


def host_limits_table(host: Host) -> Table:
    rows = []
    for use in _standing(host).uses:
        allowed = use.allowed
        part = f"1/{allowed.carried}" if allowed.carried else cells.NOTHING
        figures = [use.meter(), allowed.per_group, cells.plain(allowed.ceiling), part]
        rows.append(Row(use.workload_class.pk, [cells.link(use.workload_class), *figures]))
    headings = [
        "Class",
        "Running, of its limit",
        "Per group",
        "Ceiling for the whole fleet",
        "A job's part of the host",
    ]
    footer = "The parts of all running jobs add up to one host at most." if rows else ""
    return Table("Limits", headings, rows, "No class may run here.", footer=footer)


def class_limits_table(workload_class: WorkloadClass, refreshed: Sequence[Limit]) -> Table:
    """Return a table of a class's limits, with one row for all hosts that have the same limit and shape.

    The `basis` of each of `refreshed` is newer than the stored one, and replaces it.
    """
    bases = {(row.region_id, row.release_id, row.shape): row.basis for row in refreshed}
    regions = workload_class.class_routes.values("region")
    hosts = [
        host
        for host in Host.objects.filter(region__in=regions).exclude(mode=Mode.RETIRED).order_by("name")
        if eligibility.may_run(host, workload_class)
    ]
    in_force = {region: limits_in_force.load(region) for region in {host.region_id for host in hosts}}
    hosts_by_limit: dict[tuple[str, EffectiveLimit], list[Host]] = {}
    for host in hosts:
        here = in_force[host.region_id]
        allowed = here.get_configured_limit(host, workload_class.pk)
        basis = bases.get((host.region_id, here.get_active_release_id(workload_class.pk), host.shape), allowed.basis)
        hosts_by_limit.setdefault((host.shape, replace(allowed, basis=LimitBasis(basis))), []).append(host)
    rows = []
    for (shape, applied), matching in hosts_by_limit.items():
        limit = cells.joined([describe_limit(vars(applied)), cells.state(LimitBasis(applied.basis))], " ")
        rows.append(Row(matching[0].pk, [limit, shape, cells.wrapped(cells.links(matching))]))
    return Table("Limits in force", ["Limit", "Host shape", "Hosts"], rows, "No host may run this class yet.")
