"""Pages for hosts, groups and leases. They are read-only, apart from the operators' controls."""

from collections.abc import Iterator, Sequence

from django.contrib import admin
from django.contrib.auth.models import User
from django.db.models import Q, QuerySet
from django.template.defaultfilters import filesizeformat
from django.urls import URLPattern

from apps.console.components import cells
from apps.console.components.changelist import condition_filter, name_filter, state_filter
from apps.console.components.sections import Code
from apps.console.pages import operator_controls
from apps.console.pages.base_admin import READ_METHODS, ConsoleAdmin, get_admin
from apps.console.pages.event_admin import history_table
from apps.console.pages.fleet import fleet_map, host_limits
from apps.console.pages.incidents import signal_sections
from apps.console.pages.releases import release_admin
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


def _format_size(size: int | None) -> str:
    return cells.NOTHING if size is None else filesizeformat(size)


class ControllableAdmin(ConsoleAdmin):
    def get_buttons(self, user: User, row: Host | Group) -> Iterator[Button]:
        return operator_controls.get_buttons(user, row)

    def get_extra_urls(self) -> list[URLPattern]:
        return operator_controls.get_urls(self)


class HostAdmin(ControllableAdmin):
    list_display = ["name", "status", "running", "place", "sandbox", "memory", "heard"]
    list_filter = [state_filter(HostState), name_filter("region", Region)]
    search_fields = ["name", "zone"]
    search_help_text = "Name or zone"
    ordering = ["name"]
    empty_message = "No host has joined yet. Start one with: loadline worker --host NAME"
    watches = "host group job lease class measurement incident"

    def get_rows(self) -> QuerySet[Host]:
        return Host.objects.select_related("region", "dedicated_to")

    def prepare_rows(self, hosts: Sequence[Host]) -> None:
        host_limits.prepare(hosts)

    def get_extra_urls(self) -> list[URLPattern]:
        return [self.path("map/", "map", fleet_map.fleet_map_view, READ_METHODS), *super().get_extra_urls()]

    def get_buttons(self, user: User, host: Host | Group) -> Iterator[Button]:
        assert isinstance(host, Host)
        yield from super().get_buttons(user, host)
        yield from signal_sections.incident_buttons(user, host)

    def get_watches(self, host: Host) -> str:
        return f"{self.watches} {signal_sections.WATCHES}"

    @admin.display(description="State")
    def status(self, host: Host) -> str:
        return cells.stacked(cells.label(*condition) for condition in host_limits.get_conditions(host))

    @admin.display(description="Running, of its limit")
    def running(self, host: Host) -> str:
        return host_limits.meters(host)

    @admin.display(description="Region and shape")
    def place(self, host: Host) -> str:
        dedicated = host.dedicated_to and cells.joined(["dedicated to", cells.link(host.dedicated_to)], " ")
        return cells.stacked(
            [cells.with_note(cells.link(host.region), dedicated), cells.narrow(cells.with_note("", host.shape))]
        )

    def sandbox(self, host: Host) -> str:
        return _SANDBOX_LABELS[host.sandboxed]

    @admin.display(description="Memory free")
    def memory(self, host: Host) -> str:
        return cells.narrow(f"{filesizeformat(host.memory_available_bytes)} of {filesizeformat(host.memory_bytes)}")

    @admin.display(description="Last heard")
    def heard(self, host: Host) -> str:
        return cells.ago(host.heartbeat_at)

    def get_sections(self, user: User, host: Host) -> Iterator[Section]:
        self.prepare_rows([host])
        yield from operator_controls.mode_banners(host)
        yield from host_limits.get_banners(host)
        yield from signal_sections.alert_banners(host)
        yield from release_admin.missing_release_banners(host)
        if host.note:
            yield Banner("Why it is not ready", host.note, Colour.WARNING)
        if host.shortage:
            yield Banner(f"It is short of {host.shortage}", "It starts no job until it has more.", Colour.DANGER)
        stages = [
            (name, cells.format_duration(host.stages_s[key]))
            for key, name in _STARTUP_STAGES.items()
            if key in host.stages_s
        ]
        yield Facts(
            "Host",
            {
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
                "Ready after": cells.format_duration(sum(host.stages_s.values())) if host.stages_s else cells.NOTHING,
                "Last heard": self.heard(host),
            },
            footer=cells.joined(["Start-up took:", cells.pairs(stages)], " ") if stages else "",
        )
        yield host_limits.host_limits_table(host)
        yield signal_sections.host_section(host)
        yield Facts(
            "Resources",
            {
                "CPUs": cells.plain(host.cpus),
                "Memory free": self.memory(host),
                "Emergency threshold": cells.with_note(f"{host.emergency_memory * 100:g}%", "of memory free"),
                "Disk free": _format_size(host.disk_free_bytes),
                "Processes and threads free": (
                    cells.with_note(str(pids.available), f"of {pids.limit}")
                    if (pids := host.pids)
                    else "No cgroup limit"
                ),
                "Least time between starts": cells.format_duration(host.start_interval_s),
            },
        )
        yield {
            True: Banner("The sandbox is on", "Pages run inside Chromium's sandbox.", Colour.SUCCESS, _SANDBOX_RULE),
            False: Banner("The sandbox is off", host.sandbox_note, Colour.DANGER, _SANDBOX_RULE),
            None: Banner("The sandbox is unknown", "No browser has started here yet.", note=_SANDBOX_RULE),
        }[host.sandboxed]
        groups = get_admin(Group)
        open_groups = groups.get_rows().filter(host=host).exclude(state=GroupState.CLOSED).order_by("-id")
        yield groups.build_table("Open groups", open_groups, empty="No browser is open here.", without=["host"])
        yield history_table("host", host.name)


