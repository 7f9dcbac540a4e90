"""How many hosts the database has connections for."""

import math
from collections.abc import Collection

from django.conf import settings

from apps.capacity.planner.supply import Footing, Supply
from apps.core import records
from apps.core.connections import WEB_POOL
from apps.fleet import hosts, planning
from apps.fleet.limits import Allowance
from apps.fleet.models import Group, GroupState, Host

OF_HOST = 6
"""The agent, its listener and its two threads of chores; the cluster's reader and its listener."""
OF_GROUP = 2
"""Its thread for the ORM, and its listener."""
OF_WEB = WEB_POOL + 1
"""A full pool, and its listener."""

_OPEN_TO_US = """
    SELECT current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
"""


def per_host(supply: Supply, footing: Footing, allowed: Allowance) -> int:
    """With the class at its limit, and the other pools' warm groups beside it."""
    pool = footing.workload_class.pool
    others = {it.workload_class.pool for it in supply.classes.values()} - {pool}
    own = math.ceil(allowed.per_host / allowed.per_group) if pool else allowed.per_host
    return OF_HOST + OF_GROUP * (own + min(len(others), planning.MOST_WARM))


def available(planned: Collection[Host]) -> int:
    """For those hosts and any that join them: what one web and the rest of the fleet, as it is now, leave."""
    others = hosts.live().exclude(pk__in=[it.pk for it in planned])
    groups = Group.objects.exclude(state=GroupState.CLOSED).filter(host__in=others)
    most: int = records.value(_OPEN_TO_US)
    of_lanes = 2 * (settings.NOTIFICATION_LANES + 1)  # as for a group, and the same for their cluster
    return max(0, most - OF_WEB - of_lanes - OF_HOST * others.count() - OF_GROUP * groups.count())
