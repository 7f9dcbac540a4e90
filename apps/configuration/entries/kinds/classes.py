"""Validate and save workload classes."""

import dataclasses
from typing import Any

from django.contrib.auth.models import User
from django.db.models import Prefetch, QuerySet

from apps.configuration.entries import embedded_jobs
from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.changes import EntryChange, PolicyEdit, prefix_faults
from apps.configuration.entries.fields import FlatValues, PolicyEntry
from apps.configuration.entries.kinds.class_schema import ClassEntry
from apps.core.auth import accounts
from apps.core.errors import Invalid
from apps.core.job_limits import JobLimits
from apps.jobs.inputs import mask_secrets
from apps.policies import audit, isolation_changes, permissions, profile_approvals
from apps.policies.models import Boundary, ClassRoute, IsolationPolicy, Profile, Region, Route, WorkloadClass

ADMIN_ONLY_FIELDS = ("owner", "isolation", "routes")
"""A class's owner cannot change these."""
BOUNDARY_KEPT = "class.boundary_kept"
"""The event which records that an admin chose the default isolation."""
_DEFAULT_LIMITS = dataclasses.asdict(JobLimits())


def _get_limits(values: FlatValues) -> JobLimits:
    return JobLimits(**{name: values[f"limits.{name}"] for name in _DEFAULT_LIMITS})


