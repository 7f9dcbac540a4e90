"""Hand-written SQL for heartbeats, and for the hosts and limits that every submission and every claim reads."""

from apps.core.db.raw_sql import ModelColumns
from apps.fleet.models import HEARTBEAT_TIMEOUT, OPERATIONAL_STATES, Host
from apps.policies.sql import DEFAULT_RELEASE_ID

HOST_IS_LIVE = f"""(
    host.state IN ({", ".join(f"'{state}'" for state in OPERATIONAL_STATES)})
    AND host.heartbeat_at > statement_timestamp() - interval '{HEARTBEAT_TIMEOUT.total_seconds()} s')
"""
"""The SQL form of `hosts.IS_LIVE`, for a table with the alias `host`. A test compares the two."""
GROUP_IS_SERVING = "state = 'active' AND mode = 'serving'"

HOST = ModelColumns(Host, "host")
HOST_FOR_ADMISSION = ModelColumns(
    Host, "host", without=["shares", "processes", "stages_s", "joined_at", "ready_at", "short_since"]
)
_IN_REGION = "FROM fleet_host host WHERE region_id = %s AND mode <> 'retired'"
HOSTS_IN_REGION = f"SELECT {HOST_FOR_ADMISSION}, {HOST_IS_LIVE} {_IN_REGION}"
LIVE_HOSTS_IN_REGION = f"""
    SELECT {HOST_FOR_ADMISSION}, ARRAY(SELECT release_id FROM fleet_host_releases WHERE host_id = host.id)
    {_IN_REGION} AND {HOST_IS_LIVE}
"""

HOST_HEARTBEAT = f"""
    UPDATE fleet_host host
    SET heartbeat_at = statement_timestamp(), memory_available_bytes = %s, disk_free_bytes = %s, cpu_busy = %s,
        cpu_pressure = %s, shortage = %s, start_interval_s = %s, pids_max = %s, pids_available = %s, processes = %s
    WHERE id = %s AND joined_at = %s RETURNING {HOST}
"""
GROUP_HEARTBEAT = """
    UPDATE fleet_group own SET heartbeat_at = statement_timestamp(), start_latency_s = %s
    FROM fleet_host host WHERE own.id = %s AND host.id = own.host_id
    RETURNING own.state, host.state, own.limit,
              EXISTS (SELECT FROM fleet_restraint WHERE host_id = host.id OR host_id IS NULL)
"""

LIMITS_IN_FORCE = f"""
    SELECT {DEFAULT_RELEASE_ID},
           (SELECT json_agg(json_build_array(workload_class_id, release_id, state, canary_hosts))
            FROM policies_classrelease WHERE region_id = %(region)s AND state IN ('active', 'canary')),
           (SELECT json_agg(json_build_array(
                       workload_class_id, region_id, release_id,
                       coalesce(class_release.state IN ('active', 'retired'), release.is_default), shape, basis,
                       per_host, per_group, carried, ceiling, emergency_memory, on_margin_lost))
            FROM fleet_limit JOIN policies_release release ON release.id = release_id
            LEFT JOIN policies_classrelease class_release USING (workload_class_id, region_id, release_id)
            WHERE ended_at IS NULL),
           (SELECT json_agg(json_build_array(host_id, workload_class_id, action, is_diverted))
            FROM fleet_breach WHERE ended_at IS NULL),
           (SELECT json_agg(json_build_array(
                       host_id, id, state, purpose, release_id, limits,
                       extract(epoch FROM expected_end_at - statement_timestamp())))
            FROM fleet_reservation WHERE state <> 'ended'),
           (SELECT json_agg(json_build_array(incident_id, host_id, workload_class_id, level)) FROM fleet_restraint)
"""
