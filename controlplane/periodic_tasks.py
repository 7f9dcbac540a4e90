"""The schedule of every periodic task. It is here because the agent cannot import the apps above it."""

from django.contrib.sessions.backends.db import SessionStore

from apps.capacity import models as capacity
from apps.capacity.limits.staleness import update_staleness
from apps.capacity.measurement.services import end_abandoned_measurements
from apps.capacity.planner import peaks
from apps.configuration import bucket_cleanup
from apps.core.states import Mode
from apps.core.storage import deletion_queue
from apps.fleet import encryption_keys
from apps.fleet.models import Group, GroupState, Peak
from apps.incidents import monitor
from apps.incidents.metrics import counters
from apps.jobs import controls, recurring, retention
from apps.jobs.artifacts.storage import delete_stray_files
from apps.jobs.models import Attempt, Job
from apps.notifications import expiry_reminders
from apps.notifications.models import Receiver
from apps.notifications.queue import backlog
from apps.notifications.queue.lane_supervisor import LaneSupervisor
from apps.notifications.sending import signing
from apps.rollouts import models as rollouts
from apps.rollouts.comparison.output_samples import delete_expired_files
from apps.rollouts.comparison.services import advance_queue
from apps.rollouts.promotion import canaries
from apps.rollouts.releases import candidates
from apps.runner.periodic import PeriodicTask

_MEASUREMENTS = capacity.Measurement.objects.all()
_OPEN_MEASUREMENTS = _MEASUREMENTS.filter(state__in=capacity.OPEN_STATES)
_OPEN_COMPARISONS = rollouts.Comparison.objects.filter(state__in=rollouts.OPEN_STATES)
_GROUPS_TO_CLOSE = Group.objects.filter(host__mode=Mode.RETIRED).exclude(state=GroupState.CLOSED)
_WITH_STRAY_FILES = Attempt.objects.filter(has_stray_files=True)
_TRIAL_JOBS = Job.objects.filter(reservation__isnull=False, input_removed=False)

_SHARED_WITH_WEB = [
    PeriodicTask("flush_refusal_counts", counters.flush_refusal_counts, 2),
    PeriodicTask("end_abandoned_measurements", end_abandoned_measurements, 6, only_if=_OPEN_MEASUREMENTS),
    PeriodicTask("advance_comparisons", advance_queue, 6, only_if=_OPEN_COMPARISONS),
    PeriodicTask("monitor", monitor.run_cycle_if_due, monitor.POLL_INTERVAL_S, only_if=monitor.DUE),
]
"""The intervals are the agent's. Web runs all of these every 2 s."""
TIME_CRITICAL = [
    PeriodicTask("fire_recurring_jobs", recurring.fire_due, 1),
    PeriodicTask("close_groups_of_retired_hosts", controls.close_groups_of_retired_hosts, 2, only_if=_GROUPS_TO_CLOSE),
    *_SHARED_WITH_WEB,
    PeriodicTask(
        "roll_back_canaries", canaries.roll_back_failing_canaries, 2, only_if=canaries.get_running(), by_one_host=True
    ),
    PeriodicTask("supervise_notification_lanes", LaneSupervisor().supervise, 2),
]
HOUSEKEEPING = [
    PeriodicTask("delete_stray_files", delete_stray_files, 5, only_if=_WITH_STRAY_FILES),
    PeriodicTask("discard_trials", retention.discard_trials, 10, only_if=_TRIAL_JOBS),
    PeriodicTask("apply_retention", retention.sweep, 60),
    PeriodicTask("clear_expired_sessions", SessionStore.clear_expired, 3600),
    PeriodicTask("update_staleness", update_staleness, 10, only_if=_MEASUREMENTS, by_one_host=True),
    PeriodicTask("refresh_peaks", peaks.refresh_peaks, 10, only_if=Peak.objects.all(), by_one_host=True),
    PeriodicTask("delete_comparison_files", delete_expired_files, 30, only_if=rollouts.ComparisonFile.objects.all()),
    PeriodicTask("delete_old_deliveries", backlog.delete_old_deliveries, 60),
    PeriodicTask("check_receivers", backlog.check_receivers, 30, only_if=Receiver.objects.all(), by_one_host=True),
    PeriodicTask("delete_expired_secrets", signing.delete_expired_secrets, 600),
    PeriodicTask("send_expiry_reminders", expiry_reminders.send_due_reminders, 60, by_one_host=True),
    PeriodicTask("send_upgrade_reminders", candidates.send_upgrade_reminders, 600),
    PeriodicTask("delete_queued_files", deletion_queue.delete_due, 10, only_if=deletion_queue.DUE),
    PeriodicTask("clean_up_bucket", bucket_cleanup.run_due, 60),
]
"""These run on a thread of their own, so that a storage which hangs makes no recurring job late."""
WEB_LANE_SUPERVISOR = LaneSupervisor(start_delay_s=4)
"""Runs the notification lanes in web if no host does, so that the loss of the last host is still reported."""


def run_web_tasks() -> None:
    """Run the tasks that must continue when no host is left."""
    encryption_keys.ensure_registered()
    for task in _SHARED_WITH_WEB:
        task.run()
