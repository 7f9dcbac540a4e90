"""Models for hosts, reservations, groups, limits, breaches, restraints and peaks."""

from datetime import timedelta

from django.db import models
from django.db.models import CheckConstraint, F, Q, UniqueConstraint
from django.db.models.functions import Now

from apps.core.models import NamedModel, NumberedModel
from apps.core.states import Colour, Mode, State
from apps.core.system.processes import ProcessRef
from apps.core.transitions import StateMachine
from apps.machine.resources import Pids
from apps.policies.models import Region, Release, WorkloadClass

HEARTBEAT_TIMEOUT = timedelta(seconds=15)
"""A host or a group that has sent no heartbeat for this long is considered lost."""


class HostState(State):
    STARTING = "starting", Colour.INFO, "Starting"
    READY = "ready", Colour.SUCCESS, "Ready"
    STANDBY = "standby", Colour.WARNING, "Lacks an active release"
    STOPPING = "stopping", Colour.WARNING, "Stopping"
    STOPPED = "stopped", Colour.NEUTRAL, "Stopped"
    LOST = "lost", Colour.DANGER, "Lost"


OPERATIONAL_STATES = (HostState.READY, HostState.STANDBY)
"""The states of a host that has passed its startup job, and runs jobs on the releases that it has."""

HOST_LIFECYCLE = StateMachine(
    "host",
    {
        HostState.STARTING: {HostState.STOPPED, HostState.LOST},
        HostState.READY: {HostState.STARTING, HostState.STANDBY, HostState.LOST},
        HostState.STANDBY: {HostState.STARTING, HostState.READY, HostState.LOST},
        HostState.STOPPING: {HostState.STARTING, *OPERATIONAL_STATES, HostState.LOST},
        HostState.STOPPED: set(HostState) - {HostState.STOPPED},
        HostState.LOST: {HostState.STARTING, *OPERATIONAL_STATES, HostState.STOPPING},
    },
)


class Shortage(models.TextChoices):
    """What has stopped a host's starts."""

    MEMORY = "memory"
    DISK = "disk"
    PROCESSES = "processes"


class Host(NamedModel):
    region = models.ForeignKey(Region, models.PROTECT, related_name="hosts")
    zone = models.CharField(max_length=253, blank=True)
    network_class = models.CharField(max_length=63, blank=True)
    dedicated_to = models.ForeignKey(WorkloadClass, models.PROTECT, null=True, blank=True, related_name="hosts")
    machine = models.CharField(max_length=255, help_text="Where the agent runs. Process ids mean something only there.")
    state = models.CharField(max_length=16, choices=HostState, default=HostState.STOPPED)
    mode = models.CharField(max_length=16, choices=Mode, default=Mode.SERVING)
    note = models.TextField(blank=True, help_text="Why it cannot run jobs.")
    releases = models.ManyToManyField(Release, related_name="hosts")

    cpus = models.FloatField("CPUs")
    memory_bytes = models.PositiveBigIntegerField()
    memory_available_bytes = models.PositiveBigIntegerField()
    graphics = models.CharField(max_length=16, default="software")
    os_image = models.CharField("OS image", max_length=200, blank=True)
    provisional_limit = models.PositiveIntegerField(help_text="Jobs at once, of classes that have no approved limit.")
    disk_free_bytes = models.PositiveBigIntegerField(null=True)
    pids_max = models.PositiveIntegerField(
        null=True, help_text="Its cgroup's limit on processes and threads. Null if it has none."
    )
    pids_available = models.PositiveIntegerField(null=True, help_text="How many more processes and threads can start.")
    emergency_memory = models.FloatField(default=0.1, help_text="Starts stop when less than this share is available.")
    shortage = models.CharField(max_length=16, choices=Shortage, blank=True)
    short_since = models.DateTimeField(null=True, blank=True, help_text="Set while it is past an emergency threshold.")
    cpu_busy = models.FloatField("CPU in use", null=True, help_text="A share, over the last seconds.")
    cpu_pressure = models.FloatField(
        "CPU pressure", null=True, help_text="The share of time that work waited for a CPU."
    )
    start_interval_s = models.FloatField(default=0, help_text="The least time between two starts.")
    shares = models.JSONField(default=dict, help_text="What classes have had of its slots while they competed.")
    sandboxed = models.BooleanField(null=True, help_text="Unknown until a browser has started.")
    sandbox_note = models.TextField(blank=True, help_text="Why the sandbox is off.")

    processes = models.JSONField(default=list, help_text="The agent's and its cluster's, each as id and start time.")
    joined_at = models.DateTimeField(db_default=Now())
    ready_at = models.DateTimeField(null=True, blank=True)
    stages_s = models.JSONField(default=dict, help_text="How long each stage of becoming ready took.")
    heartbeat_at = models.DateTimeField(db_default=Now())

    @property
    def queue(self) -> str:
        return f"groups:{self.name}"

    @property
    def shape(self) -> str:
        # Rounded, because machines of one type differ by the few megabytes that their kernels reserve.
        gigabytes = float(f"{self.memory_bytes / 2**30:.2g}")
        network = f", {self.network_class} network" if self.network_class else ""
        return f"{self.cpus:g} CPUs, {gigabytes:g} GB, {self.graphics} graphics{network}"

    @property
    def pids(self) -> Pids | None:
        return None if self.pids_max is None else Pids(self.pids_max, self.pids_available or 0)

    @property
    def memory_share(self) -> float:
        return self.memory_available_bytes / self.memory_bytes

    @property
    def failure_domain(self) -> str:
        return f"zone {self.zone}" if self.zone else f"machine {self.machine.split()[0]}"


