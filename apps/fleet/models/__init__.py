"""Models for hosts, groups, reservations, limits and restraints."""

from apps.fleet.models.hosts import (
    GROUP_LIFECYCLE,
    HEARTBEAT_TIMEOUT,
    HOST_LIFECYCLE,
    OPERATIONAL_STATES,
    Group,
    GroupState,
    Host,
    HostState,
    Reservation,
    ReservationState,
    Shortage,
)
from apps.fleet.models.limits import Breach, Level, Limit, LimitBasis, MarginAction, Peak, Restraint

__all__ = [
    "GROUP_LIFECYCLE",
    "HEARTBEAT_TIMEOUT",
    "HOST_LIFECYCLE",
    "OPERATIONAL_STATES",
    "Breach",
    "Group",
    "GroupState",
    "Host",
    "HostState",
    "Level",
    "Limit",
    "LimitBasis",
    "MarginAction",
    "Peak",
    "Reservation",
    "ReservationState",
    "Restraint",
    "Shortage",
]
