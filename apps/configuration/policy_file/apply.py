"""Apply a policy file in one transaction: either all of its entries are saved, or none."""

import difflib
from collections.abc import Iterator
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction

from apps.configuration.entries import changes
from apps.configuration.entries.base import EntryKind
from apps.configuration.entries.changes import EntryChange, PolicyEdit, collect_refusal, merge_refusals
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.configuration.policy_file.parser import PolicyFile
from apps.core.errors import ErrorDetail, FieldPath, Invalid, Refusal


@transaction.atomic
def apply_policy(
    actor: User, file: PolicyFile, *, dry_run: bool = False, confirmed: bool = False, reason: str = ""
) -> list[EntryChange]:
    """Save every entry, and return a change for each. The paths of faults and risks start at the top of the file."""
    edit = PolicyEdit(actor, reason)
    refusals: list[Refusal] = []
    saved: list[tuple[EntryKind[Any], FieldPath, EntryChange]] = []
    for kind, place, data in list(_iter_entries(file.data, refusals)):
        saved_before = len(saved)
        with collect_refusal(refusals, *place), transaction.atomic():
            saved.append((kind, place, kind.save_row(edit, data)))
        if len(saved) == saved_before:
            edit.refused.add((kind.model, kind.get_entry_name(data)))
    for kind, place, change in saved:
        with collect_refusal(refusals, *place), transaction.atomic():
            kind.log_and_link(edit, change)
    for kind, place, change in saved:
        with collect_refusal(refusals, *place), transaction.atomic():
            kind.apply_access_changes(edit, change)
        change.risks = [ErrorDetail((*place, *risk.place), risk.message) for risk in change.risks]

    if refusals or file.faults:
        raise _merge_in_file_order(file, refusals)
    entry_changes = [change for _, _, change in saved]
    if dry_run:
        transaction.set_rollback(True)
    elif not confirmed:
        changes.require_confirmation(entry_changes, "Add --yes to confirm it.")
    return entry_changes


def _iter_entries(data: Any, refusals: list[Refusal]) -> Iterator[tuple[EntryKind[Any], FieldPath, Any]]:
    keys = ", ".join(ENTRY_KINDS)
    if not isinstance(data, dict):
        prefix = "The file is empty. " if data is None else ""
        raise Invalid(f"{prefix}A policy file has lists under the keys: {keys}.")
    for key in [key for key in data if key not in ENTRY_KINDS]:
        close = difflib.get_close_matches(key[:100].lower(), ENTRY_KINDS, 1, 0.7)
        refusals.append(Invalid(f"Unknown key. {f'Did you mean `{close[0]}`?' if close else f'Use: {keys}.'}", key))
    for key, kind in ENTRY_KINDS.items():
        if not isinstance(entries := data.get(key), list | None):
            refusals.append(Invalid("Must be a list of entries, each beginning with `- name:`.", key))
            continue
        first_index: dict[str, int] = {}
        for index, entry in enumerate(entries or []):
            if (name := kind.get_entry_name(entry)) and first_index.setdefault(name, index) != index:
                refusals.append(Invalid(f"{key}[{first_index[name]}] has this name too.", key, index, "name"))
            else:
                yield kind, (key, index), entry


def _merge_in_file_order(file: PolicyFile, refusals: list[Refusal]) -> Refusal:
    merged = merge_refusals([*refusals, Invalid.of(file.faults)] if file.faults else refusals)
    # For a value whose variable is missing, report only that: its other faults follow from it.
    unresolved = {fault.place for fault in file.faults}
    faults = [*file.faults, *(fault for fault in merged.faults if fault.place not in unresolved)]
    merged.faults = sorted(faults, key=lambda fault: file.position(fault.place))
    return merged
