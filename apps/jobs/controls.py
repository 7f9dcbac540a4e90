"""Pausing, resuming and draining a class, a host or a group, and retiring a host. Running jobs always finish."""

import time
from enum import StrEnum

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Now

from apps.core.db import advisory_locks
from apps.core.db.outages import OutageLog
from apps.core.errors import Conflict, NotFound
from apps.core.states import Mode
from apps.fleet import groups
from apps.fleet.models import HEARTBEAT_TIMEOUT, Group, GroupState, Host, HostState
from apps.jobs import reaper
from apps.jobs.lifecycle import attempt_finish, leases
from apps.jobs.models import Lease
from apps.policies import audit, permissions
from apps.policies.models import WorkloadClass

ControlTarget = WorkloadClass | Host | Group


class Control(StrEnum):
    PAUSE = "pause"
    RESUME = "resume"
    DRAIN = "drain"
    RETIRE = "retire"


_RESULTING_MODE = {
    Control.PAUSE: Mode.PAUSED,
    Control.RESUME: Mode.SERVING,
    Control.DRAIN: Mode.DRAINING,
    Control.RETIRE: Mode.RETIRED,
}
EFFECTS: dict[type[ControlTarget], dict[Control, str]] = {
    WorkloadClass: {
        Control.PAUSE: "It refuses new jobs and starts none. Its queued jobs wait, and expire when their time is up.",
        Control.RESUME: "It takes new jobs, and starts those that are queued.",
        Control.DRAIN: "It refuses new jobs, and runs those that are queued.",
    },
    Host: {
        Control.PAUSE: "It starts no job, and keeps its browsers warm.",
        Control.RESUME: "It opens browsers as it needs them, and starts jobs.",
        Control.DRAIN: "It starts no job, and closes each browser when its jobs have ended.",
        Control.RETIRE: "It is drained, and no longer counts as a host that a job could wait for.",
    },
    Group: {
        Control.PAUSE: "It starts no job and stays open, while another group serves in its place.",
        Control.RESUME: "It starts jobs again.",
        Control.DRAIN: "It starts no job, and closes when its jobs have ended. This cannot be undone.",
    },
}
"""The controls that each kind of target supports, with the description that users see."""
_SHUTDOWN_STATES = (GroupState.DRAINING, GroupState.CLOSING, GroupState.CLOSED)
_HOST_IS_DOWN = Q(host__state__in=[HostState.STOPPED, HostState.LOST])
_HOST_IS_SILENT = Q(host__heartbeat_at__lte=Now() - HEARTBEAT_TIMEOUT)
HOST_RETIRED_REASON = "host_retired"
_POLL_INTERVAL_S = 0.5


def get_kind(target: ControlTarget) -> str:
    return str(target._meta.verbose_name)


def get_name(target: ControlTarget) -> str:
    return str(target.pk) if isinstance(target, Group) else target.name


def describe(target: ControlTarget) -> str:
    return f"the {get_kind(target)} {get_name(target)}"


def get_mode(target: ControlTarget) -> Mode:
    return Mode.DRAINING if isinstance(target, Group) and target.state in _SHUTDOWN_STATES else Mode(target.mode)


def can_control(user: User, target: ControlTarget) -> bool:
    return permissions.can_operate(user) or (isinstance(target, WorkloadClass) and permissions.can_manage(user, target))


def require_permission(user: User, target: ControlTarget, control: Control) -> None:
    who = "its owner, an operator" if isinstance(target, WorkloadClass) else "an operator"
    permissions.require(can_control(user, target), f"Only {who} or an admin can {control} {describe(target)}.")


def _get_conflict(target: ControlTarget, control: Control) -> str | None:
    if isinstance(target, Group) and target.state in _SHUTDOWN_STATES and control != Control.DRAIN:
        return f"Cannot {control} {describe(target)}: it is {target.state}, and that is final."
    if target.mode == Mode.RETIRED and control == Control.PAUSE:
        return f"Cannot pause {describe(target)}: it is retired. Resume it first."
    return None


def _is_applied(target: ControlTarget, control: Control) -> bool:
    return get_mode(target) == _RESULTING_MODE[control] or (target.mode == Mode.RETIRED and control == Control.DRAIN)


def get_available(user: User, target: ControlTarget) -> list[Control]:
    """Return the controls that the user may apply and that would change something."""
    allowed = (control for control in EFFECTS[type(target)] if not _get_conflict(target, control))
    useful = [control for control in allowed if not _is_applied(target, control)]
    return useful if useful and can_control(user, target) else []


