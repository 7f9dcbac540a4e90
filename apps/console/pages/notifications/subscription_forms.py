"""The subscription form: events as checkboxes, and one destination of a chosen kind."""

from collections import defaultdict
from typing import Any

from django import forms
from django.db.models import Model
from django.http import HttpRequest

from apps.configuration.entries.fields import FlatValues
from apps.console.components.forms import secret_field
from apps.console.entry_forms.base import EntryForm, EntryFormConfig
from apps.core.errors import Invalid
from apps.notifications import event_types
from apps.notifications.models import Channel
from apps.notifications.sending import signing

_URL_HELP = "The URL is stored encrypted, and all after its origin reads back as <code>***</code>, which keeps it."
_REPLACE_HELP = (
    f"Optional. Left empty, the stored one stays. A replaced one also signs for {signing.OVERLAP_HOURS} hours."
)
_HELP = {
    "events": "Choose all of a group, which includes kinds that a later version adds, or only some.",
    "route": "The way out to the URL. It must allow that destination.",
    "classes": "With none chosen, it hears of every class.",
    "webhook": f"It gets each event as signed JSON. {_URL_HELP}",
    "slack": f"An incoming webhook of Slack, or one like it. {_URL_HELP}",
}


class _EventsWidget(forms.CheckboxSelectMultiple):
    template_name = "console/events_widget.html"

    def get_context(self, name: str, value: Any, attrs: dict[str, Any] | None) -> dict[str, Any]:
        context = super().get_context(name, value, attrs)
        families = context["widget"]["optgroups"]
        context["families"] = [
            (wildcard, kinds, sum(option["selected"] for option in kinds)) for _, (wildcard, *kinds), _ in families
        ]
        return context


def _build_event_choices(stored: list[str]) -> list[tuple[str, list[tuple[str, str]]]]:
    """Return event patterns by family, the wildcard first. Keep other stored patterns, which a policy file may set."""
    families: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for kind in event_types.MESSAGES:
        family, _, what = kind.partition(".")
        if family not in families:
            families[family].append((f"{family}.*", f"All {family.replace('_', ' ')} events"))
        families[family].append((kind, what.replace("_", " ")))
    known = {pattern for choices in families.values() for pattern, _ in choices}
    return [*families.items(), *((pattern, [(pattern, pattern)]) for pattern in stored if pattern not in known)]


class SubscriptionForm(EntryForm):
    def __init__(self, request: HttpRequest, config: EntryFormConfig, row: Model | None) -> None:
        super().__init__(request, config, row)
        self.fields["events"] = forms.MultipleChoiceField(
            label="Events",
            choices=_build_event_choices(self.initial["events"]),
            widget=_EventsWidget,
            error_messages={"required": "Choose at least one."},
        )
        self.fields["channel"] = forms.ChoiceField(
            label="Deliver by",
            choices=Channel.choices,
            widget=forms.RadioSelect,
            initial=next((channel for channel in Channel.values if self.initial.get(channel)), Channel.WEBHOOK),
        )
        secret_help = _REPLACE_HELP if row else "Optional. Left empty, one is generated."
        self.fields["secret"] = secret_field("Signing secret", required=False, help_text=secret_help)
        for name, text in _HELP.items():
            self.fields[name].help_text = text
        for name in Channel.values:
            self.fields[name].widget.attrs.update(autocomplete="off", spellcheck="false")
        destination = self.layout["Destination"]
        destination.insert(destination.index("route"), "secret")
        destination.insert(destination.index("webhook"), "channel")

    def get_defaults(self) -> FlatValues:
        return super().get_defaults() | {"events": ["alert.*", "incident.*"]}

    def get_changes(self) -> FlatValues:
        """Return the changes, ignoring the fields of the channels that were not chosen."""
        channel, changes = self.cleaned_data["channel"], super().get_changes()
        if not self.cleaned_data[channel]:
            raise Invalid("This field is required.", channel)
        if channel != Channel.WEBHOOK:
            changes.pop("secret", None)
        for other in (name for name in Channel.values if name != channel):
            changes.pop(other, None)
            if self.initial.get(other):
                changes[other] = None
        return changes if self.row else changes | {"events": self.cleaned_data["events"]}

    def clear_secrets(self) -> None:
        data: Any = self.data
        for name in (Channel.WEBHOOK.value, Channel.SLACK.value, "secret"):
            if data.get(name) and data[name] != self.initial.get(name):
                data[name] = ""
                if data.get("channel") == (Channel.WEBHOOK if name == "secret" else name):
                    self.add_error(name, "Enter it again: a secret is never sent back to the browser.")
