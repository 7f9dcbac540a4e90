"""A WSGI application that serves generated requests, on a database with rows of every kind.

Generated requests can name any address, and none may be contacted. So no worker or notification lane runs, and each
request is rolled back. That also stops one request from locking out the others or deleting their rows.
"""

from django.db import connections, transaction
from django.test.client import ClientHandler

from apps.api.deferred_response import DeferredResponse
from apps.core.failures import ErrorKind, Failure
from apps.fleet.models import Group
from apps.incidents import services as incident_services
from apps.incidents.models import Alert
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Job
from apps.jobs.scheduling import claims
from apps.jobspec.outcome import Capture
from tests.apps.incidents.support import go_silent, run_cycles, verified
from tests.support.factories.records import add_class, add_host, finish

_CAPTURES = {
    "screenshot": Capture("screenshot.png", "image/png", b"\x89PNG", is_output=True),
    "pdf": Capture("page.pdf", "application/pdf", b"%PDF", is_output=True),
    "content": Capture("page.html", "text/html", b"<p>", is_output=True),
}


def add_incidents(admin):
    """Create incidents and an alert, and return the ids that the on-call table refers to."""
    go_silent(add_host("five"))
    run_cycles()
    return {
        "on_host": verified(add_host("four")).pk,
        "on_class": incident_services.declare(admin, add_class("slow"), "Slow.").pk,
        "alert": Alert.objects.earliest("pk").pk,
    }


class RollbackApplication:
    """Serve each request inside the test's transaction, on any thread, and roll it back."""

    def __init__(self, group_id):
        self.connection = connections["default"]
        self._handler = ClientHandler()
        self._group_id = group_id

    def __call__(self, environ, start_response):
        connections["default"] = self.connection
        with transaction.atomic():
            response = self._handler(environ)
            if isinstance(response, DeferredResponse):
                self._end_jobs(_CAPTURES.get(environ["PATH_INFO"].rpartition("/")[2]))
                response = response.respond()
            body = b"".join(response)
            if environ["REQUEST_METHOD"] != "GET" and response.status_code < 300:
                self.connection.check_constraints()  # as a commit would
            transaction.set_rollback(True)
        start_response(f"{response.status_code} {response.reason_phrase}", list(response.items()))
        return [body]

    def _end_jobs(self, capture):
        """End the jobs that a request waits for, without a browser."""
        while claim := claims.claim_job(Group.objects.select_related("host").get(pk=self._group_id)):
            finish(claim, captures=[capture] if capture else [])
        for job in Job.objects.filter(state="queued"):
            job_transitions.fail_queued(job, Failure(ErrorKind.NETWORK, "refused", "Refused."))
