"""Subscription pages, with test deliveries and signing secrets."""

from collections.abc import Iterator
from functools import partial

from django.contrib.auth.models import User
from django.db.models import Q
from django.forms import BooleanField
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from apps.configuration.entries.registry import ENTRY_KINDS
from apps.console.components import cells
from apps.console.components.changelist import enum_filter
from apps.console.components.forms import ConsoleForm, handle_form
from apps.console.components.rendering import get_user, render
from apps.console.components.sections import Code
from apps.console.pages.base_admin import POST_ONLY, handle_action, redirect_to, related_table
from apps.console.pages.entry_admin import EntryAdmin
from apps.console.pages.notifications.delivery_admin import given_up_table
from apps.console.pages.notifications.subscription_forms import SubscriptionForm
from apps.core.rendering.formats import format_utc
from apps.core.rendering.sections import Banner, Button, Facts, Section
from apps.core.states import Colour
from apps.notifications import deliveries, subscription_health
from apps.notifications.models import Channel, Delivery, DeliveryState, Subscription
from apps.notifications.sending import signing
from apps.policies import permissions

_MAX_DELIVERIES = 10


class _ReplaceSecretForm(ConsoleForm):
    revoke_previous = BooleanField(
        label="Stop signing with the previous secret now",
        required=False,
        help_text="For a secret that has leaked. The receiver then refuses every message until it has the new one.",
    )


