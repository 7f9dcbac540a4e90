"""The connection counts and waiting times that a gate records for its job."""

from dataclasses import dataclass


@dataclass
class Traffic:
    connected: int = 0
    failed: int = 0
    denied: int = 0
    connect_ms: float = 0
    """Summed over the connections that were made."""
    waited_ms: float = 0
    """Time spent waiting for the route and the site: the idle periods that incoming data ended."""
