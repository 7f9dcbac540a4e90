"""Submit a steady mix of jobs. Each is resent with its idempotency key until the response is definite."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx

from tests.faults.record import DIRECT_KINDS, FINAL, Sent

IDENTITIES = ["shop-1", "shop-2", "shop-3"]
ATTEMPTS = 5
POLICY = f"""
routes:
  - {{name: default, allow_private: ["%s"]}}
classes:
  - &shared
    name: shop
    timeout_s: 15
    attempts: {ATTEMPTS}
    retry: {{errors: [infrastructure, network, timeout]}}
    queue: {{max_jobs: 24}}
  - {{<<: *shared, name: accounts, queue: {{max_jobs: 6}}}}
  - {{<<: *shared, name: payments, isolation: instance, queue: {{max_jobs: 2}}}}
identities:
""" + "".join(f"  - {{name: {name}, class: accounts}}\n" for name in IDENTITIES)

JOBS_PER_S = 3
_MIX = {
    "plain": 25,
    "direct": 30,
    "acting": 15,
    "identity": 8,
    "direct_identity": 8,
    "instance": 4,
    "hurried": 4,
    "cancelled": 6,
}
_AGAIN_S = 0.25
_UNANSWERED_S = 180


class Producer:
    def __init__(self, api, shop, seed):
        self.sent = []
        self.answers = Counter()
        """Counts by status, and for a 503 by its detail."""
        self._api, self._shop, self._random = api, shop, random.Random(seed)

    @contextmanager
    def running(self, longest_s):
        stopping = threading.Event()
        with ThreadPoolExecutor(1) as thread:
            producing = thread.submit(self._produce, stopping, longest_s)
            try:
                yield
            finally:
                stopping.set()
        producing.result()

    def _produce(self, stopping, longest_s):
        deadline, doomed = time.monotonic() + longest_s, []
        for _ in range(int(longest_s * JOBS_PER_S)):
            began = time.monotonic()
            if (sent := self._submit()).job and sent.kind == "cancelled":
                doomed.append(sent)
            if doomed and self._random.random() < 0.4:
                self._cancel(doomed.pop(0))
            if stopping.wait(began + 1 / JOBS_PER_S - time.monotonic()) or time.monotonic() > deadline:
                return

    def _submit(self):
        (kind,) = self._random.choices(list(_MIX), list(_MIX.values()))
        sent = Sent(f"{kind}-{len(self.sent)}", kind)
        response = self._until_answered("jobs", json=self._job(sent), headers={"Idempotency-Key": sent.key})
        if response.status_code != 429:
            sent.job = response.raise_for_status().json()["id"]
            _note_state(sent, response)
        self.sent.append(sent)
        return sent

    def _cancel(self, sent):
        sent.cancelled = True
        _note_state(sent, self._until_answered(f"jobs/{sent.job}/cancel").raise_for_status())

    def _job(self, sent):
        wait_until_done = {"do": "wait_for", "selector": "#done"}
        job = {
            "class": "shop",
            "url": self._shop.url(f"/page?key={sent.key}"),
            "viewport": {"width": 320, "height": 200},
            "steps": [wait_until_done],
            "output": "screenshot",
            "repeatable": True,
        }
        buying = [{"do": "click", "selector": "button"}, {"do": "wait_for", "selector": "#acted"}]
        if sent.kind in DIRECT_KINDS:
            del job["steps"]
            job["wait_for"] = {"script": "document.getElementById('done') !== null"}
        as_identity = {"class": "accounts", "identity": self._random.choice(IDENTITIES)}
        particulars = {
            "acting": {"steps": [*buying, wait_until_done], "repeatable": False},
            "identity": as_identity,
            "direct_identity": as_identity,
            "instance": {"class": "payments"},
            "hurried": {"start_within_s": 2},
        }
        return job | particulars.get(sent.kind, {})

    def _until_answered(self, path, **request):
        """A 503 may come after the commit, so it is no more certain than a lost connection."""
        deadline = time.monotonic() + _UNANSWERED_S
        while time.monotonic() < deadline:
            with suppress(httpx.NetworkError, httpx.RemoteProtocolError):
                response = self._api.post(path, **request)
                self.answers[response.json()["detail"] if response.status_code == 503 else response.status_code] += 1
                if response.status_code != 503:
                    return response
            time.sleep(_AGAIN_S)
        raise AssertionError(f"POST {path} had no certain answer in {_UNANSWERED_S} s")


def _note_state(sent, response):
    if (state := response.json()["state"]) in FINAL:
        sent.reported = state
