"""Build form fields from a policy entry's JSON schema, so that types, defaults and help are written once."""

import functools
import json
import re
from typing import Any

from django import forms
from django.db.models import Model
from django.utils.html import escape

from apps.configuration.entries.fields import FlatValues, PolicyEntry
from apps.core.db.name_lookup import get_name_field

Schema = dict[str, Any]


@functools.cache
def get_field_schemas(entry: type[PolicyEntry]) -> dict[str, Schema]:
    """Return the schema of each field by its dotted path, such as `queue.max_jobs`."""
    entry_schema = entry.model_json_schema()
    by_path: dict[str, Schema] = {}
    for name, schema in entry_schema["properties"].items():
        if "$ref" in schema:
            group = entry_schema["$defs"][schema["$ref"].rpartition("/")[2]]
            by_path |= {f"{name}.{inner}": inner_schema for inner, inner_schema in group["properties"].items()}
        else:
            by_path[name] = schema
    return {path: schema.get("anyOf", [{}])[0] | schema for path, schema in by_path.items()}


def flatten_values(entry: type[PolicyEntry], described: dict[str, Any]) -> FlatValues:
    """Return an entry's nested values by their dotted paths."""
    values = {}
    for path in get_field_schemas(entry):
        name, _, inner = path.partition(".")
        if name in described:
            values[path] = described[name][inner] if inner else described[name]
    return values


def get_name_choices(model: type[Model]) -> list[tuple[str, str]]:
    field = get_name_field(model)
    return list(model._default_manager.order_by(field).values_list(field, field))


class NumberField(forms.FloatField):
    def prepare_value(self, value: Any) -> Any:
        return int(value) if isinstance(value, float) and value.is_integer() else value


class LinesField(forms.Field):
    widget = forms.Textarea({"rows": 3, "spellcheck": "false", "placeholder": "One on each line"})

    def to_python(self, value: str | None) -> list[str]:
        return [line.strip() for line in (value or "").splitlines() if line.strip()]

    def prepare_value(self, value: Any) -> Any:
        return "\n".join(value) if isinstance(value, list) else value


class JsonField(forms.Field):
    widget = forms.Textarea({"rows": 10, "spellcheck": "false", "placeholder": '{"url": "https://example.com"}'})

    def to_python(self, value: str | None) -> Any:
        try:
            return json.loads(value) if value and value.strip() else None
        except (ValueError, RecursionError) as error:
            raise forms.ValidationError(f"This is not JSON that can be read: {error}.") from None

    def prepare_value(self, value: Any) -> Any:
        return json.dumps(value, indent=2, ensure_ascii=False) if isinstance(value, dict) else value


def build_field(schema: Schema, label: str, choices_from: type[Model] | None) -> forms.Field:
    """Build the form field for a schema. With `choices_from`, its choices are the names of that model's rows."""
    help_text = re.sub("`(.+?)`", r"<code>\1</code>", escape(schema.get("description", "")))
    options: dict[str, Any] = {"label": label, "help_text": help_text, "required": False}
    enum = schema.get("items", schema).get("enum", [])
    choices = get_name_choices(choices_from) if choices_from else [(value, value) for value in enum]
    if (choices_from or choices) and schema["type"] == "array":
        return forms.MultipleChoiceField(choices=choices, widget=forms.CheckboxSelectMultiple, **options)
    if choices_from or choices:
        blank = [] if "default" in schema else [("", "Choose one")]
        return forms.ChoiceField(choices=blank + choices, label=label, help_text=help_text)
    types: dict[str, type[forms.Field]] = {
        "boolean": forms.BooleanField,
        "integer": forms.IntegerField,
        "number": NumberField,
        "string": forms.CharField,
        "array": LinesField,
        "object": JsonField,
    }
    return types[schema["type"]](**options)
