"""The django-q2 task that runs one lane for one term."""

from contextlib import closing, suppress

from apps.core.db.outages import OutageLog
from apps.core.events.pg_listener import PgListener
from apps.notifications.queue import lanes
from apps.notifications.queue.lanes import LeasedDelivery
from apps.notifications.sending import sender
from apps.notifications.sending.retries import SendOutcome

_POLL_S = 5


def run_lane(number: int, term: int) -> None:
    unrecorded: tuple[LeasedDelivery, SendOutcome] | None = None
    outage = OutageLog(f"Notification lane {number}")
    with closing(PgListener(lanes.CHANNEL)) as listener, suppress(lanes.TermEnded):
        while True:
            with outage.retrying():
                if unrecorded:
                    lanes.record_outcome(*unrecorded)
                    unrecorded = None
                # Drain NOTIFY messages before claiming, so that none is missed or piles up while the lane is busy.
                list(listener.wait(0))
                if send := lanes.claim_next(number, term):
                    unrecorded = send, sender.send_delivery(send.delivery, send.deadline)
                else:
                    next(listener.wait(_POLL_S), None)
