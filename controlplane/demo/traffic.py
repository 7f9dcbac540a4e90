"""The demo's load: the jobs, and the threads that submit them."""

import itertools
import random
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

from controlplane.client import Client, LoadlineError, NotEnded, Refused
from controlplane.demo.site import DEPOTS, LAST_INVOICE, DemoSite
from controlplane.demo.system import DemoSystem

Fields = dict[str, Any]
Jobs = Iterator[Fields]

_PHONE: Fields = {"viewport": {"width": 390, "height": 844}, "output": {"type": "screenshot", "full_page": True}}
_JPEG: Fields = {"output": {"type": "screenshot", "format": "jpeg"}}


def screenshot_jobs(site: DemoSite) -> Jobs:
    for kind in itertools.cycle([{}, _PHONE, _JPEG]):
        yield {"class": "screenshots", "url": site.url("/"), "wait_for": "#goods", **kind}


def invoice_jobs(site: DemoSite) -> Jobs:
    """Yield invoice jobs. One in forty is for a missing invoice, so that there is a failed job to look at."""
    for count in itertools.count(1):
        number = LAST_INVOICE + 1 if count % 40 == 5 else random.randint(1, LAST_INVOICE)
        yield {"class": "invoices", "url": site.url(f"/invoice?number={number}"), "output": "pdf"}


def report_jobs(site: DemoSite) -> Jobs:
    orders = {"do": "extract", "selector": "#orders", "as": "orders"}
    for depot in itertools.cycle(DEPOTS):
        yield {"class": "reports", "identity": depot, "url": site.url("/report"), "steps": [orders], **_JPEG}


class Submitter(threading.Thread):
    """Submits a job about every `pause_s`, without retries."""

    def __init__(self, system: DemoSystem, jobs: Jobs, pause_s: float, *, waits: bool) -> None:
        super().__init__()
        self.accepted = 0
        self.rejections: Counter[str] = Counter()
        """The number of 429 responses, by error code."""
        self._client = Client(system.url, system.token, patience_s=0)
        self._jobs, self._pause_s, self._waits = jobs, pause_s, waits
        self.stopping = threading.Event()

    def run(self) -> None:
        with self._client:
            for job in self._jobs:
                # The tour pauses admission, and so may the user. The console counts the rejected jobs.
                with suppress(LoadlineError):
                    self._send(job)
                if self.stopping.wait(self._pause_s * random.uniform(0.5, 1.5)):
                    return

    def _send(self, job: Fields) -> None:
        try:
            sent = self._client.submit(job)
        except Refused as refused:
            if refused.status == 429:
                # A new object, since another thread reads it.
                self.rejections = self.rejections + Counter([refused.code])
            return
        self.accepted += 1
        while self._waits and not (sent.has_ended or self.stopping.is_set()):
            with suppress(NotEnded):
                sent = self._client.wait(sent, 1)


@contextmanager
def _running(*submitters: Submitter) -> Iterator[None]:
    for submitter in submitters:
        submitter.start()
    try:
        yield
    finally:
        for submitter in submitters:
            submitter.stopping.set()
        for submitter in submitters:
            submitter.join()


def light_load(system: DemoSystem, site: DemoSite) -> AbstractContextManager[None]:
    """Submit a few jobs of each class. Each submitter waits for its job, so a slow machine gets fewer."""
    loads = [(screenshot_jobs(site), 1.5), (invoice_jobs(site), 1.5), (report_jobs(site), 2.5)]
    return _running(*(Submitter(system, jobs, pause_s, waits=True) for jobs, pause_s in loads))


@contextmanager
def fixed_rate_load(system: DemoSystem, jobs: Jobs, per_s: float) -> Iterator[Submitter]:
    """Submit jobs at a fixed rate, without waiting for earlier ones."""
    with _running(submitter := Submitter(system, jobs, 1 / per_s, waits=False)):
        yield submitter
