from apps.fleet.models.limits import Breach, Limit, LimitBasis, MarginAction, Peak
from apps.fleet.models.running import (
    GROUP,
    HOST,
    PROVEN,
    SILENCE,
    Group,
    GroupState,
    Host,
    HostState,
    Reservation,
    ReservationState,
    Shortage,
)

__all__ = [
    "GROUP",
    "HOST",
    "PROVEN",
    "SILENCE",
    "Breach",
    "Group",
    "GroupState",
    "Host",
    "HostState",
    "Limit",
    "LimitBasis",
    "MarginAction",
    "Peak",
    "Reservation",
    "ReservationState",
    "Shortage",
]
