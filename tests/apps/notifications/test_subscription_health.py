"""A subscription whose deliveries are lost or stuck is shown as failing, and the other subscriptions are told."""

import json
from datetime import timedelta

import pytest
from django.db.models.functions import Now

from apps.configuration import fleet_status
from apps.configuration.backups import post_restore
from apps.configuration.readiness import checklist
from apps.console.components import cells
from apps.core.models import Event
from apps.jobs.lifecycle import transitions as job_transitions
from apps.notifications import deliveries, email_url, subscription_health
from apps.notifications.models import Delivery, Subscription
from apps.notifications.queue import backlog
from apps.notifications.queue.backlog import BacklogLimits
from apps.notifications.sending import retries
from tests.apps.console.support import ConsoleClient, page_text
from tests.apps.notifications.support import allow, happen, let_time_pass, save, send_due, subscribe
from tests.support.commands import command
from tests.support.factories.records import Api, add_class, add_group, add_user, submit
from tests.support.servers.mail import Mailbox
from tests.support.servers.sites import Reply

pytestmark = pytest.mark.usefixtures("host")


@pytest.fixture(autouse=True)
def allowed(admin, site):
    allow(site)


def send(rounds=retries.FAILING_AFTER + 1):
    for _ in range(rounds):
        let_time_pass()
        send_due()


def failing():
    return {failure.name: failure.reason for failure in subscription_health.find_failing_subscriptions()}


def received(site, path):
    payloads = [json.loads(visit.body) for visit in site.visits_to(path)]
    return [(payload["type"], payload["subject"]) for payload in payloads]


def shown_as_failing(admin):
    """Return whether each interface says that the subscription `pager` is failing."""
    api, console, pager = Api(admin), ConsoleClient(admin), Subscription.objects.get(name="pager")
    status = json.loads(command("status", "--json"))
    [readiness] = [item for item in checklist.build_checklist().items if item.key == "alerts"]
    return {
        "status": "Subscription pager is failing" in command("status"),
        "verdict": status["health"] == "degraded",
        "status as JSON": [failure["name"] for failure in status["failing_subscriptions"]] == ["pager"],
        "status by REST": bool(api.call("GET", "status").json()["failing_subscriptions"]),
        "subscription by REST": api.call("GET", "subscriptions/pager/status").json()["failing"],
        "list": "pager (webhook, failing" in command("notifications", "list"),
        "metric": 'loadline_subscription_failing{subscription="pager"} 0.0' not in api.get("/metrics").text,
        "readiness": readiness.status != "done",
        "readiness page": "The subscription pager is failing" in page_text(console.get("/admin/readiness/")),
        "overview": "Failing Subscription pager" in page_text(console.get("/admin/")),
        "subscriptions page": "pager Failing" in page_text(console.open(Subscription)),
        "subscription page": "This subscription is failing" in page_text(console.open(pager)),
        "undelivered page": "No receiver is failing" not in page_text(console.open(Delivery, "undelivered")),
    }


def test_a_refusing_pager_is_shown_everywhere_until_a_test_succeeds_and_its_alerts_can_be_resent(admin, host, site):
    add_group(host)
    pager = subscribe("pager", webhook=site.add("/pager", Reply(status=403)))
    subscribe("billing", ["job.*"], webhook=site.add("/billing", ""))
    assert not any(shown_as_failing(admin).values())
    happen(times=2)
    send(retries.MAX_REJECTIONS)
    assert all((shown := shown_as_failing(admin)).values()), shown
    assert "HTTP 403" in command("status")
    assert received(site, "/billing") == [("subscription.failing", "pager")]
    assert site.address.encode() not in site.visits_to("/billing")[0].body

    save("subscriptions", "pager", webhook=site.add("/fixed", ""))
    assert failing() == {"pager": "refused"}  # a new URL proves nothing
    deliveries.send_test(admin, pager)
    send()
    assert not any(shown_as_failing(admin).values())
    assert command("notifications", "resend", "--subscription", "pager") == "Queued again: 2.\n"
    send()
    assert received(site, "/fixed") == [("subscription.test", "pager"), *[("alert.raised", "1")] * 2]
    assert Event.objects.filter(kind="subscription.recovered").count() == 1


