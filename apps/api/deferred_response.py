"""A response that waits for a job. DRF's views are synchronous, so they return this and the ASGI handler waits."""

import time
from collections.abc import Callable
from typing import TypeVar
from uuid import UUID

from django import db
from django.http import HttpResponse, HttpResponseBase

from apps.api import problems
from apps.core.db import outages
from apps.core.errors import Refusal, Unavailable
from apps.jobs.models import Job
from apps.jobs.waiters import job_waiters

AnyJob = TypeVar("AnyJob", bound=Job)


class DeferredResponse(HttpResponse):
    def __init__(
        self,
        job: Job,
        wait_s: float,
        load_job: Callable[[UUID], AnyJob],
        build_response: Callable[[AnyJob], HttpResponseBase],
        on_disconnect: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(status=202)
        self._job = job
        self._deadline = time.monotonic() + wait_s
        self._load_job, self._build_response, self._on_disconnect = load_job, build_response, on_disconnect

    async def wait(self) -> None:
        """Wait until the job ends, the timeout passes, or web starts to shut down."""
        if not self._job.has_ended:
            await job_waiters.wait(self._job.pk, self._deadline - time.monotonic())

    def respond(self) -> HttpResponseBase:
        """Build the response from the job's current state."""
        try:
            return self._build_response(self._load_job(self._job.pk))
        except Refusal as refusal:
            return self.refusal_response(refusal)
        except outages.UNAVAILABLE:
            unavailable = Unavailable("The job was accepted, but the database is not answering.", retry_after_s=2)
            return self.refusal_response(unavailable)

    def refusal_response(self, refusal: Refusal) -> HttpResponse:
        return problems.refusal_response(refusal, job=self._job.pk)

    def abandon(self) -> None:
        """Handle the client's disconnection. If the database is unavailable, the job is cancelled later."""
        if self._on_disconnect:
            try:
                self._on_disconnect()
            except db.Error:
                self.abandon_later()

    def abandon_later(self) -> None:
        if self._on_disconnect:
            job_waiters.cancel_later(self._job.pk)
