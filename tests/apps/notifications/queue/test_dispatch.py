"""Creating deliveries from events, assigning them to lanes, and bounding the backlog."""

from collections import Counter
from datetime import timedelta

import pytest
from django.db import transaction
from django.db.models.functions import Now

from apps.core.errors import Conflict, DestinationDenied
from apps.core.events import event_log
from apps.core.failures import ErrorKind, Failure
from apps.core.models import Event, Unread
from apps.jobs.admission import manual_retry
from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import Job, JobInput
from apps.jobs.scheduling.claims import claim_job
from apps.notifications import deliveries
from apps.notifications.models import Delivery, Lane, Receiver
from apps.notifications.queue import backlog, dispatch, lanes
from apps.notifications.queue.backlog import BacklogLimits
from apps.notifications.sending.retries import HUNG, SendOutcome, SendResult, classify_status
from tests.apps.notifications.support import HOOK, begin_term, happen, let_time_pass, save, subscribe
from tests.support.factories.records import Api, add_class, add_group, add_user, finish, submit

pytestmark = pytest.mark.usefixtures("host")

DELIVERED = SendOutcome(SendResult.DELIVERED)
REFUSED = Failure(ErrorKind.NETWORK, "connection_refused", "telltale.example refused.")


def told():
    dispatch.dispatch_events()
    return sorted(Delivery.objects.values_list("receiver__subscription__name", "kind"))


def test_subscriptions_choose_by_event_and_class():
    add_class("reports")
    subscribe("all", ["job.failed", "alert.*", "identity.*"])
    subscribe("reports", ["job.*", "alert.raised", "identity.*", "class.release_*"], classes=["reports"])
    job_transitions.fail_queued(submit(), REFUSED)
    job_transitions.request_cancellation(submit("reports").pk)
    happen("alert.raised")
    happen("alert.raised", classes=["default"])
    happen("class.release_promoted", subject="default")
    save("identities", "shop", **{"class": "default"})
    assert told() == [
        *[("all", "alert.raised")] * 2,
        ("all", "identity.created"),
        ("all", "job.failed"),
        ("reports", "alert.raised"),
        ("reports", "job.cancelled"),
    ]
    payload = Delivery.objects.get(kind="job.failed").payload
    assert (payload["data"]["class"], payload["data"]["error_code"]) == ("default", "connection_refused")
    assert "example" not in str(payload)


def test_trial_jobs_cause_no_delivery(host):
    subscribe(events=["job.*"])
    job = submit(webhook=HOOK)
    Job.objects.filter(pk=job.pk).update(trial_host=host)
    job_transitions.request_cancellation(job.pk)
    assert told() == []


def test_without_subscriptions_a_batch_takes_a_few_statements(django_assert_max_num_queries):
    for _ in range(20):
        job_transitions.request_cancellation(submit().pk)
    with django_assert_max_num_queries(6):
        dispatch.dispatch_events()
    assert not Unread.objects.filter(reader="notifications").exists()


def test_events_stay_unread_if_dispatch_does_not_commit():
    subscribe()
    event_log.record("alert.raised", 1)
    with transaction.atomic():
        dispatch.dispatch_events()
        transaction.set_rollback(True)
    assert told() == [("ops", "alert.raised")]


def test_a_jobs_webhook_is_checked_kept_by_a_retry_and_hidden_from_others(admin):
    with pytest.raises(DestinationDenied, match=r"webhook: 127\.0\.0\.1:8902 is a private address"):
        submit(webhook="http://127.0.0.1:8902/hook")
    job = submit(webhook=HOOK)
    job_transitions.fail_queued(job, REFUSED)
    assert JobInput.objects.get(job=manual_retry.retry(admin, job.pk).job_id).webhook == HOOK
    dispatch.dispatch_events()
    Delivery.objects.update(error="hooks.example:443 refused the connection.")
    [shown] = Api(admin).call("GET", f"deliveries?job={job.pk}").json()["results"]
    assert (shown["origin"], shown["subscription"]) == ("https://hooks.example", None) and "telltale" not in str(shown)
    operator = Api(add_user("operator", "operator"))
    assert "hooks.example" not in operator.call("GET", "deliveries").text + operator.call("GET", "events").text


def test_every_receiver_goes_round_the_lanes_also_when_there_are_as_many_of_each():
    for name in "abcd":
        subscribe(name)
    for _ in range(8):
        happen()
    assert list(Counter(Delivery.objects.values_list("receiver", "lane")).values()) == [2] * 16


def test_fewer_lanes_strand_nothing():
    subscribe()
    happen(times=8)
    begin_term(2)
    happen(times=2)
    assert set(Delivery.objects.values_list("lane", flat=True)) == {0, 1}


