"""Pages for hosts, groups and leases. They are read-only, apart from the operators' controls."""

from collections.abc import Iterator, Sequence
from typing import TypedDict

from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import Q, QuerySet
from django.template.defaultfilters import filesizeformat
from django.urls import URLPattern

from apps.console.components import cells
from apps.console.components.changelist import condition_filter, name_filter, state_filter
from apps.console.components.sections import Code
from apps.console.pages import operator_controls
from apps.console.pages.base_admin import READ_METHODS, ConsoleAdmin, related_table
from apps.console.pages.event_admin import history_table
from apps.console.pages.fleet import fleet_map, host_limits
from apps.console.pages.incidents import signal_sections
from apps.console.pages.releases import release_admin
from apps.console.pages.row_types import GroupRow, WithAnnotations
from apps.core.rendering.sections import Banner, Button, Facts, Section
from apps.core.states import Colour, Mode
from apps.fleet.models import Group, GroupState, Host, HostState
from apps.identities.models import Identity
from apps.jobs.controls import get_mode
from apps.jobs.lifecycle import leases
from apps.jobs.models import ContextState, Lease
from apps.policies.models import Region, Release

_SANDBOX_LABELS = {
    True: cells.label("On", Colour.SUCCESS),
    False: cells.label("Off", Colour.DANGER),
    None: cells.label("Unknown"),
}
_SANDBOX_RULE = (
    "Every browser starts with its sandbox, and goes without only where the kernel or the container refuses it. "
    "It then opens only the destinations that a route lists, unless the host has LOADLINE_SANDBOX=off. "
    "A class whose isolation policy requires the sandbox never runs in such a browser."
)

_STARTUP_STAGES = {"join": "joining", "workers": "workers", "browser": "browser", "first_job": "first job"}


class _Usage(TypedDict):
    usage: host_limits.HostUsage


HostRow = WithAnnotations[Host, _Usage]


def _format_size(size: int | None) -> str:
    return cells.NOTHING if size is None else filesizeformat(size)


