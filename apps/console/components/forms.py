"""The base form, and the view logic that shows and submits a form.

Forms only parse input. A service validates it, and its `Refusal` is shown beside the field at fault.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from django import forms
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import reverse

from apps.console.components.rendering import render
from apps.core.errors import ErrorDetail, Refusal
from apps.core.rendering.sections import Banner


def get_next_url(request: HttpRequest) -> str:
    """Return the `next` query parameter if it is a console URL, and otherwise an empty string."""
    url = request.GET.get("next", "")
    return url if url.startswith(reverse("admin:index")) and url.isprintable() and len(url) < 1000 else ""


class ConsoleForm(forms.Form):
    page_template = "form"

    def __init__(self, request: HttpRequest, **options: Any) -> None:
        data, files = (request.POST.copy(), request.FILES) if request.method == "POST" else (None, None)
        super().__init__(data, files, label_suffix="", **options)

    def fieldsets(self) -> Iterator[tuple[str, list[forms.BoundField]]]:
        yield "", self.visible_fields()

    def add_refusal(self, refusal: Refusal) -> None:
        for fault in refusal.faults:
            self.add_error(*self._locate_fault(fault))

    def _locate_fault(self, fault: ErrorDetail) -> tuple[str | None, str]:
        """Return the name of the field that a fault belongs to, or None, and the message to show."""
        for length in range(len(fault.place), 0, -1):
            path, rest = ".".join(map(str, fault.place[:length])), fault.place[length:]
            if name := next((field for field in self.fields if f"{field}.".startswith(f"{path}.")), None):
                if rest and isinstance(rest[0], int):
                    return name, f"Entry {rest[0] + 1}: {fault.message}"
                return name, str(ErrorDetail(rest, fault.message))
        return None, str(fault)

    def clear_secrets(self) -> None:
        """Remove secrets from the submitted data before the form is rendered again."""


class _MultipleFileInput(forms.FileInput):
    allow_multiple_selected = True


class MultipleFileField(forms.FileField):
    """An optional choice of files, which may be empty ones. Its value maps each file's name to its content."""

    widget = _MultipleFileInput

    def __init__(self, label: str, help_text: str) -> None:
        super().__init__(label=label, help_text=help_text, required=False, allow_empty_file=True)

    def clean(self, data: Any, initial: Any = None) -> dict[str, bytes]:
        files = {upload.name: upload.read() for upload in map(super().clean, data or ()) if upload}
        if len(files) < len(data or ()):
            raise forms.ValidationError("Two of the files have the same name.")
        return files

    def has_changed(self, initial: Any, data: Any) -> bool:
        return bool(data)


def reason_field() -> forms.CharField:
    return forms.CharField(required=False, help_text="Optional. The log keeps it, for anyone with a role.")


def secret_field(label: str, **options: Any) -> forms.CharField:
    widget = forms.PasswordInput({"autocomplete": "new-password"})
    return forms.CharField(label=label, strip=False, widget=widget, **options)


def name_choice_field(rows: QuerySet, empty_label: str, *, required: bool = False, **options: Any) -> forms.Field:
    return forms.ModelChoiceField(rows, to_field_name="name", empty_label=empty_label, required=required, **options)


class ReasonForm(ConsoleForm):
    reason = reason_field()


F = TypeVar("F", bound=ConsoleForm)


def handle_form(request: HttpRequest, form: F, act: Callable[[F], HttpResponse], **page: Any) -> HttpResponse:
    """Call `act` with a valid form, or else `render_form` with `page`. Only a POST binds a form, so no GET acts."""
    status = 400 if form.is_bound else 200
    if form.is_valid():
        try:
            return act(form)
        except Refusal as refusal:
            form.add_refusal(refusal)
            status = refusal.status
    if form.is_bound:
        form.clear_secrets()
    return render_form(request, form, status=status, **page)


def render_form(
    request: HttpRequest, form: ConsoleForm, *, title: str, button: str = "", notice: Banner | None = None, **page: Any
) -> HttpResponse:
    """Render a form below an optional notice. Its Cancel button leads to the last of the page's `crumbs`."""
    return render(request, form.page_template, title, form=form, submit_text=button or title, section=notice, **page)
