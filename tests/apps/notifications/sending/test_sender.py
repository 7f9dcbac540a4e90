import json
import socket
import threading
import time
from base64 import b64encode
from contextlib import suppress
from datetime import timedelta

import pytest
from standardwebhooks import Webhook

from apps.jobs.lifecycle import transitions as job_transitions
from apps.jobs.models import JobInput
from apps.notifications import email_url
from apps.notifications.models import Delivery, Receiver
from apps.notifications.queue import dispatch
from apps.notifications.sending import retries, sender, signing
from apps.notifications.sending.retries import SendResult
from tests.apps.notifications.support import HELD_BACK, allow, happen, let_time_pass, save, send_due, subscribe
from tests.support.commands import command
from tests.support.factories.records import Api, add_user, submit
from tests.support.servers.mail import Mailbox
from tests.support.servers.sites import Reply

pytestmark = pytest.mark.usefixtures("host")

NOTE = {"title": "Slow\r\nBcc: x@b.example =?utf-8?q?=0D=0ABcc:_y@b.example?=", "summary": "<!channel> & @here é"}


@pytest.fixture(autouse=True)
def allowed(admin, site):
    allow(site)


@pytest.fixture
def mailbox(settings):
    with Mailbox() as running:
        settings.MAIL_SERVER = email_url.parse_email_url(running.url)
        yield running


def test_a_webhook_is_signed_and_a_repeat_has_the_same_id(site, other_site, monkeypatch):
    for name in ("HTTP_PROXY", "ALL_PROXY"):
        monkeypatch.setenv(name, other_site.url())
    url = site.add("/hook", Reply(status=500)).replace("://", "://bob:p%40ss@")
    secret = subscribe(webhook=url).secret()
    happen()
    send_due()
    assert Delivery.objects.get().error == "The receiver answered HTTP 500."
    site.add("/hook", Reply(b"x" * 5_000_000))
    let_time_pass()
    send_due()
    first, second = (Webhook(secret).verify(visit.body, dict(visit.headers)) for visit in site.visits)
    assert first == second and (first["type"], first["data"]["action"]) == ("alert.raised", "retire")
    delivery = Delivery.objects.get(state="delivered", attempts=2, error="")
    assert {visit.headers["webhook-id"] for visit in site.visits} == {delivery.message_id}
    assert site.visits[0].headers["Authorization"] == f"Basic {b64encode(b'bob:p@ss').decode()}"
    assert other_site.connections == 0


def test_a_jobs_webhook_is_signed_with_its_submitters_secret_and_outlives_its_input(site):
    app = add_user("app", submits_to=["default"])
    job = submit(user=app, webhook=site.add("/done", ""))
    job_transitions.request_cancellation(job.pk)
    dispatch.dispatch_events()
    JobInput.objects.all().delete()
    send_due()
    [visit] = site.visits
    data = Webhook(signing.get_own_secret(app).secret).verify(visit.body, dict(visit.headers))["data"]
    assert (data["id"], data["state"], Delivery.objects.get().url) == (str(job.pk), "cancelled", "")


def test_the_route_is_obeyed_at_delivery_and_no_redirect_is_followed(site, other_site):
    allow(site, other_site)
    subscribe("direct", webhook=other_site.add("/hook", ""))
    subscribe("bounced", webhook=site.add("/hook", Reply(status=307, headers={"Location": other_site.url("/hook")})))
    job_transitions.request_cancellation(submit(webhook=other_site.url("/hook")).pk)
    allow(site)
    happen()
    send_due()
    assert other_site.connections == 0
    assert dict(Delivery.objects.values_list("receiver__subscription__name", "reason")) == {
        "direct": "destination_denied",
        None: "destination_denied",
        "bounced": "refused",
    }
    listed = command("notifications", "failures")
    assert "loadline allow" in listed and "Redirects are not followed" in listed and "/hook" not in listed

    allow(site, other_site)
    denied = Delivery.objects.get(receiver__subscription__name="direct", kind="alert.raised")
    assert command("notifications", "resend", denied.pk) == "Queued again: 1.\n"
    assert json.loads(command("notifications", "resend", "--why", "destination_denied", "--json"))["resent"] == 1
    send_due()
    # The alert, the job's end, and the message that `bounced` is failing.
    assert len(other_site.visits) == 3 and denied.message_id in [
        visit.headers["webhook-id"] for visit in other_site.visits
    ]


