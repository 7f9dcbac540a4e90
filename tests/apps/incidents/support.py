"""Helpers that run monitoring cycles. They simulate time by moving stored timestamps into the past."""

import re
import shlex
from datetime import timedelta

from django.core.management import get_commands, load_command_class
from django.db import connection
from django.db.models import F
from django.db.models.functions import Now

from apps.core.db import clock
from apps.core.failures import ErrorKind, Failure
from apps.core.units import MB
from apps.fleet import groups, hosts, limits_in_force, memory_margins, start_pacing
from apps.fleet.models import Group, Host, Restraint
from apps.incidents import monitor, periods
from apps.incidents.metrics import counters as metric_counters
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Alert, Incident, Watch
from apps.jobs.lifecycle import attempt_finish
from apps.jobs.scheduling import claims as scheduling_claims
from apps.machine.resources import Resources
from tests.support.factories.records import add_group, claim_all, finish

TIMEOUT = Failure(ErrorKind.TIMEOUT, "timeout", "The job took too long.")
NOT_FOUND = Failure(ErrorKind.APPLICATION, "http_error", "The site answered 404.")
SHORT, PLENTY = 0.08, 0.9
_TIMES = {
    "incidents_watch": "read_at summed_up_at",
    "incidents_reading": "at",
    "incidents_alert": "raised_at seen_at told_at cleared_at",
    "incidents_incident": "since opened_at present_at contained_at recovery_began_at closed_at",
    "incidents_round": "started_at finished_at",
    "core_event": "at",
    "fleet_host": "short_since",
    "fleet_group": "created_at started_at ready_at closed_at",
    "jobs_job": "queued_at due_at finished_at",
    "jobs_attempt": "started_at finished_at",
    "jobs_lease": "ended_at",
    "capacity_measurement": "started_at",
    "rollouts_promotion": "created_at",
}
_AGE = ";".join(
    f"UPDATE {table} SET " + ", ".join(f"{column} = {column} - interval '{{0:f}} s'" for column in columns.split())
    for table, columns in _TIMES.items()
)


def move_time_back(seconds):
    with connection.cursor() as cursor:
        cursor.execute(_AGE.format(seconds))


def run_cycles(times=1, *, readings=1, before=None):
    """Run cycles that are `readings` periods apart, however slow the test is. `before` gets each cycle's index."""
    running = Host.objects.exclude(state__in=["lost", "stopped"])
    for number in range(times):
        if before:
            before(number)
        move_time_back(
            max(0, periods.to_seconds(readings) + 0.01 - (clock.now() - Watch.objects.get().read_at).total_seconds())
        )
        running.update(heartbeat_at=Now())
        metric_counters.flush_refusal_counts()
        monitor.run_cycle(Watch.objects.get(), FleetSnapshot(clock.now()))
        running.update(heartbeat_at=Now() + timedelta(days=1))


def report_resources(host, share, disk_mb=10_000, pids=None):
    """Report a host's resources as its agent does."""
    host.refresh_from_db()
    resources = start_pacing.HostSample(
        Resources(host.cpus, host.memory_bytes, int(host.memory_bytes * share), pids), disk_mb * MB
    )
    shortage = start_pacing.compute_pace(resources, host.emergency_memory, host.shortage).shortage
    hosts.heartbeat(host, resources, start_pacing.StartPace(shortage, 0), host.processes)
    memory_margins.update_breaches(host, hosts.get_eligible_classes(host), limits_in_force.load(host.region_id))
    Host.objects.filter(pk=host.pk).update(heartbeat_at=Now() + timedelta(days=1))


def go_silent(host):
    Host.objects.filter(pk=host.pk).update(heartbeat_at=Now() - timedelta(minutes=1))
    hosts.mark_silent_as_lost()


def come_back(host):
    host.refresh_from_db()
    assert hosts.revive(host)


def close_drained():
    for group in Group.objects.filter(state="draining"):
        attempt_finish.close_group(group)


def group_on(host):
    return groups.open_on(host).select_related("host").filter(state="active").first() or add_group(host)


def run_trials(host, **outcome):
    """Run the host's trial jobs, and return how many ran."""
    ran = 0
    while claims := claim_all(group_on(host), scheduling_claims.claim_trial_job):
        ran += len([finish(claim, **outcome) for claim in claims])
    return ran


def state(incident):
    incident.refresh_from_db()
    return incident.state


def get_restraints():
    return {str(restraint.host or restraint.workload_class): restraint.level for restraint in Restraint.objects.all()}


def open_alerts():
    return list(Alert.objects.filter(state="open").order_by("pk"))


def sustain():
    Alert.objects.update(raised_at=F("raised_at") - periods.to_timedelta(periods.SUSTAINED))


def short_of_memory(*short_hosts):
    """Make the hosts short of memory, and return the first host's incident."""
    for host in short_hosts:
        report_resources(host, SHORT)
    run_cycles(readings=periods.EMERGENCY + 1)
    return Incident.objects.get(host=short_hosts[0], closed_at=None)


def relieve(host):
    report_resources(host, PLENTY)
    close_drained()
    run_cycles(readings=periods.EMERGENCY + 1)


def recovering(host):
    incident = short_of_memory(host)
    relieve(host)
    assert state(incident) == "recovering"
    return incident


def show_recovery(host):
    run_cycles()
    assert run_trials(host)
    run_cycles(readings=periods.CLEARING + 1)


def verified(host):
    incident = recovering(host)
    show_recovery(host)
    assert state(incident) == "verified"
    return incident


def parse_command(command):
    """Split a `loadline` command line, and fail unless its command accepts the arguments."""
    program, name, *arguments = shlex.split(command)
    load_command_class(get_commands()[name], name).create_parser(program, name).parse_args(arguments)
    return [name, *arguments]


def find_commands(text):
    return [parse_command(line) for line in re.findall("`(loadline [^`]+)`", text)]