class ReservationState(State):
    WAITING = "waiting", Colour.INFO, "Finishing its work"
    HELD = "held", Colour.WARNING, "Reserved"
    ENDED = "ended", Colour.NEUTRAL, "Ended"


class Reservation(models.Model):
    """A period in which a host runs only trial jobs. It expires unless its owner renews it."""

    host = models.ForeignKey(Host, models.PROTECT, related_name="reservations")
    purpose = models.CharField(max_length=100, help_text="As in `a measurement of reports`.")
    state = models.CharField(max_length=16, choices=ReservationState, default=ReservationState.WAITING)
    release = models.ForeignKey(Release, models.PROTECT, related_name="+", help_text="What its groups run now.")
    limits = models.JSONField(default=dict, help_text="The trial limit of each class, by the class's id.")
    created_at = models.DateTimeField(db_default=Now())
    expected_end_at = models.DateTimeField()
    lapses_at = models.DateTimeField()
    ended_at = models.DateTimeField(null=True, blank=True)
    why = models.CharField(max_length=32, blank=True, help_text="How it ended.")

    class Meta:
        constraints = [UniqueConstraint(fields=["host"], condition=~Q(state="ended"), name="one_reservation")]

    def __str__(self) -> str:
        return f"{self.host} for {self.purpose}"


class GroupState(State):
    PENDING = "pending", Colour.NEUTRAL, "Pending"
    STARTING = "starting", Colour.INFO, "Starting"
    ACTIVE = "active", Colour.SUCCESS, "Active"
    DRAINING = "draining", Colour.WARNING, "Draining"
    CLOSING = "closing", Colour.WARNING, "Closing"
    CLOSED = "closed", Colour.NEUTRAL, "Closed"


GROUP_LIFECYCLE = StateMachine(
    "group",
    {
        GroupState.STARTING: {GroupState.PENDING},
        GroupState.ACTIVE: {GroupState.STARTING},
        GroupState.DRAINING: {GroupState.STARTING, GroupState.ACTIVE},
        GroupState.CLOSING: {GroupState.STARTING, GroupState.ACTIVE, GroupState.DRAINING},
        GroupState.CLOSED: set(GroupState) - {GroupState.CLOSED},
    },
)


class Group(NumberedModel):
    """One browser process. It is `closed` only once that process is known dead."""

    host = models.ForeignKey(Host, models.PROTECT, related_name="groups")
    release = models.ForeignKey(Release, models.PROTECT, related_name="groups")
    reservation = models.ForeignKey(Reservation, models.PROTECT, null=True, blank=True, related_name="groups")
    pool = models.CharField(max_length=80, blank=True, help_text="Empty for a browser that runs one job and closes.")
    state = models.CharField(max_length=16, choices=GroupState, default=GroupState.PENDING)
    mode = models.CharField(max_length=16, choices=Mode, default=Mode.SERVING)
    reason = models.CharField(max_length=32, blank=True, help_text="Why it is retiring, drains or has closed.")
    detail = models.TextField(blank=True, help_text="What a failed launch said.")
    limit = models.PositiveIntegerField(help_text="The most jobs at once that any class of its pool may have in it.")
    sandboxed = models.BooleanField(null=True)
    start_latency_s = models.FloatField(default=0, help_text="How long its contexts have lately taken to open.")
    residual_bytes = models.PositiveBigIntegerField(null=True, help_text="The memory that belongs to no job.")

    processes = models.JSONField(default=list, help_text="Worker, driver and browser, each as id and start time.")
    process_roles = models.JSONField(
        default=list, help_text="The role of each of `processes`: worker, driver or browser."
    )
    folder = models.CharField(max_length=255, help_text="Its temporary files.")
    created_at = models.DateTimeField(db_default=Now())
    heartbeat_at = models.DateTimeField(db_default=Now())
    started_at = models.DateTimeField(null=True, blank=True)
    ready_at = models.DateTimeField(null=True, blank=True)
    closed_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        indexes = [models.Index(fields=["host"], condition=~Q(state="closed"), name="group_open")]
        constraints = [CheckConstraint(condition=~Q(pool="") | Q(limit=1), name="own_browser_runs_one_job")]

    @property
    def process_refs(self) -> list[ProcessRef]:
        return [ProcessRef(*recorded) for recorded in self.processes]

    @property
    def pids(self) -> dict[str, int]:
        """Return each process's id by its role. Playwright's driver runs only while jobs need it."""
        return {role: ref.pid for role, ref in zip(self.process_roles, self.process_refs, strict=False)}


