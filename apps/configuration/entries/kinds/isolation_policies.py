"""Validate and save isolation policies."""

from typing import Literal

from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.changes import EntryChange, PolicyEdit
from apps.configuration.entries.fields import FlatValues, Name, PolicyEntry
from apps.core.errors import Invalid
from apps.policies import isolation_changes
from apps.policies.models import Boundary, IsolationPolicy


class IsolationPolicyEntry(PolicyEntry):
    """What the jobs of a class may share."""

    boundary: Literal["context", "instance", "host"] = "context"
    """`context` shares a browser within the pool, `instance` has a browser for each job, `host` dedicated hosts too."""
    pool: Name | None = None
    """Classes of the same pool may share a browser. By default, the policy's name."""
    require_sandbox: bool = False
    """Jobs run only where Chromium's sandbox is on."""


class IsolationPolicyKind(EntryKind[IsolationPolicy]):
    key, subject, model, entry = "isolation_policies", "isolation_policy", IsolationPolicy, IsolationPolicyEntry
    columns = {name: name for name in ("boundary", "pool", "require_sandbox")}
    built_in = tuple(Boundary.values)

    def get_stored_values(self, row: IsolationPolicy) -> FlatValues:
        return super().get_stored_values(row) | {"pool": row.pool or None}

    def validate(self, edit: PolicyEdit, change: EntryChange) -> None:
        if change.name in self.built_in and change.after["boundary"] != change.name:
            raise Invalid("A built-in policy keeps its boundary. Create another policy instead.", "boundary")

    def write(self, edit: PolicyEdit, change: EntryChange) -> None:
        change.row.pool = change.after["pool"] or ""
        change.row.save()

    def link(self, edit: PolicyEdit, change: EntryChange) -> None:
        if change.is_new or not change.changed:
            return
        previous = IsolationPolicy(**change.before)
        for field, loss in isolation_changes.find_downgrades(previous, change.row):
            change.add_risk(f"The isolation policy {change.name} {loss}.", field)
        if change.risks:
            return
        isolation_after = isolation_changes.get_isolation_by_class()
        for name, policy in isolation_after.items():
            if policy == change.row == edit.isolation_before.get(name) and (
                sharing := isolation_changes.describe_new_sharing(name, edit.isolation_before, isolation_after)
            ):
                change.add_risk(f"The class {name} {sharing}.", "pool")
