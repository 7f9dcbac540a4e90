"""Forms for the entries that contain a job: classes and recurring jobs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from django import forms
from django.contrib.auth.models import User
from django.db.models import Model, QuerySet
from django.http import HttpRequest

from apps.configuration.entries.changes import prefix_faults
from apps.configuration.entries.fields import FlatValues
from apps.configuration.entries.kinds.classes import ADMIN_ONLY_FIELDS
from apps.console.entry_forms import job_fields, login_fields
from apps.console.entry_forms.base import EntryForm, EntryFormConfig
from apps.console.entry_forms.schema_fields import get_name_choices
from apps.core.errors import ErrorDetail, Invalid
from apps.identities.models import Identity
from apps.jobs.trials.services import BUNDLED_JOB
from apps.policies import permissions
from apps.policies.models import Route, WorkloadClass


class NestedDocument(NamedTuple):
    """A job or a login: one JSON field of an entry, which the form spreads over several fields."""

    noun: str
    json_help: str
    fields: dict[str, forms.Field]
    to_form_values: Callable[[FlatValues], FlatValues]
    apply_changes: Callable[[FlatValues, Mapping[str, Any]], FlatValues]


def _without_bundled_job(stored: Any) -> Any:
    """Treat the bundled sample job as empty, since no other page has the element that it waits for."""
    return {} if stored == BUNDLED_JOB else stored or {}


def _build_job_document(stored: Any, identities: QuerySet[Identity], **kinds: bool) -> NestedDocument:
    names = identities.order_by("name").values_list("name", flat=True)
    fields = job_fields.build_fields(_without_bundled_job(stored), names, **kinds)
    if stored == BUNDLED_JOB and "url" in fields:
        fields["url"].help_text = "The page that it opens. Until you give one, it has the bundled sample page."
    json_help = "Steps, headers and every other option"
    return NestedDocument("job", json_help, fields, job_fields.to_form_values, job_fields.apply_changes)


class JobEntryForm(EntryForm):
    """A form that gives each nested document fields for its common options, and a JSON field for the rest."""

    def __init__(self, request: HttpRequest, config: EntryFormConfig, row: Model | None) -> None:
        super().__init__(request, config, row)
        self._documents = self.get_documents()
        for path, document in self._documents.items():
            self.fields[path] = job_fields.json_field(document.noun)
            values = document.to_form_values(_without_bundled_job(self.initial.get(path)))
            for name, field in document.fields.items():
                field.initial = values.get(name)
                self.fields[f"{path}.{name}"] = field
        if self.focused_field in self._documents:
            self.focused_field = self._get_field_paths(self.focused_field)[0]
        self.layout = dict(self._expand_layout(self.layout))

    def get_documents(self) -> dict[str, NestedDocument]:
        """Return the nested documents by their paths in the entry."""
        raise NotImplementedError

    def _get_field_paths(self, path: str) -> list[str]:
        return [f"{path}.{name}" for name in self._documents[path].fields]

    def _expand_layout(self, layout: dict[str, list[str]]) -> Iterator[tuple[str, list[str]]]:
        for title, paths in layout.items():
            if not (path := next((candidate for candidate in paths if candidate in self._documents), None)):
                yield title, paths
                continue
            if self.initial.get(path):
                self.collapsed_groups.pop(title, None)
            yield title, [*self._get_field_paths(path), *(other for other in paths if other != path)]
            self.collapsed_groups[as_json := f"{title} as JSON"] = self._documents[path].json_help
            yield as_json, [path]

    def _get_changed_values(self, path: str) -> dict[str, Any]:
        changed = (name for name in self._get_field_paths(path) if name in self.changed_data)
        return {name.removeprefix(f"{path}."): self.cleaned_data[name] for name in changed}

    def get_changes(self) -> FlatValues:
        changes = super().get_changes()
        for path, document in self._documents.items():
            if not (typed := self._get_changed_values(path)):
                continue
            if not isinstance(base := changes.get(path, _without_bundled_job(self.initial.get(path))) or {}, dict):
                raise Invalid(f'A {document.noun} is a JSON object, such as {{"url": "https://example.com"}}.', path)
            with prefix_faults(path):
                changes[path] = document.apply_changes(base, typed) or None
        return changes

    def _check_concurrent_edit(self, changes: FlatValues) -> None:
        for path, document in self._documents.items():
            stored = self.current[path]
            if path in changes and path not in self.changed_data and stored != self.initial.get(path):
                # Update the untouched fields to the other user's values, or saving again would undo their change.
                data: Any = self.data
                values = document.to_form_values(_without_bundled_job(stored))
                for name in values.keys() - self._get_changed_values(path).keys():
                    data[f"{path}.{name}"] = values[name]
                data[path], self.initial[path] = self.fields[path].prepare_value(stored) or "", stored
                message = f"Someone has changed this {document.noun} meanwhile. Here it is, with your changes."
                raise Invalid(f"{message} Save again.", path)
        super()._check_concurrent_edit(changes)

    def _locate_fault(self, fault: ErrorDetail) -> tuple[str | None, str]:
        if not fault.place or (path := str(fault.place[0])) not in self._documents:
            return super()._locate_fault(fault)
        inner, name = fault.place[1:], ".".join(map(str, fault.place[:2]))
        is_in_json = path in self.changed_data and (not inner or name not in self.changed_data)
        if inner[:1] == ("recording",) and (name in self.changed_data or not (inner[1:] or is_in_json)):
            return name if name in self.fields else path, fault.message
        if not inner and not is_in_json:
            return self._get_field_paths(path)[0], fault.message
        if is_in_json or inner[0] in ("steps", "recording"):
            return path, str(ErrorDetail(inner, fault.message))
        return super()._locate_fault(fault)

    def clear_secrets(self) -> None:
        for name in (f"{path}.{field}" for path in self._documents for field in ("recording", "assets")):
            if self.files and name in self.files and name in self.fields and name not in self.errors:
                self.add_error(name, "Choose the file again: a browser does not keep it when a form comes back.")


class RecurringJobForm(JobEntryForm):
    def __init__(self, request: HttpRequest, config: EntryFormConfig, row: Model | None) -> None:
        super().__init__(request, config, row)
        names = User.objects.exclude(service_account=None).order_by("username").values_list("username", "username")
        self.fields["run_as"] = forms.ChoiceField(
            choices=[("", "The class's owner"), *names],
            required=False,
            disabled=not permissions.is_admin(self.user),
            label=self.fields["run_as"].label,
            help_text=self.fields["run_as"].help_text,
        )

    def get_documents(self) -> dict[str, NestedDocument]:
        classes = WorkloadClass.objects.all()
        if self.row:
            classes = classes.filter(name=self.current["class"])
        elif not permissions.is_admin(self.user):
            classes = classes.filter(owner=self.user)
        functions = set(classes.values_list("function", flat=True))
        kinds = {"for_pages": "" in functions, "for_functions": any(functions)}
        identities = Identity.objects.filter(workload_class__in=classes)
        return {"job": _build_job_document(self.initial.get("job"), identities, **kinds)}


class RoutesWidget(forms.MultiWidget):
    template_name = "console/routes_widget.html"

    def decompress(self, value: list[str] | None) -> list[Any]:
        return [value[0], value[1:]] if value else [None, []]


class RoutesField(forms.MultiValueField):
    """A class's routes. The first is chosen separately, because jobs that name no region use it."""

    def __init__(self, label: str) -> None:
        names = get_name_choices(Route)
        first = forms.ChoiceField(choices=names)
        others = forms.MultipleChoiceField(choices=names, required=False, widget=forms.CheckboxSelectMultiple)
        widget = RoutesWidget([first.widget, others.widget])
        super().__init__([first, others], widget=widget, require_all_fields=False, label=label)

    def compress(self, data_list: list[Any]) -> list[str]:
        first, others = data_list
        return list(dict.fromkeys([first, *others]))


