"""The callers of the demo's system, and the jobs that they send."""

import itertools
import random
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from controlplane.client import Client, Job, LoadlineError, NotEnded, Refused
from controlplane.demo.site import DEPOTS, LAST_INVOICE, DemoSite
from controlplane.demo.system import DemoSystem

Jobs = Iterator[dict[str, Any]]

_PHONE: dict[str, Any] = {
    "viewport": {"width": 390, "height": 844},
    "output": {"type": "screenshot", "full_page": True},
}
_JPEG: dict[str, Any] = {"output": {"type": "screenshot", "format": "jpeg"}}


def screenshot_jobs(site: DemoSite) -> Jobs:
    for kind in itertools.cycle([{}, _PHONE, _JPEG]):
        yield {"class": "screenshots", "url": site.url("/"), "wait_for": "#goods", **kind}


def invoice_jobs(site: DemoSite) -> Jobs:
    """One in forty does not exist, so that there is a failed job to look at."""
    for count in itertools.count(1):
        number = LAST_INVOICE + 1 if count % 40 == 5 else random.randint(1, LAST_INVOICE)
        yield {"class": "invoices", "url": site.url(f"/invoice?number={number}"), "output": "pdf"}


def report_jobs(site: DemoSite) -> Jobs:
    orders = {"do": "extract", "selector": "#orders", "as": "orders"}
    for depot in itertools.cycle(DEPOTS):
        yield {"class": "reports", "identity": depot, "url": site.url("/report"), "steps": [orders], **_JPEG}


class Submitter(threading.Thread):
    """Sends a job about every `pause_s`, and none a second time."""

    def __init__(self, system: DemoSystem, jobs: Jobs, pause_s: float, *, waits: bool) -> None:
        super().__init__()
        self.accepted = 0
        self.rejections: Counter[str] = Counter()
        """By code, the answers with status 429."""
        self._client = Client(system.url, system.token, patience_s=0)
        self._jobs, self._pause_s, self._waits = jobs, pause_s, waits
        self.leaving = threading.Event()

    def run(self) -> None:
        with self._client:
            for job in self._jobs:
                # The story pauses admission, and so may the visitor. The console counts what was refused.
                with suppress(LoadlineError):
                    self._send(job)
                if self.leaving.wait(self._pause_s * random.uniform(0.5, 1.5)):
                    return

    def _send(self, job: dict[str, Any]) -> None:
        try:
            sent = self._client.submit(job)
        except Refused as refused:
            if refused.status == 429:
                self.rejections = self.rejections + Counter([refused.code])  # a new one, as another thread reads it
            return
        self.accepted += 1
        if self._waits:
            self._await(sent)

    def _await(self, job: Job) -> None:
        while not (job.has_ended or self.leaving.is_set()):
            with suppress(NotEnded):
                job = self._client.wait(job, 1)


@contextmanager
def _running(*callers: Submitter) -> Iterator[None]:
    for caller in callers:
        caller.start()
    try:
        yield
    finally:
        for caller in callers:
            caller.leaving.set()
        for caller in callers:
            caller.join()


@contextmanager
def light_load(system: DemoSystem, site: DemoSite) -> Iterator[None]:
    """Each caller waits for its job, so a slow machine is sent fewer."""
    paces = [(screenshot_jobs(site), 1.5), (invoice_jobs(site), 1.5), (report_jobs(site), 2.5)]
    with _running(*(Submitter(system, jobs, pause_s, waits=True) for jobs, pause_s in paces)):
        yield


@contextmanager
def fixed_rate_load(system: DemoSystem, jobs: Jobs, per_s: float) -> Iterator[Submitter]:
    """Jobs come at that rate, whatever has become of the ones before."""
    with _running(caller := Submitter(system, jobs, 1 / per_s, waits=False)):
        yield caller
