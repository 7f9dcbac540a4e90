"""Loadline's own jobs, which show that a host works by taking the real path on it."""

from datetime import timedelta
from importlib import resources

from django.db import transaction
from django.db.models.functions import Now

from apps.core import events
from apps.fleet.models import Host
from apps.jobs.models import Job, JobInput
from apps.policies import approvals
from apps.policies.models import Profile, WorkloadClass

BUNDLED_JOB = {
    "html": resources.files(__package__).joinpath("bundled.html").read_text(encoding="utf-8"),
    "wait_for": "#drawn",
    "output": "screenshot",
}
_PATIENCE = timedelta(seconds=60)


@transaction.atomic
def submit(host: Host, workload_class: WorkloadClass) -> Job:
    """Queues the bundled page for the host, in the kind of browser that the class runs in."""
    job = Job.objects.create(
        trial_host=host,
        workload_class=workload_class,
        region_id=host.region_id,
        profile=Profile.objects.get(name=approvals.DEFAULT_PROFILE),
        submitter_id=workload_class.owner_id,
        timeout_s=_PATIENCE.total_seconds(),
        queued_at=Now(),
        due_at=Now(),
        start_by=Now() + _PATIENCE,
    )
    work = {name: value for name, value in BUNDLED_JOB.items() if name != "html"}
    # Small enough for the lowest limits that a class can set.
    size = {"viewport": {"width": 640, "height": 480}, "scale": 1}
    JobInput.objects.create(job=job, work=work | size, html=BUNDLED_JOB["html"].encode())
    events.log("job.queued", job.pk, wake=True, trial_host=host.name)
    return job
