import json
from typing import Any
from uuid import UUID

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.core.db.name_lookup import get_by_name
from apps.core.errors import ConfirmationRequired, Invalid, Refusal
from apps.core.management.base import ActingCommand
from apps.core.rendering.formats import escape_unprintable
from apps.jobs.admission import manual_retry
from apps.jobs.admission.manual_retry import RetryResult
from apps.policies.models import WorkloadClass


def _format_result(result: RetryResult) -> str:
    if result.refusal:
        hint = " Add --yes to confirm it." if isinstance(result.refusal, ConfirmationRequired) else ""
        return f"{result.original_id} refused, {result.refusal.code}: {escape_unprintable(str(result.refusal))}{hint}"
    if result.job_id is None:
        return f"{result.original_id} would run again"
    return f"{result.original_id} {'runs again' if result.is_new else 'was run again already,'} as {result.job_id}"


def _serialize_result(result: RetryResult) -> dict[str, Any]:
    error = result.refusal and {"code": result.refusal.code, "detail": str(result.refusal)}
    return {"retry_of": result.original_id, "id": result.job_id, "is_new": result.is_new, "error": error}


class Command(ActingCommand):
    help = "Run failed or expired jobs again, each as a new job."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("ids", nargs="*", type=UUID, metavar="JOB_ID")
        parser.add_argument("--class", metavar="NAME", help="all of this class that have not been run again")
        parser.add_argument("--code", help="only those with this error code")
        parser.add_argument("--since", metavar="1h", help="only those that ended within this time: s, m, h or d")
        parser.add_argument("--dry-run", action="store_true", help="show what would happen")
        parser.add_argument("--yes", action="store_true", help="also those that may already have acted on the site")
        parser.add_argument("--reason", default="", help="why, for the log")
        parser.add_argument("--json", action="store_true", help="print the outcome as JSON")

    def act(self, actor: User, **options: Any) -> None:
        flags = {"confirmed": options["yes"], "dry_run": options["dry_run"], "reason": options["reason"]}
        output = self.stderr if options["json"] else self.stdout
        results = []
        for result in manual_retry.retry_each(actor, self._select_job_ids(actor, options), **flags):
            output.write(_format_result(result), style_func=str)
            results.append(result)
        if not results:
            output.write("No failed or expired job matches that has not been run again.", style_func=str)
        if options["json"]:
            self.stdout.write(json.dumps({"results": [_serialize_result(result) for result in results]}, default=str))
        if refused := sum(result.refusal is not None for result in results):
            raise Refusal(f"Refused: {refused} of {len(results)}.")

    def _select_job_ids(self, actor: User, options: dict[str, Any]) -> list[UUID]:
        if options["ids"] and all(options[name] is None for name in ("class", "code", "since")):
            return list(options["ids"])
        if options["ids"] or options["class"] is None:
            raise Invalid("Give the ids of jobs, or --class with its --code and --since.")
        workload_class = get_by_name(WorkloadClass.objects.all(), options["class"], "--class")
        since = None if options["since"] is None else manual_retry.parse_duration(options["since"], "--since")
        jobs = manual_retry.get_retryable_jobs(actor, workload_class, options["code"], since)
        return list(jobs.values_list("pk", flat=True))
