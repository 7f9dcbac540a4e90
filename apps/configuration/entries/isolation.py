from typing import Literal

from apps.configuration.editing import Change, Edit
from apps.configuration.entries.fields import Entry, Name, Values
from apps.configuration.entries.kind import Kind
from apps.core.errors import Fault, Invalid
from apps.policies import separation
from apps.policies.models import Boundary, IsolationPolicy


class IsolationPolicyEntry(Entry):
    """What the jobs of a class may share."""

    boundary: Literal["context", "instance", "host"] = "context"
    """`context` shares a browser within the pool, `instance` has a browser for each job, `host` dedicated hosts too."""
    pool: Name | None = None
    """Classes of the same pool may share a browser. By default, the policy's name."""
    require_sandbox: bool = False
    """Jobs run only where Chromium's sandbox is on."""


class IsolationPolicies(Kind[IsolationPolicy]):
    key, subject, model, entry = "isolation_policies", "isolation_policy", IsolationPolicy, IsolationPolicyEntry
    columns = {name: name for name in ("boundary", "pool", "require_sandbox")}
    built_in = tuple(Boundary.values)

    def stored(self, row: IsolationPolicy) -> Values:
        return super().stored(row) | {"pool": row.pool or None}

    def check(self, edit: Edit, change: Change) -> None:
        if change.name in self.built_in and change.after["boundary"] != change.name:
            raise Invalid("A built-in policy keeps its boundary. Create another policy instead.", "boundary")

    def write(self, edit: Edit, change: Change) -> None:
        change.row.pool = change.after["pool"] or ""
        change.row.save()

    def link(self, edit: Edit, change: Change) -> None:
        if change.is_new or not change.changed:
            return
        was = IsolationPolicy(**change.before)
        for field, loss in separation.losses(was, change.row):
            change.risks.append(Fault((field,), f"The isolation policy {change.name} {loss}."))
        if change.risks:
            return
        now = separation.snapshot()
        for name, policy in now.items():
            if policy == change.row == edit.separation.get(name) and (
                company := separation.new_company(name, edit.separation, now)
            ):
                change.risks.append(Fault(("pool",), f"The class {name} {company}."))
