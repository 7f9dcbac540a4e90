"""Notifications on real processes: a web and one host."""

import itertools
import json
import select
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress

import psutil
import pytest
from standardwebhooks import Webhook

from apps.core.system import processes
from tests.support import database_template
from tests.support.servers.mail import Mailbox
from tests.support.servers.sites import Reply, Site
from tests.support.system import PATIENCE_S, System, status_of
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance

LANES = 4
BURST = """
from django.db import transaction
from apps.core.events import event_log
with transaction.atomic():
    for number in range(1000):
        event_log.record("identity.needs_login", number)
"""


@pytest.fixture(scope="module")
def mailbox():
    with Mailbox() as running:
        yield running


@pytest.fixture(scope="module")
def site():
    with Site() as running:
        yield running


def answers(system, probe):
    return status_of(f"{system.url}/{probe}") == 200


@pytest.fixture(scope="module")
def system(mailbox, site):
    with System(env={"LOADLINE_EMAIL_URL": mailbox.url}, up=False) as running:
        database_template.copy_to(running.database)
        running.spawn("web", "--bind", f"127.0.0.1:{running.port}")
        until(lambda: answers(running, "healthz"), PATIENCE_S)  # so the database is not the agent's child
        running.agent = running.start_worker("one")
        until(lambda: answers(running, "readyz"), PATIENCE_S)
        running.api.patch("routes/default", json={"allow_private": [site.address]}).raise_for_status()
        yield running


def subscribe(system, name, event, **to):
    system.api.post("subscriptions", json={"name": name, "events": [event], **to}).raise_for_status()


def lane_processes(system):
    lanes = []
    for ref in system.processes():
        with suppress(psutil.Error):
            if (process := ref.find()) and process.environ().get("_LOADLINE_QUEUE", "").startswith("lanes:"):
                lanes.append(process)
    return lanes


def test_a_job_is_told_to_its_webhook_and_by_mail(system, site, mailbox):
    subscribe(system, "mail", "job.*", email="oncall@ops.example")
    assert not lane_processes(system)  # nothing has been due yet
    job = system.api.post("jobs", json={"html": "<p>telltale", "webhook": site.add("/done", "")}).json()
    [visit] = until(lambda: site.visits_to("/done"), PATIENCE_S)
    payload = Webhook(system.api.get("webhook-secret").json()["secret"]).verify(visit.body, dict(visit.headers))
    assert (payload["type"], payload["data"]["id"]) == ("job.succeeded", job["id"])
    [message] = until(lambda: mailbox.messages, PATIENCE_S)
    assert message["Subject"].strip() == f"[Loadline] The job {job['id']} of default succeeded."


def warm_lanes(system, site, name):
    subscribe(system, name, "release.retired", slack=site.add("/warm", "ok"))
    assert system.cli("notifications", "test", name).stdout.startswith("Delivered")
    return lane_processes(system)


def test_a_refusing_pager_is_reported_to_another_subscription_and_its_events_are_sent_again(system, site):
    subscribe(system, "pager", "class.release_promoted", webhook=site.add("/pager", Reply(status=410)))
    subscribe(system, "team", "release.retired", slack=site.add("/team", "ok"))
    system.api.post("subscriptions/pager/test").raise_for_status()
    [notice] = until(lambda: site.visits_to("/team"), PATIENCE_S)
    assert json.loads(notice.body)["text"].startswith("The subscription pager is failing")
    assert "Subscription pager is failing" in system.cli("status").stdout

    site.add("/pager", "")
    assert "resend --subscription pager" in system.cli("notifications", "test", "pager").stdout
    assert system.api.get("status").json()["failing_subscriptions"] == []
    system.cli("notifications", "resend", "--subscription", "pager")
    refused, _, resent = until(lambda: len(visits := site.visits_to("/pager")) == 3 and visits, PATIENCE_S)
    assert refused.headers["webhook-id"] == resent.headers["webhook-id"]


