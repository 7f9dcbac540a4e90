"""Count the PostgreSQL connections that hosts need, and those that are available."""

import math
from collections.abc import Collection

from django.conf import settings

from apps.capacity import sql
from apps.capacity.planner.supply import ClassSupply, RegionSupply
from apps.core.db import raw_sql
from apps.core.db.connections import WEB_POOL_SIZE
from apps.fleet import group_planning, hosts
from apps.fleet.limits import EffectiveLimit
from apps.fleet.models import Group, GroupState, Host

PER_HOST = 6
"""The agent, its listener and its two periodic-task threads, and the cluster's reader and listener."""
PER_GROUP = 2
"""A worker's ORM thread and its listener."""
MIN_PER_HOST = PER_HOST + PER_GROUP
PER_WEB = WEB_POOL_SIZE + 1
"""A full connection pool and the listener."""


def count_per_host(supply: RegionSupply, class_supply: ClassSupply, allowed: EffectiveLimit) -> int:
    """Return the connections of one host with the class at its limit, including the other pools' warm groups."""
    pool = class_supply.workload_class.pool
    others = {other.workload_class.pool for other in supply.classes.values()} - {pool}
    class_groups = math.ceil(allowed.per_host / allowed.per_group) if pool else allowed.per_host
    return PER_HOST + PER_GROUP * (class_groups + min(len(others), group_planning.MAX_WARM_GROUPS))


def count_available(planned: Collection[Host]) -> int:
    """Return the connections left for the planned hosts, after one web process, the lanes and all other hosts."""
    others = hosts.live().exclude(pk__in=[host.pk for host in planned])
    groups = Group.objects.exclude(state=GroupState.CLOSED).filter(host__in=others)
    total: int = raw_sql.fetch_value(sql.AVAILABLE_CONNECTIONS)
    for_lanes = 2 * (settings.NOTIFICATION_LANES + 1)  # two for each lane, and two for their cluster
    return max(0, total - PER_WEB - for_lanes - PER_HOST * others.count() - PER_GROUP * groups.count())
