import uuid
from datetime import timedelta

from django.db.models.functions import Now

from apps.configuration import bucket_cleanup
from apps.core.models import BucketCleanup
from apps.jobs.models import Job
from apps.notifications.queue import dispatch
from tests.apps.configuration.backups.support import finish_job_with_artifact


def stored_artifact(group):
    """Run a job, and return its artifact's key."""
    return finish_job_with_artifact(group).artifacts.get().key


def unknown_key():
    """Return an artifact's key that no row names."""
    job = uuid.uuid4().hex
    return f"{job[:2]}/{job}-1-0"


def age_jobs(days):
    dispatch.dispatch_events()
    Job.objects.update(created_at=Now() - timedelta(days=days), finished_at=Now() - timedelta(days=days))


def clean_up_bucket():
    BucketCleanup.objects.update(due_at=Now())
    while bucket_cleanup.run_due():
        pass