class HostAdmin(ConsoleAdmin):
    list_display = ["name", "state", "running", "region_and_shape", "sandbox", "memory_free", "last_heard"]
    list_filter = [state_filter(HostState), name_filter("region", Region)]
    search_fields = ["name", "zone"]
    search_help_text = "Name or zone"
    ordering = ["name"]
    empty_message = "No host has joined yet. Start one with: loadline worker --host NAME"
    watches = "host group job lease class measurement incident"
    detail_watches = f"{watches} {signal_sections.WATCHES}"
    list_select_related = ["region", "dedicated_to"]

    def prepare_rows(self, hosts: Sequence[HostRow]) -> None:
        for host, usage in zip(hosts, host_limits.load_usage(hosts), strict=True):
            host.usage = usage

    def get_extra_urls(self) -> list[URLPattern]:
        return [self.path("map/", "map", fleet_map.fleet_map_view, READ_METHODS), *operator_controls.get_urls(self)]

    def get_buttons(self, user: User, host: Host) -> Iterator[Button]:
        yield from operator_controls.get_buttons(user, host)
        yield from signal_sections.incident_buttons(user, host)

    def state(self, host: HostRow) -> str:
        return cells.stacked(cells.label(*condition) for condition in host.usage.conditions)

    @admin.display(description="Running, of its limit")
    def running(self, host: HostRow) -> str:
        return host.usage.render_meters()

    def region_and_shape(self, host: Host) -> str:
        dedicated = host.dedicated_to and cells.spaced("dedicated to", cells.link(host.dedicated_to))
        region = cells.with_note(cells.link(host.region), dedicated)
        return cells.stacked([region, cells.narrow(cells.note(host.shape))])

    def sandbox(self, host: Host) -> str:
        return _SANDBOX_LABELS[host.sandboxed]

    def memory_free(self, host: Host) -> str:
        return cells.narrow(f"{filesizeformat(host.memory_available_bytes)} of {filesizeformat(host.memory_bytes)}")

    def last_heard(self, host: Host) -> str:
        return cells.ago(host.heartbeat_at)

    def get_sections(self, user: User, host: HostRow) -> Iterator[Section]:
        self.prepare_rows([host])
        yield from operator_controls.mode_banners(host)
        yield from host.usage.get_banners()
        yield from signal_sections.alert_banners(host)
        yield from release_admin.missing_release_banners(host)
        if host.note:
            yield Banner("Why it is not ready", host.note, Colour.WARNING)
        if host.shortage:
            yield Banner(f"It is short of {host.shortage}", "It starts no job until it has more.", Colour.DANGER)
        took_s = host.stages_s
        stages = [(name, cells.duration(took_s[key])) for key, name in _STARTUP_STAGES.items() if key in took_s]
        facts = {
            "State": cells.state(HostState(host.state)),
            "Mode": cells.state(Mode(host.mode)),
            "Shape": host.shape,
            "Region": cells.link(host.region),
            "Zone": cells.plain(host.zone),
            "Network class": cells.plain(host.network_class),
            "Dedicated to": cells.link(host.dedicated_to),
            "Releases": cells.links(host.releases.all()),
            "Machine": host.machine.split()[0],
            "Joined": cells.timestamp(host.joined_at),
            "Ready": cells.timestamp(host.ready_at),
            "Ready after": cells.duration(sum(took_s.values())) if took_s else cells.NOTHING,
            "Last heard": self.last_heard(host),
        }
        yield Facts("Host", facts, footer=cells.spaced("Start-up took:", cells.pairs(stages)) if stages else "")
        yield host.usage.build_table()
        yield signal_sections.host_section(host)
        resources = {
            "CPUs": cells.plain(host.cpus),
            "Memory free": self.memory_free(host),
            "Emergency threshold": cells.with_note(f"{host.emergency_memory * 100:g}%", "of memory free"),
            "Disk free": _format_size(host.disk_free_bytes),
            "Processes and threads free": (
                cells.with_note(str(pids.available), f"of {pids.limit}") if (pids := host.pids) else "No cgroup limit"
            ),
            "Least time between starts": cells.duration(host.start_interval_s),
        }
        yield Facts("Resources", resources)
        if host.sandboxed is None:
            yield Banner("The sandbox is unknown", "No browser has started here yet.", note=_SANDBOX_RULE)
        elif host.sandboxed:
            yield Banner("The sandbox is on", "Pages run inside Chromium's sandbox.", Colour.SUCCESS, _SANDBOX_RULE)
        else:
            yield Banner("The sandbox is off", host.sandbox_note, Colour.DANGER, _SANDBOX_RULE)
        is_open = Q(host=host) & ~Q(state=GroupState.CLOSED)
        yield related_table(Group, "Open groups", is_open, empty="No browser is open here.", without=["host"])
        yield history_table("host", host.name)