class ClassKind(EntryKind[WorkloadClass]):
    key, subject, model, entry = "classes", "class", WorkloadClass, ClassEntry
    columns = {
        **{name: name for name in ("weight", "timeout_s", "attempts", "storage")},
        **{name: name for name in ("remeasure_on", "remeasure_after_days", "safe_to_rehearse")},
        "retry.errors": "retry_on",
        **{f"retry.{name}": f"retry_{name}" for name in ("backoff_s", "max_age_s")},
        **{f"queue.{name}": f"queue_{name}" for name in ("max_jobs", "max_age_s")},
        **{f"objectives.{name}": f"objective_{name}" for name in ("p95_s", "success_rate")},
        **{f"tolerances.{name}": f"tolerance_{name}" for name in ("throughput", "p95", "memory")},
        **{f"retention.{name}_days": f"retain_{name}_days" for name in ("artifacts", "inputs", "diagnostics", "jobs")},
        **{f"incidents.{name}": f"incident_{name}" for name in ("finish_within_s", "queued", "unattended")},
        "limits.max_timeout_s": "max_timeout_s",
        "representative": "representative",
        "login": "login",
    }
    references = {"owner": User, "isolation": IsolationPolicy, "route": Route, "routes": Route, "profile": Profile}
    private = ("representative", "login")
    built_in = ("default",)
    changed_by = "its owner or an admin"

    def can_change(self, user: User, row: WorkloadClass) -> bool:
        return permissions.can_manage(user, row)

    def get_queryset(self) -> QuerySet[WorkloadClass]:
        routes = Prefetch("class_routes", ClassRoute.objects.select_related("route"))
        return super().get_queryset().select_related("owner", "isolation", "profile").prefetch_related(routes)

    def get_stored_values(self, row: WorkloadClass) -> FlatValues:
        return {
            "name": row.name,
            "owner": row.owner.username,
            "isolation": row.isolation.name,
            "routes": [class_route.route.name for class_route in row.class_routes.all()],
            "profile": row.profile.name,
            "function": row.function or None,
            **super().get_stored_values(row),
            **{f"limits.{name}": value for name, value in dataclasses.asdict(row.limits).items()},
        }

    def get_default_values(self, edit: PolicyEdit, entry: PolicyEntry) -> FlatValues:
        values = super().get_default_values(edit, entry) | {"owner": edit.actor.username}
        del values["route"]
        return values

    def get_provided_values(self, entry: PolicyEntry) -> FlatValues:
        provided = super().get_provided_values(entry)
        if "route" in provided and "routes" in provided:
            raise Invalid("Give `route` or `routes`, not both.", "route")
        return provided | {"routes": [provided["route"]]} if "route" in provided else provided

    def mask_value(self, path: str, value: Any) -> Any:
        return mask_secrets(value) if path in self.private and value else value

    def normalize(self, change: EntryChange) -> None:
        if (job := change.provided.get("representative")) is not None:
            change.after["representative"] = self._validate_representative(change, job)
        if (login := change.provided.get("login")) is not None:
            stored, limits = change.before["login"], _get_limits(change.after)
            with prefix_faults("login"):
                change.after["login"] = embedded_jobs.validate_login(login, stored, change.name, limits)
        if {"representative", "function"} & set(change.changed) and "safe_to_rehearse" not in change.provided:
            change.after["safe_to_rehearse"] = False

    def _validate_representative(self, change: EntryChange, job: dict[str, Any]) -> dict[str, Any]:
        limits = _get_limits(change.after)
        with prefix_faults("representative"):
            return embedded_jobs.validate_job(job, change.before["representative"], change.name, limits)

    def validate(self, edit: PolicyEdit, change: EntryChange) -> None:
        for field in ADMIN_ONLY_FIELDS:
            if field in change.changed:
                place = "route" if field == "routes" and "route" in change.provided else field
                edit.require_admin(f"Only an admin changes a class's {field}.", place)
        self._check_people(edit, change)
        self._check_function(edit, change)
        if change.after["timeout_s"] > (maximum := change.after["limits.max_timeout_s"]):
            raise Invalid(f"Must be at most `limits.max_timeout_s`, which is {maximum:g}.", "timeout_s")
        if change.after["representative"] and "representative" not in change.provided:
            self._validate_representative(change, change.after["representative"])  # the limits may have been lowered

    def _check_people(self, edit: PolicyEdit, change: EntryChange) -> None:
        if "owner" in change.changed:
            if accounts.is_service_account(owner := edit.find(User, change.after["owner"], "owner")):
                raise Invalid(f"{owner} is a service account. Name a person, who can decide for the class.", "owner")
            if not change.is_new:
                accounts.require_person(edit.actor, "give a class another owner", "owner")
        if "incidents.unattended" in change.changed and change.after["incidents.unattended"]:
            accounts.require_person(edit.actor, "authorise recoveries beforehand", "incidents", "unattended")

    def _require_can_change(self, edit: PolicyEdit, row: WorkloadClass, path: str) -> None:
        if path != "function" or not permissions.can_operate(edit.actor):
            super()._require_can_change(edit, row, path)

    def _check_function(self, edit: PolicyEdit, change: EntryChange) -> None:
        after = change.after
        if change.row and change.changed[0] == "function":  # an operator has permission for this field only
            for path in change.changed[1:]:
                if path != "safe_to_rehearse" or after[path]:  # a new function clears this one automatically
                    self._require_can_change(edit, change.row, path)
        if "function" in change.changed and (after["function"] or not change.is_new):
            message = "Only an operator or an admin registers Python."
            permissions.require(permissions.can_operate(edit.actor), message, "function")
        if after["function"] and after["login"] and not after["login"].get("check_url"):
            raise Invalid(
                "A function is not started again after a login, so give a page to tell on.", "login", "check_url"
            )
        if "representative" in change.changed and (job := after["representative"]):
            updated = WorkloadClass(name=change.name, function=after["function"] or "")
            if mismatch := updated.get_function_mismatch(has_params=job.get("params") is not None):
                raise Invalid(mismatch, "representative", "params")

    def write(self, edit: PolicyEdit, change: EntryChange) -> None:
        row, after = change.row, change.after
        row.function = after["function"] or ""
        row.owner = edit.find(User, after["owner"], "owner")
        row.isolation = edit.find(IsolationPolicy, after["isolation"], "isolation")
        row.profile = edit.find(Profile, after["profile"], "profile")
        limits = dataclasses.asdict(_get_limits(after))
        row.changed_limits = {name: value for name, value in limits.items() if value != _DEFAULT_LIMITS[name]}
        row.save()
        if "routes" not in change.changed:
            return
        by_region: dict[Region, ClassRoute] = {}
        for index, name in enumerate(after["routes"]):
            route = edit.find(Route, name, "routes", index)
            if other := by_region.get(route.region):
                message = f"A class has one route in a region, and {other.route} is in {route.region} too."
                raise Invalid(message, "routes", index)
            by_region[route.region] = ClassRoute(workload_class=row, region=route.region, route=route, position=index)
        ClassRoute.objects.filter(workload_class=row).delete()
        ClassRoute.objects.bulk_create(by_region.values())

    def link(self, edit: PolicyEdit, change: EntryChange) -> None:
        for field in ("representative", "login"):
            if change.after[field] and {field, "routes", "profile"} & set(change.changed):
                with prefix_faults(field):
                    embedded_jobs.validate_references(edit, change.after[field], change.row)
        if change.after["profile"] == profile_approvals.DEFAULT_PROFILE and {"profile", "routes"} & set(change.changed):
            if accounts.is_service_account(edit.actor):
                change.notes.append("A service account approves nothing: a person approves the default profile for it.")
            else:
                approvals = profile_approvals.approve_default(edit.actor, change.row)
                change.effects += [f"approves {approval}" for approval in approvals]
        if change.is_new and change.provided.get("isolation") == Boundary.CONTEXT:
            audit.log(BOUNDARY_KEPT, change.name, edit.actor, edit.reason, isolation=change.after["isolation"])
        if "isolation" in change.changed and not change.is_new:
            before, after = edit.isolation_before, isolation_changes.get_isolation_by_class()
            losses = dict(isolation_changes.find_downgrades(before[change.name], after[change.name]))
            sharing = isolation_changes.describe_new_sharing(change.name, before, after)
            if sharing and "boundary" not in losses:  # a lower boundary already says that browsers are shared
                losses["pool"] = sharing
            for loss in losses.values():
                change.add_risk(f"The class {change.name} {loss}.", "isolation")