class LimitBasis(State):
    PROVISIONAL = "provisional", Colour.WARNING, "Provisional"
    APPROVED = "approved", Colour.SUCCESS, "Approved"
    STALE = "stale", Colour.WARNING, "Stale"
    TRIAL = "trial", Colour.INFO, "Trial"


class MarginAction(models.TextChoices):
    """What happens on a host whose available memory falls below a limit's emergency threshold."""

    REDUCE = "reduce", "Reduce admission"
    DIVERT = "divert", "Divert the class to another host"
    DRAIN = "drain", "Drain the host"


class Limit(models.Model):
    """How many jobs of a class may run on hosts of one shape. A row can only be lowered; a raise is a new row."""

    workload_class = models.ForeignKey(WorkloadClass, models.PROTECT, related_name="limit_rows", verbose_name="class")
    region = models.ForeignKey(Region, models.PROTECT, related_name="+")
    release = models.ForeignKey(Release, models.PROTECT, related_name="+")
    shape = models.CharField(max_length=160, blank=True, help_text="Empty where a provisional limit was lowered.")
    basis = models.CharField(max_length=16, choices=LimitBasis)

    per_host = models.PositiveIntegerField()
    per_group = models.PositiveIntegerField()
    carried = models.PositiveIntegerField(null=True, help_text="Each job takes one part in this many of a host.")
    ceiling = models.PositiveIntegerField(null=True, blank=True, help_text="Jobs at once in the whole fleet.")
    emergency_memory = models.FloatField(help_text="The margin is lost when less than this share is available.")
    on_margin_lost = models.CharField(max_length=16, choices=MarginAction)

    created_at = models.DateTimeField(db_default=Now())
    ended_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        constraints = [
            UniqueConstraint(
                fields=["workload_class", "region", "release", "shape"],
                condition=Q(ended_at=None),
                name="one_limit_in_force",
            ),
            CheckConstraint(condition=Q(per_group__gte=1, per_host__gte=F("per_group")), name="limit_is_whole"),
        ]

    def __str__(self) -> str:
        return f"{self.per_host} of {self.workload_class}"


class Breach(models.Model):
    """A period in which a host is below a limit's memory threshold, and the limit's action applies."""

    host = models.ForeignKey(Host, models.PROTECT, related_name="breaches")
    workload_class = models.ForeignKey(WorkloadClass, models.PROTECT, related_name="+")
    action = models.CharField(max_length=16, choices=MarginAction)
    is_diverted = models.BooleanField(default=False, help_text="Another host can take the class.")
    began_at = models.DateTimeField(db_default=Now())
    short_at = models.DateTimeField(db_default=Now(), help_text="When the margin was last seen lost.")
    ended_at = models.DateTimeField(null=True, blank=True)

    class Meta:
        verbose_name_plural = "breaches"
        constraints = [
            UniqueConstraint(fields=["host", "workload_class"], condition=Q(ended_at=None), name="one_open_breach")
        ]

    def __str__(self) -> str:
        return f"{self.workload_class} on {self.host}"


class Level(State):
    """How far an incident holds a host or a class back."""

    RATIONED = "rationed", Colour.WARNING, "Takes only jobs that can start soon"
    REDUCED = "reduced", Colour.WARNING, "At half its limit"
    STOPPED = "stopped", Colour.DANGER, "Takes no new jobs"
    OUT = "out", Colour.DANGER, "Out of rotation"


class Restraint(models.Model):
    """An incident's restriction on a host or a class. It is separate from their modes, so `resume` does not lift it."""

    incident_id = models.BigIntegerField(primary_key=True)
    host = models.ForeignKey(Host, models.CASCADE, null=True, related_name="restraints")
    workload_class = models.ForeignKey(WorkloadClass, models.CASCADE, null=True, related_name="restraints")
    level = models.CharField(max_length=16, choices=Level)

    def __str__(self) -> str:
        return f"{self.host or self.workload_class}: {self.level}"


class Peak(NumberedModel):
    """A time at which a class expects a high rate. Hosts have its groups open from `warm_from`."""

    workload_class = models.ForeignKey(WorkloadClass, models.CASCADE, related_name="peaks", verbose_name="class")
    region = models.ForeignKey(Region, models.CASCADE, related_name="+")
    rate = models.FloatField(help_text="Jobs a second.")
    provisioning_s = models.FloatField(default=0, help_text="How long a new host takes to exist, before it joins.")
    warm_from = models.DateTimeField()
    starts_at = models.DateTimeField()
    ends_at = models.DateTimeField()