class GroupAdmin(ConsoleAdmin):
    list_display = ["id", "state", "running", "host", "pool", "release", "sandbox", "created_at"]
    list_filter = [state_filter(GroupState), name_filter("host", Host), name_filter("release", Release)]
    search_fields = ["=id", "host__name", "pool", "reason"]
    search_help_text = "Number, host, pool or reason"
    empty_message = "A group is one browser process. A host opens one when it starts: loadline worker --host NAME"
    watches = "group job lease"

    def get_rows(self) -> QuerySet[Group]:
        return Group.objects.select_related("host", "release").annotate(running=leases.count_slots("group"))

    def state(self, group: Group) -> str:
        state = cells.state(GroupState(group.state))
        if get_mode(group) == Mode.PAUSED:
            state = cells.spaced(state, cells.state(Mode.PAUSED))
        retiring = "retiring: " if group.reason and group.state == GroupState.ACTIVE else ""
        return cells.with_note(state, retiring + group.reason.replace("_", " "))

    @admin.display(description="Running, of its limit")
    def running(self, group: GroupRow) -> str:
        return cells.NOTHING if group.state == GroupState.CLOSED else cells.meter(group.running, group.limit)

    def pool(self, group: Group) -> str:
        return group.pool or cells.note("one job only")

    def sandbox(self, group: Group) -> str:
        return _SANDBOX_LABELS[group.sandboxed]

    def get_sections(self, user: User, group: GroupRow) -> Iterator[Section]:
        is_open = group.state != GroupState.CLOSED
        if is_open:
            yield from operator_controls.mode_banners(group)
        facts = {
            "State": self.state(group),
            "Mode": cells.state(get_mode(group)) if is_open else cells.NOTHING,
            "Running, of its limit": self.running(group),
            "Host": cells.link(group.host),
            "Release": cells.link(group.release),
            "Pool": self.pool(group),
            "Sandbox": self.sandbox(group),
            "Residual memory": _format_size(group.residual_bytes),
            "Process ids": cells.joined(f"{role} {pid}" for role, pid in group.pids.items()),
            "Created": cells.timestamp(group.created_at),
            "Ready": cells.timestamp(group.ready_at),
            "Last heard": cells.timestamp(group.heartbeat_at),
            "Closed": cells.timestamp(group.closed_at),
        }
        yield Facts("Group", facts)
        if group.detail:
            yield Code("What the failed launch said", group.detail)
        holding, without = Q(group=group, released_at=None), ["group", "host", "ended_at"]
        yield related_table(Lease, "Slots taken", holding, empty="No job is running here.", without=without)
        yield history_table("group", group.pk)

    def get_buttons(self, user: User, group: Group) -> Iterator[Button]:
        return operator_controls.get_buttons(user, group)

    def get_extra_urls(self) -> list[URLPattern]:
        return operator_controls.get_urls(self)


class LeaseAdmin(ConsoleAdmin):
    list_display = ["id", "state", "context", "job", "host", "group", "identity", "started", "ended_at"]
    list_filter = [
        condition_filter(
            "state", {"live": Q(released_at=None), "released": Q(released_at__isnull=False), "fenced": Q(fenced=True)}
        ),
        name_filter("host", Host, "group__host"),
        name_filter("identity", Identity),
    ]
    empty_message = "Each attempt at a job holds a lease on its slot. Submit a job to see one."
    watches = "job lease"
    list_select_related = ["attempt", "group__host", "identity"]

    def state(self, lease: Lease) -> str:
        if lease.ended_at is None:
            return cells.label("Live", Colour.INFO)
        ended = cells.label("Fenced", Colour.DANGER) if lease.fenced else cells.label("Ended")
        return ended if lease.released_at else cells.with_note(ended, "its slot is still taken")

    def context(self, lease: Lease) -> str:
        return cells.state(ContextState(lease.context))

    def job(self, lease: Lease) -> str:
        return cells.with_note(cells.job_link(lease.job_id), f"attempt {lease.attempt.number}")

    def host(self, lease: Lease) -> str:
        return cells.link(lease.group.host)

    def started(self, lease: Lease) -> str:
        return cells.timestamp(lease.attempt.started_at)

    def get_sections(self, user: User, lease: Lease) -> Iterator[Section]:
        facts = {
            "State": self.state(lease),
            "Context": self.context(lease),
            "Job": self.job(lease),
            "Host": self.host(lease),
            "Group": cells.link(lease.group),
            "Identity": cells.link(lease.identity),
            "Started": self.started(lease),
            "Lapses unless renewed": cells.timestamp(None if lease.ended_at else lease.expires_at),
            "Deadline": cells.timestamp(lease.deadline_at),
            "Ended": cells.timestamp(lease.ended_at),
            "Slot returned": cells.timestamp(lease.released_at),
        }
        yield Facts("Lease", facts)