def test_a_lane_stays_taken_until_its_lease_lapses_and_then_repeats_the_send():
    subscribe()
    old = begin_term(1)
    happen(times=2)
    lost = lanes.claim_next(0, old)
    new = begin_term(1)
    with pytest.raises(lanes.TermEnded):
        lanes.claim_next(0, old)
    assert lanes.claim_next(0, new) is None
    Lane.objects.update(leased_until=Now())
    again = lanes.claim_next(0, new)
    assert (again.delivery.message_id, again.delivery.attempts) == (lost.delivery.message_id, 2)
    lanes.record_outcome(lost, DELIVERED)  # its worker was only frozen
    assert lanes.claim_next(0, new) is None and backlog.get_waiting().count() == 2


def test_a_hanging_receiver_holds_one_lane_once_and_then_gets_probes():
    subscribe()
    term = begin_term()
    happen(times=8)

    def sends():
        return [send for number in range(4) if (send := lanes.claim_next(number, term))]

    [first] = sends()
    lanes.record_outcome(first, HUNG)
    assert sends() == []
    let_time_pass()
    [probe] = sends()
    lanes.record_outcome(probe, DELIVERED)
    assert len(sends()) == 4
    logged = Event.objects.filter(kind__in=["subscription.set_aside", "subscription.answering"])
    assert logged.count() == 2


def test_alerts_go_first_and_receivers_take_turns():
    term = begin_term(1)
    subscribe("busy", ["host.*", "alert.*"])
    happen("host.lost", times=5)
    subscribe("quiet", ["identity.*"])
    happen("identity.needs_login", times=2)
    happen("alert.raised")
    order = []
    while send := lanes.claim_next(0, term):
        order.append(send.delivery.kind.partition(".")[0])
        lanes.record_outcome(send, DELIVERED)
    assert order == ["alert", "identity", "host", "identity", "host", "host", "host", "host"]


def test_a_flood_loses_its_own_oldest_and_no_alert(admin, monkeypatch):
    monkeypatch.setitem(backlog.LIMITS, False, BacklogLimits(per_receiver=3, overall=100))
    subscribe(events=["host.*", "alert.*"])
    happen("alert.raised")
    for number in range(5):
        happen("host.lost", subject=number)
    lost = Delivery.objects.filter(state="given_up", reason="backlog_full").order_by("pk")
    assert [(delivery.kind, delivery.subject) for delivery in lost] == [("host.lost", "0"), ("host.lost", "1")]
    assert Event.objects.filter(kind="delivery.given_up", subject="ops", data__reason="backlog_full").count() == 2
    with pytest.raises(Conflict, match="backlog is full"):
        deliveries.resend(admin, lost[0].pk)
    backlog.get_waiting().filter(subject="4").delete()
    assert deliveries.resend_all(admin) == (1, 1)


def test_the_old_are_given_up_and_the_ended_removed(monkeypatch):
    monkeypatch.setattr(backlog, "MAX_RETAINED", 1)
    subscribe(events=["host.*"])
    job_transitions.request_cancellation(submit(webhook=HOOK).pk)
    for name in ("fresh", "stale", "delivered", "surplus"):
        happen("host.lost", subject=name)
    Delivery.objects.filter(subject="fresh").update(due_at=Now() - timedelta(hours=1))
    Receiver.objects.update(aside_until=Now() - timedelta(hours=2))
    Delivery.objects.filter(subject="stale").update(queued_at=Now() - timedelta(hours=25))
    for which, days in (({"subject": "delivered"}, 1), ({"subject": "surplus"}, 2), ({"kind": "job.cancelled"}, 4)):
        Delivery.objects.filter(**which).update(state="delivered", ended_at=Now() - timedelta(days=days))
    backlog.delete_old_deliveries()
    assert dict(Delivery.objects.values_list("subject", "reason")) == {"fresh": "", "stale": "too_old", "delivered": ""}
    assert Receiver.objects.count() == 1
    figures = backlog.get_stats()
    assert figures.by_state == {"waiting": 1, "delivered": 1, "given_up": 1} and figures.oldest_due_s >= 3600


def _next_send(term):
    return next(filter(None, (lanes.claim_next(lane, term) for lane in range(4))), None)


def test_one_delivery_that_keeps_failing_does_not_set_its_receiver_aside(admin):
    subscribe()
    happen()
    term = begin_term()
    for _ in range(9):
        let_time_pass()
        lanes.record_outcome(_next_send(term), SendOutcome(SendResult.FAILED, "The receiver answered HTTP 500."))
    happen(subject=2)
    assert _next_send(term).delivery.subject == "2"


def test_a_class_is_not_held_up_by_anothers_webhooks_at_the_same_origin(host):
    add_class("other")
    for name in ("default", "other"):
        submit(name, webhook=f"https://hooks.example/{name}")
        finish(claim_job(add_group(host)))
        dispatch.dispatch_events()
        send = _next_send(begin_term())
        assert send.delivery.payload["data"]["class"] == name
        lanes.record_outcome(send, classify_status(429, "3600", None))
