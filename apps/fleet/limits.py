"""How many jobs a host runs at once before anything has been measured."""

from apps.browser.order import MB

CONTEXTS_PER_CORE = 2
MEMORY_PER_CONTEXT = 256 * MB
MEMORY_KEPT_FREE = 512 * MB
"""For the browser itself, its driver, and a margin."""
MOST_PER_GROUP = 8
"""The jobs that one browser's death can take with it."""


def provisional_limit(cpus: float, memory_available_bytes: int) -> int:
    by_memory = (memory_available_bytes - MEMORY_KEPT_FREE) // MEMORY_PER_CONTEXT
    return max(1, min(int(cpus * CONTEXTS_PER_CORE), by_memory))


def group_limit(host_limit: int, pool: str) -> int:
    return min(host_limit, MOST_PER_GROUP) if pool else 1
