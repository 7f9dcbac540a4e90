"""Pages for subscriptions and deliveries."""

import html
import re

from django.db import connection
from django.test.utils import CaptureQueriesContext

from apps.console.components import cells
from apps.notifications import subscription_health
from apps.notifications.models import Delivery, FailureReason, Reason, Receiver, Subscription
from apps.notifications.queue import backlog
from apps.notifications.sending import signing
from tests.apps.console.support import ConsoleClient, field_errors, form_values, page_text, run_job
from tests.apps.notifications.support import HOOK, happen, subscribe
from tests.support.factories.records import add_group, add_user


def test_readiness_leads_to_a_form_that_needs_only_a_name_and_a_destination(console, host):
    assert "Nobody is told of alerts" in page_text(console.open(Subscription))
    address = re.search(f'href="({cells.url(Subscription, "add")}.*?)"', console.get("/admin/readiness/").text)[1]
    saved = console.send(console.get(html.unescape(address)), name="ops", webhook=HOOK, slack="left over")
    assert saved.status_code == 302, field_errors(saved)
    subscription = Subscription.objects.get()
    assert (subscription.events, subscription.url(), subscription.enabled) == (["alert.*", "incident.*"], HOOK, True)
    assert address not in console.get("/admin/readiness/").text


def test_an_edit_keeps_what_was_not_touched_and_can_change_the_kind(console):
    subscription = subscribe(events=["host.margin*", "job.failed"])
    secret = subscription.secret()
    console.fill(subscription, "edit", classes=["default"])
    subscription = Subscription.objects.get()
    assert (subscription.url(), subscription.secret(), subscription.class_names) == (HOOK, secret, ["default"])
    assert sorted(form_values(console.open(subscription, "edit"))["events"]) == ["host.margin*", "job.failed"]

    assert field_errors(console.fill(subscription, "edit", channel="email")).keys() == {"email"}
    assert field_errors(console.fill(subscription, "edit", events=[])).keys() == {"events"}
    console.fill(subscription, "edit", channel="email", email="pager@site.example", events=["release.*"])
    subscription = Subscription.objects.get()
    assert (subscription.channel, subscription.url(), subscription.events) == ("email", "", ["release.*"])
    viewer = ConsoleClient(add_user("viewer", "viewer"))
    assert "pager@" in console.open(subscription).text
    assert "pager@" not in viewer.open(subscription).text + viewer.open(Subscription).text


def test_secrets_are_on_no_page_but_the_one_that_is_posted_for(console):
    subscription, typed = subscribe(), signing.generate_secret()
    refused = console.fill(Subscription, "add", name="no good", webhook=HOOK, secret=typed)
    assert field_errors(refused).keys() == {"name", "webhook", "secret"}
    pages = [refused, console.open(Subscription), console.open(subscription), console.open(subscription, "edit")]
    assert not [
        secret for page in pages for secret in ("telltale", subscription.secret(), typed) if secret in page.text
    ]

    shown = console.post(cells.object_url(subscription, "secret"), form_values(pages[2]))
    assert subscription.secret() in shown.text
    assert ("no-store" in shown["Cache-Control"], shown.watches) == (True, set())
    replaced = console.fill(subscription, "replace_secret")
    assert Subscription.objects.get().secret() in replaced.text
    assert subscription.secret() not in replaced.text


def test_a_test_leads_to_its_delivery(console):
    subscription = subscribe()
    page = console.post(cells.object_url(subscription, "test"), form_values(console.open(subscription)), follow=True)
    assert "State Waiting To ops Event Subscription ops: test" in page_text(page)
    assert f"Message {Delivery.objects.get().payload['text']} Delivery State" in page_text(page)


def test_what_was_given_up_is_explained_and_sent_again(console):
    assert "No receiver is failing. Given up Nothing has been given up." in page_text(
        console.open(Delivery, "undelivered")
    )
    ops = subscribe()
    subscribe("chat")
    happen(times=3)
    backlog.give_up(Delivery.objects.all(), Reason.TOO_OLD)
    one = ops.receiver.deliveries.first()
    page = console.open(one)
    assert "Given up. It could not be delivered in time" in page_text(page)
    assert "State Waiting" in page_text(console.post(cells.object_url(one, "resend"), form_values(page), follow=True))
    assert console.open(Delivery, subscription="ops", reason="too_old").text.count("<tr data-key") == 2

    Receiver.objects.filter(subscription=ops).update(failures=4)
    shown = page_text(console.open(Delivery, "undelivered"))
    assert re.search(
        "Failing .* ops A delivery could not .* Given up .* ops 2 It could not be delivered in time", shown
    )
    assert "It is set aside" in page_text(console.open(ops))
    sent = console.send(console.open(Delivery, "resend_all", subscription="ops", reason="too_old"))
    assert "Queued again: 2." in console.get(sent.url).text
    assert {str(delivery.receiver) for delivery in Delivery.objects.filter(state="given_up")} == {"chat"}


def test_every_reason_for_giving_up_has_its_pages(console):
    ops = subscribe()
    happen(times=len(Reason))
    for reason, delivery in zip(Reason, Delivery.objects.all(), strict=True):
        backlog.give_up(Delivery.objects.filter(pk=delivery.pk), reason)
        assert f"Given up. {reason.label}" in page_text(console.open(delivery))
    for page in (console.open(Delivery, "undelivered"), console.open(ops)):
        assert all(reason.label in page_text(page) for reason in Reason)


def test_a_jobs_own_webhook_is_only_for_those_who_may_see_the_job(console, host):
    run_job(add_group(host), webhook="https://telltale.example/in")
    happen(times=0)
    Delivery.objects.update(error="telltale.example has no address.")
    subscription_health.record_failure(
        Receiver.objects.get().pk, FailureReason.RETRYING, "telltale.example has no address."
    )
    delivery, operator = Delivery.objects.get(), ConsoleClient(add_user("operator", "operator"))
    assert console.open(delivery).text.count("telltale") == 2
    pages = [operator.open(delivery), operator.open(Delivery), operator.open(Delivery, "undelivered")]
    assert "telltale" not in "".join(page.text for page in pages)
    assert "Jobs' own webhooks 1 origin" in page_text(pages[2])


def test_queries_do_not_grow_with_subscriptions_and_deliveries(console):
    def grow(name):
        subscription = subscribe(name, classes=["default"])
        happen(times=2, classes=["default"])
        backlog.give_up(Delivery.objects.all(), Reason.REFUSED)
        Receiver.objects.update(failures=4)
        return subscription

    def queries(url):
        with CaptureQueriesContext(connection) as captured:
            assert console.get(url).status_code == 200
        return len(captured)

    urls = [
        cells.object_url(grow("first")),
        cells.url(Subscription),
        cells.url(Delivery),
        cells.url(Delivery, "undelivered"),
    ]
    few = list(map(queries, urls))
    grow("second")
    grow("third")
    assert list(map(queries, urls)) == few
    assert max(few) <= 11
