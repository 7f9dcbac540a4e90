import json
import time
import unicodedata
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.db.name_lookup import get_by_name
from apps.core.db.outages import OutageLog
from apps.core.errors import Invalid, NotFound, Unavailable
from apps.core.management.base import ActingCommand
from apps.core.management.output import add_actor_option
from apps.core.rendering.formats import format_utc
from apps.incidents import schemas as incident_schemas
from apps.notifications import deliveries, event_types, subscription_health
from apps.notifications.models import Delivery, DeliveryState, Reason, Subscription
from apps.notifications.queue import dispatch
from apps.notifications.sending import signing
from apps.policies import permissions

_MAX_LISTED = 50
_TEST_WAIT_S = 60
_POLL_S = 0.1


def _get_subscription(name: str) -> Subscription:
    return get_by_name(Subscription.objects.all(), unicodedata.normalize("NFC", name))


def _wait_for_first_attempt(delivery: Delivery) -> Delivery:
    deadline, outage = time.monotonic() + _TEST_WAIT_S, OutageLog("Waiting for the test")
    while time.monotonic() < deadline:
        with outage.retrying():
            if (current := Delivery.objects.filter(pk=delivery.pk).first()) is None:
                raise NotFound("The subscription has been deleted.")
            if current.state != DeliveryState.WAITING or current.error:
                return current
            time.sleep(_POLL_S)
    raise Unavailable(f"The test has not been sent in {_TEST_WAIT_S} s. Are Loadline and its database running?")


