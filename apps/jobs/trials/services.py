"""Loadline's own jobs, which take the real path on one host: to prove it, or to rehearse a class's work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from importlib import resources
from typing import Any, NamedTuple
from uuid import UUID

from django.db import transaction
from django.db.models.functions import Now

from apps.core.errors import Conflict, Refusal
from apps.core.events import event_log
from apps.core.rendering.formats import pluralize
from apps.fleet.models import Host, Reservation, ReservationState
from apps.identities.models import Identity
from apps.jobs.admission import parsing as job_parsing
from apps.jobs.admission import services as admission
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Artifact, ArtifactPurpose, Job, Lease
from apps.jobspec.attempt import JobLimits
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
    """Queues the bundled page for the host, in the kind of browser that the class runs in."""
    job = Job.objects.create(
        trial_host=host,
        is_proof=True,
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
    admission.store_inputs([job], job_parsing.parse_submission(job_parsing.Upload(BUNDLED_JOB | size), JobLimits()))
    event_log.record("job.queued", job.pk, wake=True, trial_host=host.name)
    return job


class CannotRunTrial(Conflict):
    code = "cannot_rehearse"


@dataclass(frozen=True, eq=False)
class TrialWorkload:
    """A class's representative job, as policy would admit it."""

    workload_class: WorkloadClass
    submission: job_parsing.Submission
    region: Region
    route: Route
    profile: Profile
    identities: Sequence[Identity]
    """If the job names an identity, all of the class's that have its secrets: one alone would run one job at a time."""
    hosts: Sequence[Host]

    @property
    def timeout_s(self) -> float:
        return self.submission.request.timeout_s or self.workload_class.timeout_s


def build_workload(workload_class: WorkloadClass, region: Region | None = None) -> TrialWorkload:
    if workload_class.representative is None:
        raise CannotRunTrial(f"The class {workload_class} has no `representative` job. Its owner can give it one.")
    fields = (
        workload_class.representative | {"class": workload_class.name} | ({"region": region.name} if region else {})
    )
    try:
        submission = job_parsing.parse_submission(job_parsing.Upload(fields), workload_class.limits)
        class_route, profile, identity, eligible = admission.check_policy(submission.request, workload_class)
    except Refusal as refusal:
        # Its words may quote the job, which is for the class's owner to see.
        message = f"The representative job of the class {workload_class} would be refused, as {refusal.code}."
        raise CannotRunTrial(f"{message} Submitting it shows why.") from refusal
    if submission.acts and not workload_class.safe_to_rehearse:
        raise CannotRunTrial(
            f"The representative job of the class {workload_class} acts on the site, and would run many times. "
            f"Its owner, {workload_class.owner}, can allow that with `safe_to_rehearse: true`."
        )
    accounts = workload_class.identities.prefetch_related("secrets").order_by("name") if identity else []
    able = [it for it in accounts if submission.request.secret_names <= {secret.key for secret in it.secrets.all()}]
    return TrialWorkload(workload_class, submission, class_route.region, class_route.route, profile, able, eligible)


def describe_job(job: Mapping[str, Any]) -> str:
    """What kind of job it is, with nothing of its content."""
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
    """One trial job of a rehearsal."""

    due_at: datetime
    start_within_s: float
    timeout_s: float
    identity: Identity | None


@transaction.atomic
def submit_reserved(reservation: Reservation, what: TrialWorkload, turns: Sequence[TrialJobSpec]) -> list[Job]:
    # Its owner may not have heard yet that it has ended, and nobody would then take these jobs out of the queue.
    state = Reservation.objects.select_for_update(no_key=True).values_list("state", flat=True).get(pk=reservation.pk)
    jobs = submit_to_host(reservation.host, what, turns, reservation)
    if state == ReservationState.ENDED:
        job_transitions.cancel_queued([job.pk for job in jobs])
    return jobs


@transaction.atomic
def submit_to_host(
    host: Host, what: TrialWorkload, turns: Sequence[TrialJobSpec], reservation: Reservation | None = None
) -> list[Job]:
    """Without a reservation they run beside the host's other work, and only while an incident is open."""
    jobs = Job.objects.bulk_create(
        Job(
            trial_host=host,
            reservation=reservation,
            workload_class=what.workload_class,
            region=what.region,
            profile=what.profile,
            identity=turn.identity,
            submitter_id=what.workload_class.owner_id,  # a submitter sees a job's content, and an operator may not
            timeout_s=turn.timeout_s,
            queued_at=turn.due_at,
            due_at=turn.due_at,
            start_by=turn.due_at + timedelta(seconds=turn.start_within_s),
        )
        for turn in turns
    )
    admission.store_inputs(jobs, what.submission)
    for job in jobs:
        event_log.record("job.queued", job.pk, wake=True, trial_host=host.name)
    return jobs


def have_cleaned_up(job_ids: Sequence[UUID]) -> bool:
    """Whether each of the jobs closed its own context, returned its lease, and left no output or stray file."""
    clean = Lease.objects.filter(
        job__in=job_ids, released_at__isnull=False, fenced=False, attempt__has_stray_files=False
    )
    outputs = Artifact.objects.filter(job__in=job_ids, purpose=ArtifactPurpose.OUTPUT)
    return clean.count() == len(job_ids) and not outputs.exists()
