"""How many hosts the database has connections for."""

import math
from collections.abc import Collection

from django.conf import settings

from apps.capacity.planner.supply import ClassSupply, RegionSupply
from apps.core.db import raw_sql
from apps.core.db.connections import WEB_POOL_SIZE
from apps.fleet import group_planning, hosts
from apps.fleet.limits import EffectiveLimit
from apps.fleet.models import Group, GroupState, Host

PER_HOST = 6
"""The agent, its listener and its two threads of chores; the cluster's reader and its listener."""
PER_GROUP = 2
"""Its thread for the ORM, and its listener."""
PER_WEB = WEB_POOL_SIZE + 1
"""A full pool, and its listener."""

_OPEN_TO_US = """
    SELECT current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
"""


def count_per_host(supply: RegionSupply, footing: ClassSupply, allowed: EffectiveLimit) -> int:
    """With the class at its limit, and the other pools' warm groups beside it."""
    pool = footing.workload_class.pool
    others = {it.workload_class.pool for it in supply.classes.values()} - {pool}
    own = math.ceil(allowed.per_host / allowed.per_group) if pool else allowed.per_host
    return PER_HOST + PER_GROUP * (own + min(len(others), group_planning.MAX_WARM_GROUPS))


def count_available(planned: Collection[Host]) -> int:
    """For those hosts and any that join them: what one web and the rest of the fleet, as it is now, leave."""
    others = hosts.live().exclude(pk__in=[it.pk for it in planned])
    groups = Group.objects.exclude(state=GroupState.CLOSED).filter(host__in=others)
    most: int = raw_sql.fetch_value(_OPEN_TO_US)
    of_lanes = 2 * (settings.NOTIFICATION_LANES + 1)  # as for a group, and the same for their cluster
    return max(0, most - PER_WEB - of_lanes - PER_HOST * others.count() - PER_GROUP * groups.count())