class Command(ActingCommand):
    help = "See what could not be delivered, send it again, test a subscription, or read a signing secret."

    def add_arguments(self, parser: CommandParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        actions.add_parser("list", help="each subscription, with its deliveries by state")
        actions.add_parser("events", help="the events that can be subscribed to")
        failures = actions.add_parser("failures", help=f"the newest {_MAX_LISTED} that are failing or were given up")
        resend = actions.add_parser("resend", help="send again what was given up")
        resend.add_argument("ids", nargs="*", type=int, metavar="ID")
        resend.add_argument("--all", action="store_true", help="all that were given up")
        for action in (failures, resend):
            action.add_argument("--subscription", metavar="NAME", help="only those of this subscription")
            action.add_argument("--why", choices=Reason.values, help="only those given up for this reason")
        actions.add_parser("test", help="send a test, and wait for its outcome").add_argument("name", metavar="NAME")
        secret = actions.add_parser("secret", help="print a subscription's signing secret, or that of your own jobs")
        secret.add_argument("name", nargs="?", metavar="NAME")
        overlap = f"make a new one first; the previous one also signs for {signing.OVERLAP_HOURS} hours"
        secret.add_argument("--replace", action="store_true", help=overlap)
        secret.add_argument("--revoke-previous", action="store_true", help="stop signing with previous secrets now")
        for action in actions.choices.values():
            action.add_argument("--json", action="store_true", help="print the outcome as JSON")
            add_actor_option(action)

    def act(self, actor: User, **options: Any) -> None:
        permissions.require_role(actor)
        document, lines = getattr(self, f"_{options['action']}")(actor, options)
        self.stdout.write(json.dumps(document, default=str) if options["json"] else "\n".join(lines))

    def _events(self, actor: User, options: dict[str, Any]) -> tuple[Any, list[str]]:
        return {"results": list(event_types.MESSAGES)}, list(event_types.MESSAGES)

    def _list(self, actor: User, options: dict[str, Any]) -> tuple[Any, list[str]]:
        results, lines = [], []
        for subscription in dispatch.get_subscriptions().order_by("name"):
            is_aside = deliveries.is_set_aside(subscription.receiver)
            states = deliveries.count_by_state(subscription.receiver)
            failure = subscription_health.find_failure(subscription)
            flags = {"enabled": subscription.enabled, "failing": failure is not None, "set_aside": is_aside}
            details = incident_schemas.SubscriptionFailure.model_validate(failure).as_dict() if failure else None
            results.append({"name": subscription.name, **flags, "failure": details, **states})
            labels = {"disabled": not subscription.enabled, "failing": failure, "set aside": is_aside}
            how = ", ".join([subscription.channel, *(label for label, applies in labels.items() if applies)])
            figures = ", ".join(f"{count} {state.replace('_', ' ')}" for state, count in states.items())
            lines.append(f"{subscription.name} ({how}): {figures}")
            lines += [f"  {failure.summary}", f"  {failure.advice}"] if failure else []
        return {"results": results}, lines or ["There is no subscription. Add one with `loadline apply`."]

    def _failures(self, actor: User, options: dict[str, Any]) -> tuple[Any, list[str]]:
        failing = deliveries.get_deliveries().exclude(reason="", error="").order_by("-pk")
        if options["subscription"] is not None:
            failing = failing.filter(receiver__subscription=_get_subscription(options["subscription"]))
        if options["why"]:
            failing = failing.filter(reason=options["why"])
        results, lines, total = [], [], failing.count()
        for delivery in failing[:_MAX_LISTED]:
            to = deliveries.get_visible_destination(actor, delivery) or str(delivery.receiver)
            error = deliveries.get_visible_error(actor, delivery)
            facts = {name: getattr(delivery, name) for name in ("id", "kind", "subject", "state", "reason", "attempts")}
            results.append(facts | {"receiver": to, "error": error})
            how = f"given up, {delivery.reason}" if delivery.reason else f"waiting after attempt {delivery.attempts}"
            lines.append(f"{delivery.pk}  {delivery.kind} {delivery.subject} to {to}: {how}. {error}".strip())
        if total > _MAX_LISTED:
            lines.append(f"And {total - _MAX_LISTED} older.")
        return {"total": total, "results": results}, lines or ["No delivery is failing, or was given up."]

    def _resend(self, actor: User, options: dict[str, Any]) -> tuple[Any, list[str]]:
        ids, name, why = dict.fromkeys(options["ids"]), options["subscription"], options["why"]
        if bool(ids) == bool(options["all"] or name is not None or why):
            raise Invalid("Give the ids of deliveries, or else --all, --subscription or --why.")
        if ids:
            resent, left = deliveries.resend(actor, *ids), 0
        else:
            resent, left = deliveries.resend_all(actor, None if name is None else _get_subscription(name), why)
        rest = [f"Left, since the backlog is full or the subscription is disabled: {left}."] if left else []
        return {"resent": resent, "left": left}, [f"Queued again: {resent}.", *rest]

    def _test(self, actor: User, options: dict[str, Any]) -> tuple[Any, list[str]]:
        sent = _wait_for_first_attempt(deliveries.send_test(actor, _get_subscription(options["name"])))
        if sent.state != DeliveryState.DELIVERED:
            raise Unavailable(f"The test was not delivered. {sent.error or sent.get_reason_display()}")
        lines = [f"Delivered, as {sent.message_id}."]
        if given_up := deliveries.count_by_state(sent.receiver)[DeliveryState.GIVEN_UP]:
            resend = f"loadline notifications resend --subscription {sent.subject}"
            lines.append(f"Given up earlier: {given_up}. To send them again, run `{resend}`.")
        return {"id": sent.pk, "message_id": sent.message_id, "given_up": given_up}, lines

    def _secret(self, actor: User, options: dict[str, Any]) -> tuple[Any, list[str]]:
        changes = {"replace": options["replace"], "revoke_previous": options["revoke_previous"]}
        if options["name"] is None:
            secret, expires_at = signing.get_own_secret(actor, **changes)
        else:
            secret, expires_at = signing.get_subscription_secret(actor, _get_subscription(options["name"]), **changes)
        if expires_at:
            note = f"The previous secret also signs until {format_utc(expires_at)}."
            self.stderr.write(f"{note} --revoke-previous ends that now.", style_func=str)
        return {"secret": secret, "previous_expires_at": expires_at and expires_at.isoformat()}, [secret]