class ClassForm(JobEntryForm):
    def __init__(self, request: HttpRequest, config: EntryFormConfig, row: Model | None) -> None:
        super().__init__(request, config, row)
        self.fields["routes"] = RoutesField("Routes")
        if not permissions.is_admin(self.user):
            for path in ADMIN_ONLY_FIELDS:
                self.fields[path].disabled, self.fields[path].help_text = True, "Only an admin changes this."
        self.fields["function"].widget.attrs |= {"placeholder": "reports:run", "spellcheck": "false"}
        self.fields["function"].disabled = not permissions.can_operate(self.user)

    def get_defaults(self) -> FlatValues:
        return super().get_defaults() | {"owner": self.user.username}

    def get_documents(self) -> dict[str, NestedDocument]:
        identities = Identity.objects.filter(workload_class=self.row.pk if self.row else None)
        has_function = bool(self.initial.get("function"))
        kinds = {"for_pages": not has_function, "for_functions": has_function or permissions.can_operate(self.user)}
        fields = login_fields.build_fields(self.initial.get("login") or {})
        login = NestedDocument(
            "login", "Further steps", fields, login_fields.to_form_values, login_fields.apply_changes
        )
        job = _build_job_document(self.initial.get("representative"), identities, **kinds)
        return {"representative": job, "login": login}
