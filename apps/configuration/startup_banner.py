"""The sample job, token and summaries for the banner that `loadline up` prints."""

from django.contrib.auth.models import User

from apps.core.auth import tokens
from apps.core.errors import Unavailable
from apps.fleet import hosts, limits_in_force
from apps.jobs import waiters
from apps.jobs.admission import services as admission
from apps.jobs.admission.parsing import DEFAULT_CLASS, Upload
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import ArtifactPurpose, Job
from apps.jobs.trials.services import BUNDLED_JOB
from apps.policies import permissions
from apps.policies.models import WorkloadClass

_TIMEOUT_S = 60
_TIMEOUT_WITH_BACKLOG_S = 3


def _get_admin() -> User:
    """Return the first active local admin, which is `admin` unless that user has been disabled."""
    return permissions.get_local_admins()[0]


def run_sample_job() -> bytes:
    """Submit the bundled sample page as an ordinary job, and return its PNG."""
    backlog = Job.objects.queued().exists()
    # Without its selector, which would start Playwright. The page is complete at its load event.
    job = admission.submit(_get_admin(), Upload(BUNDLED_JOB | {"wait_for": None}))
    if not waiters.wait_for_end(job, _TIMEOUT_WITH_BACKLOG_S if backlog else _TIMEOUT_S):
        job_transitions.cancel(_get_admin(), job)
        raise Unavailable("Other jobs are ahead of it." if backlog else f"The job {job} did not end in time.")
    if job.error:
        raise Unavailable(job.error["message"])
    with artifact_storage.open_file(job.artifacts.get(purpose=ArtifactPurpose.OUTPUT)) as screenshot:
        return screenshot.read()


def issue_starter_token() -> str:
    admin = _get_admin()
    return tokens.issue(admin, admin, days=1, label="For the curl line of loadline up")[1]


def describe_capacity() -> str:
    """Describe how many jobs of the class `default` the fleet runs at once."""
    default = WorkloadClass.objects.get(name=DEFAULT_CLASS)
    host_limits = [limits_in_force.load(host.region_id).get_configured_limit(host, default.pk) for host in hosts.live()]
    total, bases = sum(limit.per_host for limit in host_limits), sorted({limit.basis for limit in host_limits})
    return f"{total} {'job' if total == 1 else 'jobs'} at once ({', '.join(bases)})"


def describe_sandbox() -> str:
    """Return "on", or else what jobs can open without the sandbox, the cause and the fix."""
    host = hosts.live().filter(sandboxed=False).first()
    return f"OFF. {host.sandbox_note}" if host else "on"
