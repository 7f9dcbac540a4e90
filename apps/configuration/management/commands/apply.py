import json
import os
from collections.abc import Iterator
from typing import Any

from django.contrib.auth.models import User
from django.core.management.base import CommandParser

from apps.configuration.entries.changes import EntryChange
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.configuration.policy_file.apply import apply_policy
from apps.configuration.policy_file.parser import MAX_FILE_BYTES, PolicyFile
from apps.core.errors import ErrorDetail, Refusal
from apps.core.management import input_files
from apps.core.management.base import ActingCommand
from apps.policies import audit


class Command(ActingCommand):
    help = "Create or update policy from a YAML file. All of it is applied, or none."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("file", metavar="FILE", help="or - for standard input")
        parser.add_argument("--dry-run", action="store_true", help="show the difference, and change nothing")
        parser.add_argument("--yes", action="store_true", help="confirm less isolation, or a revoked approval's return")
        parser.add_argument("--reason", default="", help="why, for the log")
        parser.add_argument("--json", action="store_true", help="print the changes, or the faults, as JSON")

    def act(self, actor: User, **options: Any) -> None:
        path, dry_run, file = options["file"], options["dry_run"], None
        try:
            reason = audit.clean_reason(options["reason"])
            file = PolicyFile("<stdin>" if path == "-" else path, input_files.read(path, MAX_FILE_BYTES), os.environ)
            changes = apply_policy(actor, file, dry_run=dry_run, confirmed=options["yes"], reason=reason)
        except Refusal as refusal:
            if options["json"]:
                errors = [_fault_as_json(fault, file) for fault in refusal.faults]
                self.stdout.write(json.dumps({"applied": False, "code": refusal.code, "errors": errors}))
            lines = map(file.format_fault if file else str, refusal.faults)
            raise type(refusal)("\n".join(["Nothing was applied.", *lines])) from None
        if options["json"]:
            entries = [_entry_as_json(change, file) for change in changes]
            self.stdout.write(json.dumps({"applied": not dry_run, "entries": entries}))
            return
        for change in changes:
            for line in _format_change(change, confirmed=options["yes"]):
                self.stdout.write(line)
        actions = list(map(_get_action, changes))
        counts = ", ".join(f"{actions.count(action)} {action}" for action in ("created", "changed", "unchanged"))
        self.stdout.write(f"Dry run, nothing was applied: {counts}." if dry_run else f"Applied: {counts}.")


def _get_action(change: EntryChange) -> str:
    return "created" if change.is_new else "changed" if change.fields or change.effects else "unchanged"


def _format_change(change: EntryChange, *, confirmed: bool) -> Iterator[str]:
    sign = {"created": "+", "changed": "~", "unchanged": "="}[_get_action(change)]
    if sign != "=" or change.notes:
        yield f"{sign} {ENTRY_KINDS[change.key].model._meta.verbose_name} {change.name}"
    for path, values in change.fields.items():
        before, after = (json.dumps(values[end], ensure_ascii=False).removesuffix(".0") for end in ("from", "to"))
        if not change.is_new:
            yield f"    {path}: {before} -> {after}"
        elif path in change.provided:
            yield f"    {path}: {after}"
    yield from (f"    {line}" for line in [*change.effects, *change.notes])
    yield from (f"    {'Confirmed' if confirmed else 'Needs --yes'}: {risk.message}" for risk in change.risks)


def _fault_as_json(fault: ErrorDetail, file: PolicyFile | None) -> dict[str, Any]:
    line, column = file.position(fault.place) if file else (None, None)
    return {"field": fault.field, "line": line, "column": column, "message": fault.message}


def _entry_as_json(change: EntryChange, file: PolicyFile) -> dict[str, Any]:
    return {
        "kind": change.key,
        "name": change.name,
        "action": _get_action(change),
        "changes": change.fields,
        "effects": change.effects,
        "notes": change.notes,
        "needs_confirmation": [_fault_as_json(risk, file) for risk in change.risks],
    }
