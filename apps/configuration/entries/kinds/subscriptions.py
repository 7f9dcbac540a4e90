"""Validate and save notification subscriptions."""

from typing import Annotated, Any

from django.conf import settings
from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet
from pydantic import AfterValidator, Field

from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.changes import EntryChange, PolicyEdit
from apps.configuration.entries.fields import MASK, FlatValues, Name, PolicyEntry, SingleLine, deduplicate
from apps.core import encryption
from apps.core.db import advisory_locks
from apps.core.errors import Invalid
from apps.egress import route_rules, url_parsing
from apps.notifications import deliveries, email_url, event_types
from apps.notifications.models import Channel, ClassChoice, Subscription
from apps.notifications.queue import backlog, dispatch
from apps.notifications.sending import signing
from apps.policies.models import Route, WorkloadClass

_URL_FIELDS = ("webhook", "slack")

EventPattern = Annotated[SingleLine, Field(max_length=64), AfterValidator(event_types.validate_pattern)]
Url = Annotated[str, Field(max_length=4096), AfterValidator(url_parsing.parse_url)]


def _mask_url(url: str) -> str:
    return f"{dispatch.get_origin(url)}/{MASK}"


def _is_masked(url: str | None) -> bool:
    return (url or "").endswith(f"/{MASK}")


def _write_secret(change: EntryChange) -> None:
    row, secret = change.row, change.after["secret"]
    if not secret:
        row.sealed_secret = None
        row.save(update_fields=["sealed_secret"])
        row.previous_secrets.all().delete()
        return
    signing.replace_secret(row, secret)
    if change.before["secret"] not in (None, MASK):
        change.notes.append(
            f"The previous secret also signs for {signing.OVERLAP_HOURS} hours. "
            f"To end that now, run `loadline notifications secret {row} --revoke-previous`."
        )


class SubscriptionEntry(PolicyEntry):
    """Who is told of which events. It has exactly one of `webhook`, `slack` and `email`."""

    never_null = {"events", "route"}

    events: Annotated[list[EventPattern], Field(max_length=200), AfterValidator(deduplicate)] = []
    """Required: kinds of event, or their beginnings, such as `job.failed` or `incident.*`."""
    classes: Annotated[list[Name], Field(max_length=1000)] = []
    """If not empty, events about other classes are left out."""
    webhook: Url | None = None
    """Gets each event as signed JSON. All but its origin reads back as `***`, which keeps it."""
    slack: Url | None = None
    """An incoming webhook of Slack, or one like it. It reads back as `webhook` does."""
    email: Annotated[str, Field(max_length=254), AfterValidator(email_url.validate_address)] | None = None
    """Only admins see it."""
    secret: Annotated[str, Field(max_length=200), AfterValidator(signing.validate_secret)] | None = None
    """Signs what `webhook` gets. It is generated unless given, and does not read back."""
    route: Name = "default"
    """The way to `webhook` or `slack`, which must allow it."""
    enabled: bool = True


class SubscriptionKind(EntryKind[Subscription]):
    key, subject, model, entry = "subscriptions", "subscription", Subscription, SubscriptionEntry
    columns = {"events": "events", "route": "route", "enabled": "enabled"}
    references = {"route": Route, "classes": WorkloadClass}
    private = ("email", "secret")

    def get_queryset(self) -> QuerySet[Subscription]:
        return dispatch.get_subscriptions().order_by("name")

    def get_stored_values(self, row: Subscription) -> FlatValues:
        try:
            url, secret = row.url(), row.secret() or None
        except encryption.CannotDecrypt:
            url, secret = _mask_url(row.address), MASK  # so that it can still be read, and given a new URL
        return {
            "name": row.name,
            "events": row.events,
            "classes": row.class_names,
            **dict.fromkeys(Channel.values),
            row.channel: url or row.address,
            "secret": secret,
            "route": row.route.name,
            "enabled": row.enabled,
        }

    def to_entry(self, row: Subscription) -> dict[str, Any]:
        return {name: value for name, value in super().to_entry(row).items() if name != "secret"}

    def get_secret_paths(self, provided: FlatValues) -> list[str]:
        urls = [path for path in _URL_FIELDS if provided.get(path) and not _is_masked(provided[path])]
        return urls + super().get_secret_paths(provided)

    def mask_value(self, path: str, value: Any) -> Any:
        return _mask_url(value) if path in _URL_FIELDS and value else value

    def normalize(self, change: EntryChange) -> None:
        before, after = change.before, change.after
        for path in _URL_FIELDS:
            if _is_masked(url := change.provided.get(path)):
                if self.mask_value(path, before[path]) != url:
                    raise Invalid(f"{MASK} keeps the stored URL, and there is none at that origin. Give it.", path)
                after[path] = before[path]
        after["classes"] = sorted(set(after["classes"]))
        if not after["webhook"]:
            if change.provided.get("secret"):
                raise Invalid("Only a `webhook` is signed.", "secret")
            after["secret"] = None
        elif not change.provided.get("secret"):
            is_lost = before["secret"] == MASK and not _is_masked(after["webhook"])
            after["secret"] = signing.generate_secret() if is_lost or not before["secret"] else before["secret"]

    def validate(self, edit: PolicyEdit, change: EntryChange) -> None:
        after = change.after
        if not after["events"]:
            raise Invalid('Name at least one, as in ["alert.*", "incident.*"].', "events")
        if len(channels := [name for name in Channel.values if after[name]]) != 1:
            hint = " To change over, set the old one to null." if channels and not change.is_new else ""
            raise Invalid(f"Give exactly one of `webhook`, `slack` and `email`.{hint}", (channels or ["webhook"])[-1])
        if "secret" in change.changed and _is_masked(after["webhook"]):
            raise Invalid("No encryption key here opens the stored URL. Give it again.", "webhook")
        if after["email"] and "email" in change.changed and settings.MAIL_SERVER is None:
            change.notes.append("LOADLINE_EMAIL_URL is not set here. Web and every host need it to send e-mail.")

    def write(self, edit: PolicyEdit, change: EntryChange) -> None:
        row, after, changed = change.row, change.after, set(change.changed)
        [row.channel] = [name for name in Channel.values if after[name]]
        url = after["webhook"] or after["slack"]
        address_changed = bool(changed & {*Channel.values, "route"})
        needs_route_check = address_changed or ("enabled" in changed and row.enabled)
        if url and needs_route_check and (reason := route_rules.get_denial_reason(row.route.rules(), url)):
            change.notes.append(f"Nothing can be delivered yet. {reason}")
        if changed & set(Channel.values):
            row.address = dispatch.get_origin(url) if url else after["email"]
            row.sealed_url = url and encryption.encrypt(url, row.seal_place)
        row.disabled_by_restore = row.disabled_by_restore and not row.enabled
        row.save()
        if "secret" in changed:
            _write_secret(change)
        if "classes" in changed:
            row.choices.all().delete()
            classes = WorkloadClass.objects.filter(name__in=after["classes"])
            ClassChoice.objects.bulk_create(ClassChoice(subscription=row, workload_class=chosen) for chosen in classes)
        deliveries.sync_with_subscription(row, address_changed=address_changed)

    @transaction.atomic
    def delete(self, actor: User, row: Subscription, *, reason: str = "") -> None:
        advisory_locks.acquire("policy")  # always the first lock to be taken
        backlog.lock()  # or a new delivery could be queued while the others are being deleted
        super().delete(actor, row, reason=reason)
