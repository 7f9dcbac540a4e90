"""Waiting for a job from a command, which has no event loop."""

import time
from contextlib import closing

from apps.core import events
from apps.core.listening import CONNECTED, Doorbell
from apps.jobs import ending
from apps.jobs.models import Job

_LOOK_S = 2


def wait_for_end(job: Job, timeout_s: float) -> bool:
    """Brings the job up to date, and says whether it has ended."""
    deadline = time.monotonic() + timeout_s
    with closing(Doorbell(events.EVENTS_CHANNEL)) as doorbell:
        while not job.has_ended and (left := deadline - time.monotonic()) > 0:
            if not any(hint == CONNECTED or hint.subject == str(job.pk) for hint in doorbell.wait(min(left, _LOOK_S))):
                ending.expire_overdue(pk=job.pk)  # with no host running, nothing else would
            job.refresh_from_db()
    return job.has_ended