@pytest.mark.parametrize(
    ("channel", "reply", "reason", "error"),
    [
        ("webhook", Reply(status=404), "retrying", "HTTP 404"),
        ("webhook", Reply(status=410), "refused", "HTTP 410"),
        ("webhook", Reply(status=500), "retrying", "HTTP 500"),
        ("webhook", Reply(status=301, headers={"Location": "/moved"}), "refused", "Redirects are not followed"),
        ("slack", Reply(b"channel_is_archived", status=410), "refused", "code is channel_is_archived"),
        ("slack", Reply(b'{"ok": false, "error": "invalid_auth"}'), "retrying", "code is invalid_auth"),
    ],
)
def test_each_bad_response_makes_it_fail(site, channel, reply, reason, error):
    subscribe("pager", **{channel: site.add("/pager", reply)})
    happen()
    send()
    [failure] = subscription_health.find_failing_subscriptions()
    assert failure.reason == reason and error in failure.summary


def test_a_failed_tls_handshake_makes_it_fail(site):
    subscribe("pager", webhook=site.url("/pager").replace("http:", "https:"))
    happen()
    send()
    assert failing() == {"pager": "retrying"}


def test_one_failed_attempt_is_not_a_failure_unless_it_is_a_test_or_must_wait_long(admin, site):
    subscribe("blip", webhook=site.add("/blip", Reply(status=503)))
    subscribe("throttled", webhook=site.add("/throttled", Reply(status=429, headers={"Retry-After": "3600"})))
    tested = subscribe("tested", ["job.*"], webhook=site.add("/tested", Reply(status=503)))
    deliveries.send_test(admin, tested)
    happen()
    send_due()
    assert failing().keys() == {"throttled", "tested"}


def test_faults_in_the_configuration_are_found_and_announced_before_anything_is_lost(site, other_site, settings):
    settings.ENCRYPTION_KEYS, settings.MAIL_SERVER = lambda: ["lost"], None
    subscribe("keyless", webhook=site.url("/keyless"))
    settings.ENCRYPTION_KEYS = list
    subscribe("blocked", webhook=other_site.url("/blocked"))
    subscribe("mail", email="oncall@ops.example")
    subscribe("chat", webhook=site.add("/chat", ""))
    assert failing() == {"blocked": "destination_denied", "keyless": "cannot_decrypt", "mail": "no_mail_server"}
    for _ in range(2):
        backlog.check_receivers()
        send()
    assert sorted(received(site, "/chat")) == [("subscription.failing", name) for name in failing()]


def test_a_machine_without_the_fleets_keys_shows_only_the_recorded_failures(site, settings):
    subscribe("pager", webhook=site.add("/pager", Reply(status=410)))
    subscribe("chat", webhook=site.add("/chat", ""))
    happen()
    send()
    settings.SECRET_KEY = "the key that a laptop generated for itself"
    assert failing() == {"pager": "refused"}


def test_a_refused_mail_makes_it_fail_and_a_shell_without_the_mail_server_does_not(admin, settings):
    with Mailbox() as mailbox:
        settings.MAIL_SERVER, mailbox.answer = email_url.parse_email_url(mailbox.url), "550 No such user"
        subscribe("mail", email="oncall@ops.example")
        happen()
        send()
        assert failing() == {"mail": "refused"}
        mailbox.answer = "250 OK"
        deliveries.resend_all(admin)
        send()
    settings.MAIL_SERVER = None
    assert failing() == {}


def test_a_shell_without_the_mail_server_shows_the_real_error(settings):
    with Mailbox() as mailbox:
        settings.MAIL_SERVER, mailbox.answer = email_url.parse_email_url(mailbox.url), "451 Try later"
        subscribe("mail", email="oncall@ops.example")
        happen()
        send()
    settings.MAIL_SERVER = None
    [failure] = subscription_health.find_failing_subscriptions()
    assert "The mail server answered 451." in failure.summary


def test_deliveries_that_only_wait_make_it_fail_and_retention_does_not_clear_that():
    subscribe()
    happen()
    backlog.check_receivers()
    assert failing() == {}
    Delivery.objects.update(queued_at=Now() - timedelta(hours=25))
    backlog.check_receivers()
    assert failing() == {"ops": "delayed"}
    backlog.delete_old_deliveries()
    Delivery.objects.update(ended_at=Now() - timedelta(days=15))
    backlog.delete_old_deliveries()
    backlog.check_receivers()
    assert (Delivery.objects.count(), failing()) == (0, {"ops": "too_old"})


