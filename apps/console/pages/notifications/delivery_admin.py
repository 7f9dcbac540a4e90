"""Delivery pages: what was sent, what waits and what was given up, and the forms that resend it."""

from collections.abc import Iterator
from datetime import datetime

from django import forms
from django.contrib import messages
from django.contrib.auth.models import User
from django.db.models import Count, Max, Min, Q
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from apps.console.components import cells
from apps.console.components.changelist import choice_filter, name_filter, state_filter
from apps.console.components.forms import ConsoleForm, handle_form, name_choice_field
from apps.console.components.rendering import get_user, render
from apps.console.pages.base_admin import POST_ONLY, READ_METHODS, ConsoleAdmin, redirect_to
from apps.console.pages.entry_admin import CollapsedSection
from apps.core.rendering.formats import pluralize
from apps.core.rendering.sections import Banner, Button, Facts, Row, Section, Table
from apps.core.states import Colour
from apps.notifications import deliveries, subscription_health
from apps.notifications.models import Delivery, DeliveryState, Reason, Receiver, Subscription
from apps.notifications.queue import backlog
from apps.policies import permissions

_ADVICE = {
    Reason.DENIED: "Ask an admin to allow the destination on the route, and send it again.",
    Reason.REFUSED: "Check the URL and the signing secret with the receiver, and send it again.",
    Reason.TOO_OLD: "When the receiver answers again, send it again.",
    Reason.BACKLOG_FULL: "When the receiver has caught up, send it again.",
    Reason.DISABLED: "Ask an admin to enable the subscription, and send it again.",
    Reason.RESTORED: "The system that was backed up may have sent it since. If it has not, send it again.",
}


def _receiver_link(pk: int | None, name: str | None) -> str:
    return cells.anchor(cells.url(Subscription, "change", pk), name) if pk else "Jobs' own webhooks"


def given_up_table(user: User, where: Q) -> Table:
    """Return a table of the deliveries that were given up, counted by subscription and reason."""
    lost = Delivery.objects.filter(where, state=DeliveryState.GIVEN_UP, ended_at__isnull=False)
    groups = lost.values_list("receiver__subscription", "receiver__subscription__name", "reason")
    can_resend, rows = permissions.can_operate(user), []
    for pk, name, reason, count, last in groups.annotate(count=Count("*"), last=Max("ended_at")).order_by("-last"):
        chosen = {"subscription": name or "", "reason": reason}
        resend_button = cells.button(Button("Send again", cells.filtered_url(Delivery, chosen, "resend_all")))
        listed = cells.anchor(cells.filtered_url(Delivery, chosen), f"{count:,}")
        why = cells.wrapped(cells.stacked([Reason(reason).label, cells.note(_ADVICE[Reason(reason)])]))
        offered = resend_button if can_resend and pk else cells.NOTHING
        rows.append(Row(f"{pk} {reason}", [_receiver_link(pk, name), listed, why, cells.ago(last), offered]))
    return Table("Given up", ["To", "Deliveries", "Why", "Last", ""], rows, "Nothing has been given up.")


def _failing_table() -> Table:
    """List the failing receivers. Jobs' own webhooks share a row, since their origins are part of the jobs' content."""
    counted_waiting = backlog.get_waiting().values_list("receiver__subscription").annotate(Count("pk"))
    waiting = dict(counted_waiting.filter(Q(job=None) | Q(receiver__failing_since__isnull=False)))

    def row(pk: int | None, name: str, why: str, since: datetime | None) -> Row:
        queue = cells.filtered_url(Delivery, {"subscription": name, "state": DeliveryState.WAITING})
        count = cells.anchor(queue, f"{waiting.get(pk, 0):,}")
        return Row(pk, [_receiver_link(pk, name), cells.wrapped(why), cells.ago(since), count])

    failures = subscription_health.find_failing_subscriptions()
    rows = [row(failure.id, failure.name, failure.summary, failure.since) for failure in failures]
    webhooks = Receiver.objects.filter(subscription=None)
    of_jobs = webhooks.aggregate(count=Count("failing_since"), since=Min("failing_since"))
    if of_jobs["count"]:
        why = f"{pluralize(of_jobs['count'], 'origin')} failing. This does not affect the fleet's status."
        rows.append(row(None, "", why, of_jobs["since"]))
    footer = "A receiver leaves this list when a delivery or a test succeeds." if rows else ""
    headings = ["Receiver", "Why", "Began", "Deliveries that wait"]
    return Table("Failing", headings, rows, "No receiver is failing.", footer=footer)


class _ResendForm(ConsoleForm):
    subscription = name_choice_field(Subscription.objects.order_by("name"), "Any, and jobs' own webhooks")
    reason = forms.ChoiceField(label="Given up because", choices=[("", "Any reason"), *Reason.choices], required=False)


