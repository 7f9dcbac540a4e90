"""The form for an isolation policy, which shows `reuse` as a checkbox and a field for each limit."""

from django.db.models import Model
from django.http import HttpRequest

from apps.configuration.entries.fields import FlatValues
from apps.configuration.entries.kinds.isolation_policies import Reuse
from apps.console.entry_forms.base import EntryForm, EntryFormConfig
from apps.console.entry_forms.schema_fields import build_field
from apps.core.errors import Invalid

REUSE_TITLE = "Warm contexts"
REUSE_LIMIT_LABELS = {
    "max_jobs": "Maximum jobs",
    "max_age_s": "Maximum age (s)",
    "max_memory_mb": "Maximum memory (MB)",
}


class IsolationPolicyForm(EntryForm):
    def __init__(self, request: HttpRequest, config: EntryFormConfig, row: Model | None) -> None:
        super().__init__(request, config, row)
        self.fields["reuse"].prepare_value = bool  # type: ignore[method-assign,assignment]
        limits, schemas = self.initial.get("reuse") or Reuse().model_dump(), Reuse.model_json_schema()["properties"]
        for name, label in REUSE_LIMIT_LABELS.items():
            field = self.fields[f"reuse.{name}"] = build_field(schemas[name], label, None)
            field.initial = limits[name]
            self.layout[REUSE_TITLE].append(f"reuse.{name}")

    def get_changes(self) -> FlatValues:
        changes = super().get_changes()
        edited = [name for name in REUSE_LIMIT_LABELS if f"reuse.{name}" in self.changed_data]
        if not self.cleaned_data["reuse"]:
            if edited and "reuse" not in changes:
                raise Invalid("The limits below apply only if this is on.", "reuse")
        elif edited or changes.keys() & {"reuse", "boundary"}:
            changes["reuse"] = {name: self.cleaned_data[f"reuse.{name}"] for name in edited}
        return changes