def test_a_full_backlog_makes_it_fail_but_not_while_an_admin_has_disabled_it(monkeypatch):
    monkeypatch.setitem(backlog.LIMITS, True, BacklogLimits(per_receiver=1, overall=100))
    subscribe()
    happen(times=2)
    save("subscriptions", "ops", enabled=False)
    assert failing() == {}
    save("subscriptions", "ops", enabled=True)
    assert failing() == {"ops": "backlog_full"}


def test_one_that_a_restore_disabled_is_failing_until_it_is_enabled(admin):
    subscribe()
    subscribe("retired", enabled=False)
    post_restore.clean_up(admin, takes_over=False)
    assert failing() == {"ops": "restored"}
    for enabled in (True, False):
        save("subscriptions", "ops", enabled=enabled)
        assert failing() == {}


def test_several_failures_are_each_announced_once_to_those_whose_classes_overlap(site):
    add_class("reports")
    for name in "abc":
        subscribe(name, classes=["default"], webhook=site.add("/gone", Reply(status=410)))
    subscribe("chat", ["release.active"], webhook=site.add("/chat", ""))
    subscribe("other-team", classes=["reports"], webhook=site.add("/other-team", ""))
    subscribe("disabled", enabled=False, webhook=site.add("/disabled", ""))
    for _ in range(3):
        happen(classes=["default"])
        send()
        backlog.check_receivers()
    assert sorted(received(site, "/chat")) == [("subscription.failing", name) for name in "abc"]
    assert received(site, "/gone") == [("alert.raised", "1")] * 9
    assert received(site, "/other-team") == received(site, "/disabled") == []


def test_a_receiver_that_refuses_every_other_message_causes_few_announcements(site):
    subscribe("pager", webhook=site.url("/pager"))
    announcements = Event.objects.filter(kind="subscription.failing")
    for status in [410, 200] * 5 + [410]:
        site.add("/pager", Reply(status=status))
        happen()
        send_due()
    assert announcements.count() == subscription_health.MAX_ANNOUNCEMENTS_PER_HOUR
    announcements.update(at=Now() - timedelta(hours=2))
    backlog.check_receivers()
    assert announcements.count() == subscription_health.MAX_ANNOUNCEMENTS_PER_HOUR + 1  # put off, not dropped


def test_one_message_that_keeps_failing_among_successes_is_announced_once(site):
    def reply(visit):
        return Reply(status=500 if json.loads(visit.body)["subject"] == "stuck" else 200)

    subscribe("pager", webhook=site.add("/pager", reply))
    happen(subject="stuck")
    for _ in range(3):
        send()
        assert failing() == {"pager": "retrying"}
        happen()
        send_due()
    assert Event.objects.filter(kind="subscription.failing").count() == 1


def test_a_jobs_broken_webhook_is_shown_to_its_submitter_and_leaves_the_fleet_alone(admin, host, site):
    add_group(host)
    subscribe("pager", webhook=site.add("/pager", ""))
    app, before = add_user("app", submits_to=["default"]), fleet_status.get_status().health
    job_transitions.request_cancellation(submit(user=app, webhook=site.add("/gone", Reply(status=410))).pk)
    send()
    backlog.check_receivers()
    send()
    assert (fleet_status.get_status().health, failing(), received(site, "/pager")) == (before, {}, [])
    notice = "1 webhook of your jobs could not be delivered"
    assert notice in page_text(ConsoleClient(app).get("/admin/")) and notice not in page_text(
        ConsoleClient(admin).get("/admin/")
    )
    assert "Jobs' own webhooks 1 origin failing" in page_text(ConsoleClient(admin).open(Delivery, "undelivered"))
    for name, count in (("app", 1), ("admin", 0)):
        assert len(Api(app).call("GET", f"deliveries?submitter={name}&state=given_up").json()["results"]) == count
        assert (
            ConsoleClient(app).get(cells.filtered_url(Delivery, {"submitter": name})).text.count("<tr data-key")
            == count
        )
