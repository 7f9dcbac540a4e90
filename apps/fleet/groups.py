"""Moving a group through its states. Repeating a call does no harm."""

import secrets
from collections.abc import Mapping
from typing import NamedTuple

from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now

from apps.core.db import raw_sql
from apps.core.events import event_log
from apps.core.system.processes import ProcessRef
from apps.fleet import sql
from apps.fleet.group_planning import GroupKind
from apps.fleet.models import GROUP_LIFECYCLE, Group, GroupState, Host, HostState

# Not TMPDIR: the browser creates sockets here, whose paths are limited to about 100 bytes, and may run as another user.
_FOLDER_PREFIX = "/tmp/loadline-group-"


def open_on(host: Host | int) -> QuerySet[Group]:
    return Group.objects.filter(host=host).exclude(state=GroupState.CLOSED)


@transaction.atomic
def create_pending(host: Host, kind: GroupKind, limit: int) -> Group:
    group = Group.objects.create(
        host=host,
        release_id=kind.release_id,
        pool=kind.pool,
        reservation_id=kind.reservation_id,
        limit=limit if kind.pool else 1,
        folder=_FOLDER_PREFIX + secrets.token_hex(6),
    )
    event_log.record("group.pending", group.pk, host=host.name, release=group.release.name, pool=kind.pool)
    return group


def start(group: Group, worker: ProcessRef) -> bool:
    """Make the worker the group's only owner. Return false if it has one, as when a task is delivered twice."""
    fields = {**_build_process_fields({"worker": worker}), "heartbeat_at": Now(), "started_at": Now()}
    return GROUP_LIFECYCLE.move(group, GroupState.STARTING, fields=fields)


@transaction.atomic
def activate(group: Group, processes: Mapping[str, ProcessRef], *, sandboxed: bool, sandbox_note: str) -> None:
    Host.objects.filter(pk=group.host_id).update(sandboxed=sandboxed, sandbox_note=sandbox_note)
    Group.objects.filter(pk=group.pk).update(**_build_process_fields(processes), sandboxed=sandboxed, ready_at=Now())
    group.sandboxed = sandboxed
    GROUP_LIFECYCLE.move(group, GroupState.ACTIVE, sandboxed=sandboxed)


def record_processes(group: Group, processes: Mapping[str, ProcessRef]) -> None:
    """Store the group's processes, which are given by role. The worker must come first."""
    Group.objects.filter(pk=group.pk).update(**_build_process_fields(processes))


def _build_process_fields(processes: Mapping[str, ProcessRef]) -> dict[str, object]:
    return {"processes": list(processes.values()), "process_roles": list(processes)}


@transaction.atomic
def close_if_pending(group: Group, reason: str) -> None:
    """Close the group if no worker has taken it yet."""
    if Group.objects.select_for_update(no_key=True).filter(pk=group.pk, state=GroupState.PENDING).first():
        GROUP_LIFECYCLE.move(group, GroupState.CLOSED, fields={"reason": reason, "closed_at": Now()}, reason=reason)


def resize(group: Group, limit: int) -> None:
    if group.pool and group.limit != limit:
        Group.objects.filter(pk=group.pk).update(limit=limit)
        event_log.notify_hosts("group.resized", group.pk)


class GroupHeartbeat(NamedTuple):
    state: GroupState
    """The state that the group should be in."""
    is_in_incident: bool
    """If true, an incident's recovery may have queued trial jobs for its host."""


def heartbeat(group: Group, start_latency_s: float) -> GroupHeartbeat:
    """Record a heartbeat, refresh `group.limit`, and return the group's stored state."""
    rows = raw_sql.fetch_all(sql.GROUP_HEARTBEAT, [float(start_latency_s), group.pk])
    [(state, host_state, group.limit, is_in_incident)] = rows
    if state == GroupState.ACTIVE and host_state == HostState.LOST:
        drain(group, "agent_lost")  # no agent is left to supervise it
        state = GroupState.DRAINING
    return GroupHeartbeat(GroupState(state), is_in_incident)


@transaction.atomic
def retire(group: Group, reason: str) -> None:
    """Mark the group for replacement. It keeps taking jobs until its successor is ready."""
    if Group.objects.filter(pk=group.pk, state=GroupState.ACTIVE, reason="").update(reason=reason):
        event_log.record("group.retiring", group.pk, reason=reason)
        group.reason = reason


def drain(group: Group, reason: str) -> None:
    """Stop the group from taking jobs. It closes when its running jobs have ended."""
    GROUP_LIFECYCLE.move(group, GroupState.DRAINING, fields={"reason": reason}, wake=True, reason=reason)


def begin_closing(group: Group, reason: str | None = None) -> None:
    """Tell the group to stop its running jobs now and close."""
    GROUP_LIFECYCLE.move(group, GroupState.CLOSING, fields={"reason": reason} if reason else {}, wake=True)