def apply(actor: User, target: ControlTarget, control: Control, reason: str = "") -> bool:
    """Apply the control and refresh `target`. Return false if it was already in that mode."""
    changed = _change_mode(actor, target, control, reason)
    if isinstance(target, Host) and control == Control.RETIRE:
        # Check the heartbeat too: if this was the last host, no other process may have marked it lost.
        _close_orphaned_groups(groups.open_on(target).filter(_HOST_IS_DOWN | _HOST_IS_SILENT))
    target.refresh_from_db()
    return changed


@transaction.atomic
def _change_mode(actor: User, target: ControlTarget, control: Control, reason: str) -> bool:
    if isinstance(target, WorkloadClass):
        # Saving policy writes the whole row, and would restore the mode that it had read.
        advisory_locks.acquire("policy")
    stored: QuerySet = type(target).objects.filter(pk=target.pk)
    if (row := stored.select_for_update(no_key=True).first()) is None:
        raise NotFound(f"Cannot {control} {describe(target)}: it has been deleted.")
    require_permission(actor, row, control)
    reason = audit.clean_reason(reason)
    if conflict := _get_conflict(row, control):
        raise Conflict(conflict)
    if _is_applied(row, control):
        return False
    if isinstance(row, Group) and control == Control.DRAIN:
        audit.log("group.drain_requested", row.pk, actor, reason)
        groups.close_if_pending(row, "operator")
        groups.drain(row, "operator")
    else:
        stored.update(mode=_RESULTING_MODE[control])
        event = "resumed" if control == Control.RESUME else _RESULTING_MODE[control]
        audit.log(f"{get_kind(row)}.{event}", get_name(row), actor, reason, was=row.mode)
    return True


def close_groups_of_retired_hosts() -> None:
    """Close the groups of hosts that were retired first and lost afterwards."""
    open_groups = Group.objects.exclude(state=GroupState.CLOSED)
    _close_orphaned_groups(open_groups.filter(_HOST_IS_DOWN, host__mode=Mode.RETIRED))


def _close_orphaned_groups(orphans: QuerySet[Group]) -> None:
    """Close groups that have no agent. A worker that has outlived its agent is left to finish its jobs."""
    held = leases.unexpired()
    for group in orphans.filter(heartbeat_at__lte=Now() - HEARTBEAT_TIMEOUT).exclude(pk__in=held.values("group")):
        attempt_finish.close_group(group, HOST_RETIRED_REASON)


def _get_running_leases(target: ControlTarget) -> QuerySet[Lease]:
    holder = {WorkloadClass: "attempt__counts_for", Host: "group__host", Group: "group"}[type(target)]
    return Lease.objects.filter(ended_at=None, **{holder: target})


def count_load(target: ControlTarget) -> dict[str, int]:
    """Count the jobs and groups that a control on this target affects."""
    load = {"running_jobs": _get_running_leases(target).count()}
    if isinstance(target, WorkloadClass):
        load["queued_jobs"] = target.jobs.queued().without_trials().count()
    elif isinstance(target, Host):
        load["open_groups"] = groups.open_on(target).count()
    return load


def is_empty(target: ControlTarget) -> bool:
    if isinstance(target, WorkloadClass):
        # One statement, or a job that moves between the queue and a slot could be missed in both.
        queued = target.jobs.queued().without_trials().values("pk")[:1]
        return not queued.union(_get_running_leases(target).values("job")[:1], all=True).exists()
    # A dead host's groups stay open in the database, so waiting for them would never end.
    open_groups = Group.objects.exclude(Q(state=GroupState.CLOSED) | _HOST_IS_SILENT)
    own_groups = open_groups.filter(host=target) if isinstance(target, Host) else open_groups.filter(pk=target.pk)
    return not (_get_running_leases(target).exists() or own_groups.exists())


def wait_until_empty(target: ControlTarget) -> None:
    outage = OutageLog("Waiting for the drain")
    while True:
        with outage.retrying():
            if is_empty(target):
                return
            if not _is_applied(target, Control.DRAIN):
                raise Conflict(f"Someone has ended the drain: {describe(target)} is {target.mode} now.")
            time.sleep(_POLL_INTERVAL_S)
            reaper.end_overdue()  # no agent or web may be running to do it
            target.refresh_from_db()
