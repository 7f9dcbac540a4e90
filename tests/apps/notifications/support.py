from datetime import timedelta

from django.contrib.auth.models import User
from django.db.models import F
from django.db.models.functions import Now

from apps.core.events import event_log
from apps.notifications.models import Delivery, Receiver, Term
from apps.notifications.queue import dispatch, lane_supervisor, lanes
from apps.notifications.sending import sender
from tests.support.entries import save_entry

HOOK = "https://hooks.example/in/telltale"
"""A URL for deliveries that are never sent."""
HELD_BACK = timedelta(hours=2)
ALERT = {"kind": "silence", "where": "host one", "summary": "It is silent.", "action": "retire", "classes": []}


def save(key, name, **fields):
    return save_entry(key, User.objects.get(username="admin"), {"name": name, **fields})


def subscribe(name="ops", events=("alert.*",), **fields):
    """Create a subscription that receives only later events."""
    dispatch.dispatch_events()
    to = {} if {"webhook", "slack", "email"} & fields.keys() else {"webhook": HOOK}
    return save("subscriptions", name, events=list(events), **to, **fields)


def allow(*sites):
    save("routes", "default", allow_private=[site.address for site in sites])


def happen(kind="alert.raised", times=1, subject=1, **data):
    for _ in range(times):
        event_log.record(kind, subject, **(ALERT if kind.startswith("alert.") else {}) | data)
    while dispatch.dispatch_events():
        pass


def begin_term(count=4):
    Term.objects.update(lapses_at=Now())
    return lane_supervisor.acquire_term(count)


def send_due():
    """Run each lane in turn, in this process, until none has anything to send."""
    dispatch.dispatch_events()
    term = begin_term()
    while send := next(filter(None, (lanes.claim_next(number, term) for number in range(4))), None):
        lanes.record_outcome(send, sender.send_delivery(send.delivery, send.deadline))
        # However slow the machine, no back-off ends before the test says so.
        Delivery.objects.filter(pk=send.delivery.pk).update(due_at=F("due_at") + HELD_BACK)


def let_time_pass():
    Delivery.objects.update(due_at=Now())
    Receiver.objects.update(aside_until=Now())
