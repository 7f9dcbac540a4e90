"""Validate and save recurring jobs."""

from typing import Annotated, Any

from django.contrib.auth.models import User
from pydantic import AfterValidator, Field

from apps.configuration.entries import embedded_jobs
from apps.configuration.entries.base import ClassOwnedKind
from apps.configuration.entries.changes import EntryChange, PolicyEdit, prefix_faults
from apps.configuration.entries.fields import Name, PolicyEntry, SingleLine, UserName
from apps.configuration.entries.kinds.profiles import TimeZone
from apps.core.auth import accounts
from apps.core.errors import ErrorDetail, Invalid
from apps.jobs import cron, recurring
from apps.jobs.inputs import mask_secrets
from apps.jobs.models import RecurringJob
from apps.policies import permissions
from apps.policies.models import WorkloadClass

Cron = Annotated[SingleLine, Field(max_length=200), AfterValidator(cron.validate)]


class RecurringJobEntry(PolicyEntry):
    """A job that is submitted on a schedule, in the name of its class's owner or of a service account."""

    never_null = {"class", "cron", "job"}

    class_: Name = Field(default_factory=str, alias="class")
    """It is required at first, and never changes."""
    cron: Cron = Field(default_factory=str)
    """Minute, hour, day of the month, month and day of the week, as in `30 6 * * MON-FRI`."""
    timezone: TimeZone = "UTC"
    """Whose clock `cron` is read by, such as Europe/Madrid."""
    job: dict[str, Any] = Field(default_factory=dict)
    """It is replaced as a whole. Only the class's owner and admins see it."""
    each_identity: bool = False
    """Submit it once for each of the class's identities."""
    enabled: bool = True
    run_as: UserName | None = None
    """A service account that submits the jobs in place of the class's owner. Only an admin chooses one."""


class RecurringJobKind(ClassOwnedKind[RecurringJob]):
    key, subject, model, entry = "recurring_jobs", "recurring_job", RecurringJob, RecurringJobEntry
    columns = {"class": "workload_class"}
    columns |= {name: name for name in ("cron", "timezone", "each_identity", "enabled", "job", "run_as")}
    references = {"class": WorkloadClass, "run_as": User}
    private = ("job",)

    def mask_value(self, path: str, value: Any) -> Any:
        return mask_secrets(value) if path == "job" and value else value

    def normalize(self, change: EntryChange) -> None:
        if not change.is_new and "class" in change.changed:
            raise Invalid("A recurring job's class never changes. Create another instead.", "class")
        if missing := [name for name in ("class", "cron", "job") if not change.after[name]]:
            raise Invalid.of([ErrorDetail((name,), "This field is required.") for name in missing])
        if "job" in change.provided:
            job, target = change.provided["job"], WorkloadClass.objects.get(name=change.after["class"])
            with prefix_faults("job"):
                change.after["job"] = embedded_jobs.validate_job(job, change.before["job"], target.name, target.limits)

    def validate(self, edit: PolicyEdit, change: EntryChange) -> None:
        workload_class = edit.find(WorkloadClass, change.after["class"], "class")
        message = f"Only its owner or an admin schedules {workload_class}."
        permissions.require(permissions.can_manage(edit.actor, workload_class), message, "class")
        if change.after["each_identity"] and change.after["job"].get("identity"):
            raise Invalid("The job names an identity already. Give one or the other.", "each_identity")
        if "run_as" in change.changed and change.after["run_as"]:
            # Otherwise an owner could borrow any service account's name, or keep a job running after they have left.
            edit.require_admin("Only an admin hands a job to a service account.", "run_as")

    def write(self, edit: PolicyEdit, change: EntryChange) -> None:
        if {"cron", "timezone", "enabled"} & set(change.changed):
            change.row.next_at = recurring.get_next_time(change.row)
        change.row.save()

    def link(self, edit: PolicyEdit, change: EntryChange) -> None:
        if "run_as" in change.changed and (user := change.row.run_as):
            workload_class = change.row.workload_class
            if not accounts.is_service_account(user):
                raise Invalid(f"{user} is a person. Name a service account.", "run_as")
            if not permissions.can_submit(user, workload_class):
                raise Invalid(f"{user} must be active, and have {workload_class} in its `submits_to`.", "run_as")
        if "job" in change.changed:
            with prefix_faults("job"):
                embedded_jobs.validate_references(edit, change.after["job"], change.row.workload_class)