def test_retry_after_holds_back_all_of_the_receivers_deliveries(admin, site):
    subscribe(webhook=site.add("/hook", Reply(status=429, headers={"Retry-After": "900"})))
    happen(times=5)
    send_due()
    tried = Delivery.objects.get(attempts=1)
    assert tried.due_at - HELD_BACK - tried.queued_at >= timedelta(seconds=900)
    assert Receiver.objects.get().aside_until - tried.queued_at >= timedelta(seconds=900)

    site.add("/hook", "")
    assert Api(admin).call("POST", "subscriptions/ops/test").status_code == 202
    send_due()
    assert Delivery.objects.get(kind="subscription.test").state == "delivered"


def test_what_a_working_receiver_keeps_rejecting_is_given_up(site):
    subscribe(webhook=site.url("/missing"))
    happen()
    for _ in range(retries.MAX_REJECTIONS + 1):
        let_time_pass()
        send_due()
    assert (len(site.visits), Delivery.objects.get().reason) == (retries.MAX_REJECTIONS, "refused")
    assert command("notifications", "list").startswith("ops (webhook, failing): 0 waiting, 0 delivered, 1 given up\n")


def drip(send, closing):
    with suppress(OSError):
        while not closing.wait(0.05):
            send(b"2")


def test_a_receiver_that_drips_is_cut_off(site):
    subscribe(webhook=site.add("/hook", lambda visit: drip(visit.handler.wfile.write, site.closing)))
    happen()
    assert sender.send_delivery(Delivery.objects.get(), time.monotonic() + 0.5) == retries.HUNG


def test_a_mail_server_that_drips_is_cut_off(settings):
    def serve():
        with suppress(OSError), server.accept()[0] as client:
            drip(client.sendall, closing)

    subscribe(email="oncall@ops.example")
    happen()
    with socket.create_server(("127.0.0.1", 0)) as server:
        closing, settings.MAIL_SERVER = (
            threading.Event(),
            email_url.parse_email_url(f"smtp://127.0.0.1:{server.getsockname()[1]}"),
        )
        threading.Thread(target=serve, daemon=True).start()
        assert sender.send_delivery(Delivery.objects.get(), time.monotonic() + 0.5) == retries.HUNG
        closing.set()


def test_a_worker_that_wakes_after_its_time_sends_nothing(site, mailbox):
    subscribe("hook", webhook=site.add("/hook", ""))
    subscribe("mail", email="oncall@ops.example")
    happen()
    assert [sender.send_delivery(delivery, time.monotonic() - 1) for delivery in Delivery.objects.all()] == [
        retries.HUNG
    ] * 2
    assert (site.connections, mailbox.messages) == (0, [])


def test_a_dead_proxy_is_named_and_not_gone_around(site):
    subscribe(webhook=site.add("/hook", ""))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        save("routes", "default", proxy=f"http://127.0.0.1:{unused.getsockname()[1]}")
        happen()
        outcome = sender.send_delivery(Delivery.objects.get(), time.monotonic() + 60)
    assert outcome.result == SendResult.FAILED and "proxy of route 'default'" in outcome.error and not site.connections


def test_peoples_text_stays_text_in_slack_and_mail(site, mailbox):
    subscribe("chat", ["incident.*"], slack=site.add("/slack", "ok"))
    subscribe("mail", ["incident.*"], email="oncall@ops.example")
    happen("incident.opened", subject=7, next="Review it.", **NOTE)
    send_due()
    text = json.loads(site.visits[0].body)["text"]
    assert text.startswith("Incident 7 has opened: Slow") and "&lt;!channel&gt; &amp;" in text and "@here" not in text
    [message] = mailbox.messages
    assert mailbox.recipients == ["oncall@ops.example"] and "Bcc" not in message
    assert message["Subject"].startswith("[Loadline] Incident 7 has opened: Slow Bcc:")
    assert "<!channel> & @here é Review it." in message.get_content()


@pytest.mark.parametrize(("answer", "state"), [("451 Later", "waiting"), ("554 No", "given_up")])
def test_a_mail_servers_response_decides_the_state(mailbox, answer, state):
    mailbox.answer = answer
    subscribe(email="oncall@ops.example")
    happen()
    send_due()
    delivery = Delivery.objects.get()
    assert (delivery.state, delivery.error) == (state, f"The mail server answered {answer[:3]}.")
    assert delivery.message_id in mailbox.messages[0]["Message-ID"]


def test_a_mail_password_is_not_sent_in_the_clear(settings):
    logins = []
    with Mailbox(auth_require_tls=False, authenticator=lambda *login: logins.append(login)) as mailbox:
        settings.MAIL_SERVER = email_url.parse_email_url(mailbox.url.replace("://", "://bob:telltale@"))
        subscribe(email="oncall@ops.example")
        happen()
        send_due()
    assert not logins and "STARTTLS" in Delivery.objects.get().error