class Receivers:
    """Counts the requests that are open at once, over all subscriptions."""

    def __init__(self):
        self.most = 0
        self.victim = None
        self.may_go_on = threading.Event()
        self._open = set()
        self._numbers = itertools.count()
        self._lock = threading.Lock()

    @contextmanager
    def _counted(self, visit):
        with self._lock:
            # One whose sender has hung up is over, even if its thread has yet to notice.
            over, _, _ = select.select(self._open, [], [], 0)
            self._open.add(visit.handler.connection)
            self.most = max(self.most, len(self._open) - len(over))
        yield
        with self._lock:
            self._open.remove(visit.handler.connection)

    def answer(self, visit):
        with self._counted(visit):
            if next(self._numbers) == 300:
                self.victim = visit
                self.may_go_on.wait(PATIENCE_S)
            time.sleep(0.002)  # its work, without which no two requests would overlap
        return ""

    def hang(self, visit):
        with self._counted(visit):
            select.select([visit.handler.connection], [], [], PATIENCE_S)


@pytest.mark.timeout(900)
def test_a_burst_arrives_evenly_past_a_killed_worker_and_a_hanging_receiver(system, site):
    receivers, names = Receivers(), ("a", "b", "c")
    for name in names:
        subscribe(system, name, "identity.needs_login", webhook=site.add(f"/{name}", receivers.answer))
    subscribe(system, "hanging", "identity.needs_login", webhook=site.add("/hanging", receivers.hang))
    workers = warm_lanes(system, site, "before-the-burst")
    system.cli("shell", "-c", BURST)

    victim = until(lambda: receivers.victim, PATIENCE_S)
    port = victim.handler.client_address[1]
    [sender] = [worker for worker in workers if port in [each.laddr.port for each in worker.net_connections()]]
    sender.kill()
    receivers.may_go_on.set()

    by_lane = "SELECT lane, count(*) FROM notifications_delivery WHERE state = 'delivered' AND kind = %s GROUP BY 1"
    until(lambda: len(site.visits) > 3000, 600)
    until(lambda: dict(system.sql(by_lane, ["identity.needs_login"])) == dict.fromkeys(range(LANES), 750), PATIENCE_S)
    for name in names:
        webhook = Webhook(system.api.get(f"subscriptions/{name}/secret").json()["secret"])
        visits = site.visits_to(f"/{name}")
        arrived = {
            (visit.headers["webhook-id"], webhook.verify(visit.body, dict(visit.headers))["subject"])
            for visit in visits
        }
        # Each is also told that `hanging` is failing.
        assert sorted(int(subject) for _, subject in arrived if subject != "hanging") == list(range(1000))
    assert Counter(visit.headers["webhook-id"] for visit in site.visits)[victim.headers["webhook-id"]] == 2
    assert 1 < receivers.most <= LANES
    status = until(lambda: (body := system.api.get("subscriptions/hanging/status").json())["set_aside"] and body)
    assert status["failing"] and status["deliveries"]["waiting"] == 1000 and len(site.visits_to("/hanging")) < 15
    system.api.delete("subscriptions/hanging").raise_for_status()


def test_web_tells_of_the_death_of_the_only_host(system, site):
    subscribe(system, "chat", "alert.raised", slack=site.add("/slack", "ok"))
    on_the_host = warm_lanes(system, site, "before-the-death")
    rest = processes.get_process_tree([processes.ProcessRef.of(system.agent.pid)])
    system.agent.send_signal(signal.SIGKILL)
    until(lambda: not set(on_the_host) & set(lane_processes(system)))  # they die with the agent that started them
    processes.kill(rest)
    alerts = until(
        lambda: [visit for visit in site.visits_to("/slack") if b"retire --host one" in visit.body], PATIENCE_S
    )
    assert json.loads(alerts[0].body)["text"].startswith("Alert for host one: ")
    system.start_worker("one")  # which sweeps what the last one left
    until(lambda: answers(system, "readyz"), PATIENCE_S)
