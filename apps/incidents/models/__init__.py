"""Models for readings and counters, and for alerts and incidents."""

from apps.incidents.models.incidents import (
    INCIDENT,
    Alert,
    AlertKind,
    AlertState,
    Cause,
    Incident,
    IncidentState,
    Round,
)
from apps.incidents.models.readings import Reading, Scope, Total, Watch

__all__ = [
    "INCIDENT",
    "Alert",
    "AlertKind",
    "AlertState",
    "Cause",
    "Incident",
    "IncidentState",
    "Reading",
    "Round",
    "Scope",
    "Total",
    "Watch",
]