class GroupAdmin(ControllableAdmin):
    list_display = ["id", "status", "running", "host", "shares", "release", "sandbox", "created_at"]
    list_filter = [state_filter(GroupState), name_filter("host", Host), name_filter("release", Release)]
    search_fields = ["=id", "host__name", "pool", "reason"]
    search_help_text = "Number, host, pool or reason"
    ordering = ["-id"]
    empty_message = "A group is one browser process. A host opens one when it starts: loadline worker --host NAME"
    watches = "group job lease"

    def get_rows(self) -> QuerySet[Group]:
        return Group.objects.select_related("host", "release").annotate(running=leases.count_slots("group"))

    @admin.display(description="State")
    def status(self, group: Group) -> str:
        state = cells.state(GroupState(group.state))
        if get_mode(group) == Mode.PAUSED:
            state = cells.joined([state, cells.state(Mode.PAUSED)], " ")
        retiring = "retiring: " if group.reason and group.state == GroupState.ACTIVE else ""
        return cells.with_note(state, retiring + group.reason.replace("_", " "))

    @admin.display(description="Running, of its limit")
    def running(self, group: Group) -> str:
        return cells.NOTHING if group.state == GroupState.CLOSED else cells.meter(vars(group)["running"], group.limit)

    @admin.display(description="Pool")
    def shares(self, group: Group) -> str:
        return group.pool or cells.with_note("", "one job only")

    def sandbox(self, group: Group) -> str:
        return _SANDBOX_LABELS[group.sandboxed]

    def get_sections(self, user: User, group: Group) -> Iterator[Section]:
        is_open = group.state != GroupState.CLOSED
        if is_open:
            yield from operator_controls.mode_banners(group)
        yield Facts(
            "Group",
            {
                "State": self.status(group),
                "Mode": cells.state(get_mode(group)) if is_open else cells.NOTHING,
                "Running, of its limit": self.running(group),
                "Host": cells.link(group.host),
                "Release": cells.link(group.release),
                "Pool": self.shares(group),
                "Sandbox": self.sandbox(group),
                "Residual memory": _format_size(group.residual_bytes),
                "Process ids": cells.joined(f"{role} {pid}" for role, pid in group.pids.items()),
                "Created": cells.timestamp(group.created_at),
                "Ready": cells.timestamp(group.ready_at),
                "Last heard": cells.timestamp(group.heartbeat_at),
                "Closed": cells.timestamp(group.closed_at),
            },
        )
        if group.detail:
            yield Code("What the failed launch said", group.detail)
        page = get_admin(Lease)
        holding = page.get_rows().filter(group=group, released_at=None).order_by("-id")
        yield page.build_table(
            "Slots taken", holding, empty="No job is running here.", without=["group", "host", "ended_at"]
        )
        yield history_table("group", group.pk)


class LeaseAdmin(ConsoleAdmin):
    list_display = ["id", "status", "its_context", "for_job", "host", "group", "identity", "started", "ended_at"]
    list_filter = [
        condition_filter(
            "state", {"live": Q(released_at=None), "released": Q(released_at__isnull=False), "fenced": Q(fenced=True)}
        ),
        name_filter("host", Host, "group__host"),
        name_filter("identity", Identity),
    ]
    ordering = ["-id"]
    empty_message = "Each attempt at a job holds a lease on its slot. Submit a job to see one."
    watches = "job lease"

    def get_rows(self) -> QuerySet[Lease]:
        return Lease.objects.select_related("attempt", "group__host", "identity")

    @admin.display(description="State")
    def status(self, lease: Lease) -> str:
        if lease.ended_at is None:
            return cells.label("Live", Colour.INFO)
        ended = cells.label("Fenced", Colour.DANGER) if lease.fenced else cells.label("Ended")
        return ended if lease.released_at else cells.with_note(ended, "its slot is still taken")

    @admin.display(description="Context")
    def its_context(self, lease: Lease) -> str:
        return cells.state(ContextState(lease.context))

    @admin.display(description="Job")
    def for_job(self, lease: Lease) -> str:
        job = cells.job_link(lease.job_id)
        return cells.with_note(job, f"attempt {lease.attempt.number}")

    def host(self, lease: Lease) -> str:
        return cells.link(lease.group.host)

    def started(self, lease: Lease) -> str:
        return cells.timestamp(lease.attempt.started_at)

    def get_sections(self, user: User, lease: Lease) -> Iterator[Section]:
        yield Facts(
            "Lease",
            {
                "State": self.status(lease),
                "Context": self.its_context(lease),
                "Job": self.for_job(lease),
                "Host": self.host(lease),
                "Group": cells.link(lease.group),
                "Identity": cells.link(lease.identity),
                "Started": self.started(lease),
                "Lapses unless renewed": cells.timestamp(None if lease.ended_at else lease.expires_at),
                "Deadline": cells.timestamp(lease.deadline_at),
                "Ended": cells.timestamp(lease.ended_at),
                "Slot returned": cells.timestamp(lease.released_at),
            },
        )
