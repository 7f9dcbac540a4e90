"""Whether a host that has nothing to do must work out its groups again. Asking takes one statement."""

import time
from collections.abc import Sequence

from apps.core.db import raw_sql
from apps.fleet.models import GroupState, Host
from apps.runner.agent.reconciliation import GroupSnapshot

LONGEST_S = 10
"""Groups age without an event, and an event can commit after one with a higher id."""
_NEWS = """
    SELECT (SELECT max(id) FROM core_event),
           EXISTS (SELECT FROM policies_workloadclass class, LATERAL (
               SELECT FROM jobs_job
               WHERE state = 'queued' AND trial_host_id IS NULL AND workload_class_id = class.id
                 AND region_id = %(region)s AND queued_at <= statement_timestamp()
               ORDER BY queued_at LIMIT 1) head)
           OR EXISTS (SELECT FROM fleet_peak WHERE region_id = %(region)s
                      AND warm_from <= statement_timestamp() AND ends_at > statement_timestamp())
"""


class Rest:
    """Every change of policy, limit or release logs an event, so while there is none the last answer stands."""

    def __init__(self) -> None:
        self._found: object = None
        self._until = 0.0
        self.is_on = False
        """The last answer of `goes_on`."""
        self.least_memory = 0.0

    def goes_on(self, host: Host, seen: Sequence[GroupSnapshot]) -> bool:
        """Ask before reading anything else, so that what changes meanwhile is news the next time."""
        before, self._found = self._found, _calm(host, seen)
        if self._found is None or self._found != before or host.memory_share < self.least_memory:
            self._until = 0
        self.is_on = time.monotonic() < self._until
        return self.is_on

    def begin(self, least_memory: float, *, until: float) -> None:
        """For a host whose groups were found right. Below that share of memory it has something to do."""
        self._until, self.least_memory = min(until, time.monotonic() + LONGEST_S), least_memory


def _calm(host: Host, seen: Sequence[GroupSnapshot]) -> object:
    """What must stay the same. None if there is work, or trouble."""
    if host.shortage or host.short_since or any(it.busy or it.group.state != GroupState.ACTIVE for it in seen):
        return None
    [(last_event, has_work)] = raw_sql.fetch_all(_NEWS, {"region": host.region_id})
    return None if has_work else (last_event, host.state, host.mode, [(it.group.pk, it.group.mode) for it in seen])
