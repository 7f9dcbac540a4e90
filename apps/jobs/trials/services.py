"""Submitting trial jobs to one host: the bundled page that checks a new host, or a class's representative job."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from importlib import resources
from typing import Any, NamedTuple
from uuid import UUID

from django.db import transaction
from django.db.models.functions import Now

from apps.core.errors import Conflict, Refusal
from apps.core.events import event_log
from apps.core.job_limits import JobLimits
from apps.core.rendering.formats import pluralize
from apps.fleet.models import Host, Reservation, ReservationState
from apps.identities.models import Identity
from apps.jobs.admission import services as admission
from apps.jobs.admission.parsing import Submission, Upload, parse_submission
from apps.jobs.lifecycle import transitions
from apps.jobs.models import Artifact, ArtifactPurpose, Job, Lease
from apps.jobspec.attempt import ReuseLimits
from apps.policies import profile_approvals
from apps.policies.models import Profile, Region, Route, WorkloadClass

BUNDLED_JOB = {
    "html": resources.files(__package__).joinpath("bundled.html").read_text(encoding="utf-8"),
    "wait_for": "#drawn",
    "output": "screenshot",
}
_STARTUP_JOB_TIMEOUT = timedelta(seconds=60)


@transaction.atomic
def submit_startup_job(host: Host, workload_class: WorkloadClass) -> Job:
    """Queue the bundled page on the host, in the kind of browser that the class uses."""
    job = Job.objects.create(
        trial_host=host,
        is_startup_check=True,
        workload_class=workload_class,
        region_id=host.region_id,
        profile=Profile.objects.get(name=profile_approvals.DEFAULT_PROFILE),
        submitter_id=workload_class.owner_id,
        timeout_s=_STARTUP_JOB_TIMEOUT.total_seconds(),
        queued_at=Now(),
        due_at=Now(),
        start_by=Now() + _STARTUP_JOB_TIMEOUT,
    )
    # Small enough for the lowest limits that a class can set.
    size = {"viewport": {"width": 640, "height": 480}, "scale": 1}
    admission.store_inputs([job], parse_submission(Upload(BUNDLED_JOB | size), JobLimits()))
    event_log.record("job.queued", job.pk, wake=True, trial_host=host.name)
    return job


class CannotRunTrial(Conflict):
    code = "cannot_rehearse"


@dataclass(frozen=True, eq=False)
class TrialWorkload:
    """A class's representative job, resolved against its policy."""

    workload_class: WorkloadClass
    submission: Submission
    region: Region
    route: Route
    profile: Profile
    identities: Sequence[Identity]
    """If the job names an identity: all of the class's that have its secrets, so that trials can run in parallel."""
    hosts: Sequence[Host]
    trial_reuse: ReuseLimits | None = None
    """Runs the jobs in warm contexts although the class's policy has no `reuse`. It applies only on a reserved host."""

    @property
    def reuses_contexts(self) -> bool:
        return bool(self.trial_reuse or self.workload_class.isolation.reuse)

    @property
    def timeout_s(self) -> float:
        return self.submission.request.timeout_s or self.workload_class.timeout_s


def build_workload(workload_class: WorkloadClass, region: Region | None = None) -> TrialWorkload:
    if workload_class.representative is None:
        raise CannotRunTrial(f"The class {workload_class} has no `representative` job. Its owner can give it one.")
    fields = workload_class.representative | {"class": workload_class.name}
    if region:
        fields["region"] = region.name
    try:
        submission = parse_submission(Upload(fields), workload_class.limits)
        region_route, profile, identity, eligible = admission.check_policy(submission.request, workload_class)
    except Refusal as refusal:
        # The refusal's message may quote the job, which only the class's owner may see.
        message = f"The representative job of the class {workload_class} would be refused, as {refusal.code}."
        raise CannotRunTrial(f"{message} Submitting it shows why.") from refusal
    if submission.acts and not workload_class.safe_to_rehearse:
        raise CannotRunTrial(
            f"The representative job of the class {workload_class} acts on the site, and would run many times. "
            f"Its owner, {workload_class.owner}, can allow that with `safe_to_rehearse: true`."
        )
    identities = workload_class.identities.prefetch_related("secrets").order_by("name") if identity else []
    secret_names = submission.request.secret_names
    usable = [account for account in identities if secret_names <= {secret.key for secret in account.secrets.all()}]
    return TrialWorkload(workload_class, submission, region_route.region, region_route.route, profile, usable, eligible)


def describe_job(job: Mapping[str, Any]) -> str:
    """Describe the kind of job without revealing its content."""
    if not job:
        return "none"
    if "params" in job:
        return "a Python function" + (", an identity" if job.get("identity") else "")
    steps = len((job.get("recording") or job).get("steps") or ())
    output = job.get("output") or ("" if steps else "screenshot")
    parts = [
        "a recording" if job.get("recording") else "a document" if job.get("html") else "a page",
        pluralize(steps, "step") if steps else "",
        output if isinstance(output, str) else output.get("type", ""),
        "an identity" if job.get("identity") else "",
    ]
    return ", ".join(filter(None, parts))


class TrialJobSpec(NamedTuple):
    due_at: datetime
    start_within_s: float
    timeout_s: float
    identity: Identity | None


@transaction.atomic
def submit_reserved(reservation: Reservation, workload: TrialWorkload, specs: Sequence[TrialJobSpec]) -> list[Job]:
    """Queue trial jobs under a reservation, and cancel them at once if it has already ended."""
    # The caller may not know yet that the reservation has ended, and nothing else would cancel these jobs.
    state = Reservation.objects.select_for_update(no_key=True).values_list("state", flat=True).get(pk=reservation.pk)
    jobs = submit_to_host(reservation.host, workload, specs, reservation)
    if state == ReservationState.ENDED:
        transitions.cancel_queued([job.pk for job in jobs])
    return jobs


@transaction.atomic
def submit_to_host(
    host: Host, workload: TrialWorkload, specs: Sequence[TrialJobSpec], reservation: Reservation | None = None
) -> list[Job]:
    """Queue trial jobs on a host. Without a reservation they run beside other jobs, and only during an incident."""
    jobs = Job.objects.bulk_create(
        Job(
            trial_host=host,
            reservation=reservation,
            trial_reuse=asdict(workload.trial_reuse) if workload.trial_reuse and reservation else None,
            workload_class=workload.workload_class,
            region=workload.region,
            profile=workload.profile,
            identity=spec.identity,
            submitter_id=workload.workload_class.owner_id,  # not the operator, who may not see the job's content
            timeout_s=spec.timeout_s,
            queued_at=spec.due_at,
            due_at=spec.due_at,
            start_by=spec.due_at + timedelta(seconds=spec.start_within_s),
        )
        for spec in specs
    )
    admission.store_inputs(jobs, workload.submission)
    for job in jobs:
        event_log.record("job.queued", job.pk, wake=True, trial_host=host.name)
    return jobs


def have_cleaned_up(job_ids: Sequence[UUID]) -> bool:
    """Return true if every job closed its own context, released its lease, and left no output or stray file."""
    released = Lease.objects.filter(job__in=job_ids, released_at__isnull=False)
    clean = released.filter(fenced=False, attempt__has_stray_files=False)
    outputs = Artifact.objects.filter(job__in=job_ids, purpose=ArtifactPurpose.OUTPUT)
    return clean.count() == len(job_ids) and not outputs.exists()
