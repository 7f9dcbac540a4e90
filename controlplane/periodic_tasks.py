"""The periodic work of the apps that the agent cannot import."""

from apps.capacity import models as capacity
from apps.capacity.limits import staleness
from apps.capacity.measurement import services as measurement_services
from apps.capacity.planner import peaks
from apps.configuration import bucket_cleanup
from apps.core.db.compiled import ExistsQuery
from apps.core.storage import deletion_queue
from apps.fleet import encryption_keys
from apps.fleet.models import Peak
from apps.incidents import monitor
from apps.incidents.metrics import counters as metric_counters
from apps.notifications import expiry_reminders
from apps.notifications.models import Receiver
from apps.notifications.queue import backlog
from apps.notifications.queue.lane_supervisor import MAY_HAVE_WORK, LaneSupervisor
from apps.notifications.sending import signing
from apps.rollouts import models as rollouts
from apps.rollouts.comparison import output_samples
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.promotion import canaries
from apps.rollouts.releases import candidates
from apps.runner.periodic import Every, Schedule, select_runnable

_SHARED_WITH_WEB: Schedule = {
    measurement_services.end_abandoned_measurements: Every(
        2, ExistsQuery(capacity.Measurement.objects.filter(state__in=capacity.OPEN_STATES))
    ),
    comparison_services.advance_queue: Every(
        2, ExistsQuery(rollouts.Comparison.objects.filter(state__in=rollouts.OPEN_STATES))
    ),
    monitor.run_cycle_if_due: Every(monitor.POLL_INTERVAL_S, monitor.IS_DUE),
}
TIME_CRITICAL: Schedule = {
    metric_counters.flush_refusal_counts: Every(2),
    **_SHARED_WITH_WEB,
    canaries.roll_back_failing_canaries: Every(2, ExistsQuery(canaries.get_running()), by_one_host=True),
    LaneSupervisor().keep_lanes: Every(2, MAY_HAVE_WORK),
}
HOUSEKEEPING: Schedule = {
    staleness.update_staleness: Every(10, ExistsQuery(capacity.Measurement.objects.all()), by_one_host=True),
    peaks.refresh_peaks: Every(10, ExistsQuery(Peak.objects.all()), by_one_host=True),
    output_samples.delete_expired_files: Every(30, ExistsQuery(rollouts.ComparisonFile.objects.all())),
    backlog.delete_old_deliveries: Every(60),
    backlog.check_receivers: Every(30, ExistsQuery(Receiver.objects.all()), by_one_host=True),
    signing.delete_expired_secrets: Every(600, ExistsQuery(signing.get_expired_secrets())),
    expiry_reminders.send_due_reminders: Every(60, by_one_host=True),
    candidates.send_upgrade_reminders: Every(600),
    deletion_queue.delete_due: Every(10, deletion_queue.ANY_DUE),
    bucket_cleanup.run_due: Every(60),
}
WEB_LANE_SUPERVISOR = LaneSupervisor(start_delay_s=4)
"""Web's. It runs the lanes when no host has, so that the death of the last one is still told."""


def run_web_tasks() -> None:
    """The part that web does too, since the host that is gone may have been the only one."""
    metric_counters.flush_refusal_counts()
    encryption_keys.ensure_registered()
    for chore in select_runnable(_SHARED_WITH_WEB):
        chore()