class SubscriptionAdmin(EntryAdmin):
    kind = ENTRY_KINDS["subscriptions"]
    entry_form = SubscriptionForm
    layout = {
        "Destination": {
            "webhook": "Webhook URL",
            "slack": "Slack URL",
            "email": "E-mail address",
            "route": "Route",
            "enabled": "Enabled",
        },
        "What it is told": {"events": "Events", "classes": "Classes"},
    }
    list_display = ["name", "state", "destination", "events", "classes"]
    list_filter = [enum_filter("kind", Channel, "channel")]
    empty_message = (
        "Nobody is told of alerts or incidents yet. An admin can add a webhook, a Slack channel or an address."
    )
    watches = "subscription"
    detail_watches = f"{watches} delivery clock"

    def state(self, subscription: Subscription) -> str:
        if subscription_health.find_failure(subscription):
            return cells.label("Failing" if subscription.enabled else "Disabled by a restore", Colour.DANGER)
        return cells.label("Enabled", Colour.SUCCESS) if subscription.enabled else cells.label("Disabled")

    def destination(self, subscription: Subscription) -> str:
        """Return the channel and origin. An e-mail address is left out, because only admins may see it."""
        origin = "" if subscription.channel == Channel.EMAIL else subscription.address
        return cells.with_note(Channel(subscription.channel).label, origin)

    def events(self, subscription: Subscription) -> str:
        return cells.wrapped(cells.joined(map(cells.code, subscription.events)))

    def classes(self, subscription: Subscription) -> str:
        classes = [choice.workload_class for choice in subscription.choices.all()]
        return cells.narrow(cells.links(classes)) if classes else "All"

    def get_sections(self, user: User, subscription: Subscription) -> Iterator[Section]:
        receiver, channel = subscription.receiver, Channel(subscription.channel)
        if failure := subscription_health.find_failure(subscription):
            since = cells.spaced("Since", cells.timestamp(failure.since)) if failure.since else ""
            summary, advice = cells.code_spans(failure.summary), cells.code_spans(failure.advice)
            yield Banner("This subscription is failing", summary, Colour.DANGER, since, advice)
        if subscription.enabled and deliveries.is_set_aside(receiver):
            text = f"It has failed {receiver.failures} times in a row."
            text += " Its deliveries wait, and one is tried now and then."
            yield Banner("It is set aside", text, Colour.WARNING)
        address = self.kind.to_entry_for(user, subscription).get(channel)
        facts = {
            "State": self.state(subscription),
            self.layout["Destination"][channel]: address or cells.note("Only admins see it."),
            **({} if channel == Channel.EMAIL else {"Route": cells.link(subscription.route)}),
            "Events": cells.joined(map(cells.code, subscription.events)),
            "Classes": self.classes(subscription),
        }
        yield Facts("Subscription", facts)
        if expires_at := signing.get_previous_expiry(subscription):
            text = cells.spaced("Messages carry a signature for each secret until", cells.timestamp(expires_at))
            yield Banner("The previous secret still signs", text, Colour.INFO)
        where = Q(receiver=receiver)
        if (lost := given_up_table(user, where)).rows:
            yield lost
        empty = "Nothing has been sent to it lately. An operator or an admin can send a test."
        table = related_table(Delivery, "Latest deliveries", where, _MAX_DELIVERIES, empty=empty, without=["to"])
        table.buttons = [
            Button(text, cells.filtered_url(Delivery, {"subscription": subscription, "state": state}))
            for text, state in (("Those that wait", DeliveryState.WAITING), ("All its deliveries", ""))
        ]
        yield table
        yield self.get_history(subscription)

    def get_buttons(self, user: User, subscription: Subscription) -> Iterator[Button]:
        if permissions.can_operate(user):
            yield Button("Send a test", cells.object_url(subscription, "test"), posts=True)
        if subscription.channel == Channel.WEBHOOK and permissions.is_admin(user):
            yield Button("Show the signing secret", cells.object_url(subscription, "secret"), posts=True)
            if signing.get_previous_expiry(subscription):
                yield Button("Revoke the previous secret", cells.object_url(subscription, "revoke_previous"))
        yield from super().get_buttons(user, subscription)

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            *super().get_extra_urls(),
            self.path("<pk>/test/", "test", self.send_test, POST_ONLY),
            self.path("<pk>/secret/", "secret", self.show_secret, POST_ONLY),
            self.path("<pk>/replace-secret/", "replace_secret", self.replace_secret),
            self.path("<pk>/revoke-previous-secret/", "revoke_previous", self.revoke_previous),
        ]

    def send_test(self, request: HttpRequest, subscription: Subscription) -> HttpResponse:
        delivery = deliveries.send_test(get_user(request), subscription)
        return redirect_to(request, delivery, f"A test is on its way to {subscription}. This page shows how it goes.")

    def show_secret(self, request: HttpRequest, subscription: Subscription, **changes: bool) -> HttpResponse:
        """Show the signing secret. This needs a POST and is not live, so no WebSocket or cache ever holds it."""
        secret, expires_at = signing.get_subscription_secret(get_user(request), subscription, **changes)
        footer = "Give it to the receiver, which checks each message with a Standard Webhooks library."
        if expires_at:
            footer += f" The previous secret also signs until {format_utc(expires_at)}."
        title = "New signing secret" if changes else "Signing secret"
        sections = [Code(f"The secret of {subscription}", secret, footer, can_copy=True)]
        buttons = [Button("Replace it", cells.object_url(subscription, "replace_secret"), style="danger")]
        return render(request, "detail", title, crumbs=self.crumbs(subscription), sections=sections, buttons=buttons)

    def replace_secret(self, request: HttpRequest, subscription: Subscription) -> HttpResponse:
        permissions.require(permissions.is_admin(get_user(request)), "A subscription's secret is for admins.")
        effect = (
            f"For {signing.OVERLAP_HOURS} hours, messages are signed with both the new and the previous secret. "
            "Give the receiver the new one in that time."
        )

        def act(form: _ReplaceSecretForm) -> HttpResponse:
            return self.show_secret(request, subscription, replace=True, **form.cleaned_data)

        notice = Banner(f"Replace the secret of {subscription}?", effect, Colour.WARNING)
        form, title, crumbs = _ReplaceSecretForm(request), "Replace the signing secret", self.crumbs(subscription)
        return handle_form(request, form, act, title=title, button="Replace", crumbs=crumbs, notice=notice)

    def revoke_previous(self, request: HttpRequest, subscription: Subscription) -> HttpResponse:
        permissions.require(permissions.is_admin(get_user(request)), "A subscription's secret is for admins.")
        effect = "A receiver that does not have the current secret yet will refuse every message."
        notice = Banner(f"Stop signing with the previous secret of {subscription}?", effect, Colour.WARNING)
        message = "Only the current secret signs from now on."
        page = {"title": "Revoke the previous secret", "button": "Revoke", "notice": notice, "success_message": message}
        revoke = partial(signing.get_subscription_secret, revoke_previous=True)
        return handle_action(request, subscription, ConsoleForm(request), revoke, **page)