class DeliveryAdmin(ConsoleAdmin):
    list_display = ["delivery", "state", "to", "event", "attempts", "queued_at", "what_went_wrong"]
    list_filter = [
        state_filter(DeliveryState),
        name_filter("subscription", Subscription, "receiver__subscription"),
        name_filter("submitter", User, "job__submitter"),
        choice_filter("reason", lambda: Reason.choices, lambda value: Q(state=DeliveryState.GIVEN_UP, reason=value)),
    ]
    search_fields = ["^kind", "^subject"]
    search_help_text = "The start of a kind of event, or of a subject"
    empty_message = "Nothing has been sent lately. An admin can add a subscription, and a job can name its own webhook."
    watches = "delivery subscription clock"
    list_select_related = ["receiver__subscription"]
    deferred_fields = ["payload"]
    states = DeliveryState

    def delivery(self, delivery: Delivery) -> str:
        return cells.link(delivery, delivery.pk)

    def to(self, delivery: Delivery) -> str:
        if delivery.job_id:
            return cells.spaced("webhook of", cells.job_link(delivery.job_id))
        return cells.link(delivery.receiver.subscription)

    def event(self, delivery: Delivery) -> str:
        about, _, what = delivery.kind.replace("_", " ").partition(".")
        return f"{about.capitalize()} {delivery.subject[:8] if about == 'job' else delivery.subject}: {what}"

    def what_went_wrong(self, delivery: Delivery) -> str:
        """Leave out the error of a job's own webhook, which the detail page shows only to those with access."""
        error = delivery.error if delivery.state != DeliveryState.DELIVERED and not delivery.job_id else ""
        reason = f"{Reason(delivery.reason).label}." if delivery.reason else ""
        return cells.wrapped(cells.with_note(reason, error)) if reason or error else cells.NOTHING

    def get_sections(self, user: User, delivery: Delivery) -> Iterator[Section]:
        error, is_waiting = deliveries.get_visible_error(user, delivery), delivery.state == DeliveryState.WAITING
        if delivery.state == DeliveryState.GIVEN_UP:
            reason = Reason(delivery.reason)
            yield Banner(f"Given up. {reason.label}", error, Colour.DANGER, advice=_ADVICE[reason])
        elif is_waiting and error:
            yield Banner("It will be tried again", error, Colour.WARNING)
        yield Banner("Message", delivery.payload["text"])
        due_at = max(delivery.due_at, delivery.receiver.aside_until)
        facts = {
            "State": self.state(delivery),
            "To": cells.with_note(self.to(delivery), deliveries.get_visible_destination(user, delivery)),
            "Event": self.event(delivery),
            "Attempts": delivery.attempts,
            "Queued": cells.timestamp(delivery.queued_at),
            "Next try" if is_waiting else "Ended": cells.timestamp(due_at if is_waiting else delivery.ended_at),
            "Id, the same in every repeat": cells.code(delivery.message_id),
        }
        yield Facts("Delivery", facts)
        yield CollapsedSection("Message as JSON", {}, cells.as_json(delivery.payload))

    def get_watches(self, delivery: Delivery) -> str:
        return self.watches if delivery.state == DeliveryState.WAITING else "delivery"

    def get_list_buttons(self, user: User) -> Iterator[Button]:
        yield Button("What is undelivered", cells.url(Delivery, "undelivered"))

    def get_buttons(self, user: User, delivery: Delivery) -> Iterator[Button]:
        if delivery.state == DeliveryState.GIVEN_UP and deliveries.can_resend(user, delivery):
            yield Button("Send again", cells.object_url(delivery, "resend"), posts=True, style="primary")

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            self.path("undelivered/", "undelivered", self.undelivered_view, READ_METHODS),
            self.path("undelivered/resend/", "resend_all", self.resend_all),
            self.path("<pk>/resend/", "resend", self.resend, POST_ONLY),
        ]

    def undelivered_view(self, request: HttpRequest) -> HttpResponse:
        lost = given_up_table(get_user(request), Q())
        resend_button = Button("Send all again", cells.url(Delivery, "resend_all"), style="primary")
        buttons = [resend_button] if lost.rows and permissions.can_operate(get_user(request)) else []
        sections = [_failing_table(), lost]
        return render(request, "detail", "Undelivered", sections=sections, buttons=buttons, watches=self.watches)

    def resend(self, request: HttpRequest, delivery: Delivery) -> HttpResponse:
        deliveries.resend(get_user(request), delivery.pk)
        return redirect_to(request, delivery, "It is queued again, with the same id.")

    def resend_all(self, request: HttpRequest) -> HttpResponse:
        user = get_user(request)
        permissions.require(permissions.can_operate(user), "Only an operator or an admin sends many again here.")
        back = cells.url(Delivery, "undelivered")

        def act(form: _ResendForm) -> HttpResponse:
            resent, left = deliveries.resend_all(user, **form.cleaned_data)
            rest = f" Left, as the backlog is full or their subscription is disabled: {left:,}." if left else ""
            level = messages.WARNING if left else messages.SUCCESS
            messages.add_message(request, level, f"Queued again: {resent:,}.{rest}")
            return redirect_to(request, back)

        effect = (
            "Each keeps its id, so a receiver that has had one can tell. The oldest go first, as far as there is room."
        )
        notice = Banner("Send what was given up again?", effect, Colour.INFO)
        form, crumbs = _ResendForm(request, initial=request.GET.dict()), [("Undelivered", back)]
        return handle_form(request, form, act, title="Send again", crumbs=crumbs, notice=notice)
