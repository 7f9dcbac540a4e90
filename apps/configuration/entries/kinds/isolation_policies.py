"""Validate and save isolation policies."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.changes import EntryChange, PolicyEdit
from apps.configuration.entries.fields import FieldGroup, FlatValues, Name, PolicyEntry
from apps.core.errors import Invalid
from apps.jobspec.attempt import ReuseLimits
from apps.policies import isolation_changes
from apps.policies.models import WARM_POLICY, Boundary, IsolationPolicy


class Reuse(FieldGroup):
    """When a warm context is closed instead of being given another job."""

    max_jobs: Annotated[int, Field(ge=1, le=10_000)] = ReuseLimits.max_jobs
    """The number of jobs that one context serves."""
    max_age_s: Annotated[int, Field(ge=1, le=86_400)] = ReuseLimits.max_age_s
    """The time since the context was created."""
    max_memory_mb: Annotated[int, Field(ge=1, le=16_384)] = ReuseLimits.max_memory_mb
    """The memory that its page still holds after a job."""


def _expand_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        return {} if value else None
    if not isinstance(value, dict | None):
        raise ValueError("Must be true, false or an object, such as {max_jobs: 200}.")
    return value


class IsolationPolicyEntry(PolicyEntry):
    """What the jobs of a class may share."""

    boundary: Literal["context", "instance", "host"] = "context"
    """`context` shares a browser within the pool, `instance` has a browser for each job, `host` dedicated hosts too."""
    pool: Name | None = None
    """Classes of the same pool may share a browser. By default, the policy's name."""
    require_sandbox: bool = False
    """Jobs run only where Chromium's sandbox is on."""
    reuse: Annotated[Reuse | None, BeforeValidator(_expand_boolean, json_schema_input_type=bool | Reuse | None)] = None
    """A context serves one job after another, and keeps its cache of static files. Needs the `context` boundary."""


class IsolationPolicyKind(EntryKind[IsolationPolicy]):
    key, subject, model, entry = "isolation_policies", "isolation_policy", IsolationPolicy, IsolationPolicyEntry
    columns = {name: name for name in ("boundary", "pool", "require_sandbox", "reuse")}
    built_in = tuple(Boundary.values)

    def is_built_in(self, row: IsolationPolicy) -> bool:
        # A `warm` without reuse is a user's own policy.
        return super().is_built_in(row) or (row.name == WARM_POLICY and bool(row.reuse))

    def get_stored_values(self, row: IsolationPolicy) -> FlatValues:
        reuse = row.reuse and Reuse(**row.reuse).model_dump()  # in the schema's order, which jsonb does not keep
        return super().get_stored_values(row) | {"pool": row.pool or None, "reuse": reuse}

    def get_provided_values(self, entry: PolicyEntry) -> FlatValues:
        return entry.model_dump(exclude_unset=True)  # `reuse` is one value, because it may be null as a whole

    def normalize(self, change: EntryChange) -> None:
        if (limits := change.provided.get("reuse")) is not None:
            change.after["reuse"] = (change.before["reuse"] or Reuse().model_dump()) | limits
        elif self._redefines_warm(change):
            change.after["reuse"] = None
            change.notes.append("The entry has a `boundary` and no `reuse`, so it replaces the built-in policy.")

    def _redefines_warm(self, change: EntryChange) -> bool:
        """Return true if the entry defines a user's own `warm`, whose classes must not get reuse without asking."""
        is_definition = change.name == WARM_POLICY and "boundary" in change.provided and "reuse" not in change.provided
        return is_definition and bool(change.before["reuse"]) and not change.row.classes.exists()

    def validate(self, edit: PolicyEdit, change: EntryChange) -> None:
        if change.name in self.built_in and change.after["boundary"] != change.name:
            raise Invalid("A built-in policy keeps its boundary. Create another policy instead.", "boundary")
        if change.after["reuse"] and (boundary := change.after["boundary"]) != Boundary.CONTEXT:
            message = f"Reuse needs the `context` boundary. With `{boundary}`, each job has a browser of its own."
            raise Invalid(message, "reuse")
        if change.after["reuse"] and change.name == Boundary.CONTEXT:
            raise Invalid("The default policy never reuses contexts. Use `warm`, or create another policy.", "reuse")

    def write(self, edit: PolicyEdit, change: EntryChange) -> None:
        change.row.pool = change.after["pool"] or ""
        change.row.save()

    def link(self, edit: PolicyEdit, change: EntryChange) -> None:
        if change.is_new or not change.changed:
            return
        previous = IsolationPolicy(**change.before)
        losses = dict(isolation_changes.find_downgrades(previous, change.row))
        for field, loss in losses.items():
            change.add_risk(f"The isolation policy {change.name} {loss}.", field)
        if "boundary" in losses:  # a lower boundary already says that browsers are shared
            return
        isolation_after = isolation_changes.get_isolation_by_class()
        for name, policy in isolation_after.items():
            if policy == change.row == edit.isolation_before.get(name) and (
                sharing := isolation_changes.describe_new_sharing(name, edit.isolation_before, isolation_after)
            ):
                change.add_risk(f"The class {name} {sharing}.", "pool")
