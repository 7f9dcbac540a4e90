"""Applying a policy file: all of it, or none."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction

from apps.configuration.document import Document
from apps.configuration.editing import Change, Edit, NamesRefusedEntry, together, unconfirmed, within
from apps.configuration.kinds import KINDS, Kind
from apps.core.errors import Fault, Invalid, Place, Refusal


@transaction.atomic
def apply(
    actor: User, document: Document, *, dry_run: bool = False, confirmed: bool = False, reason: str = ""
) -> list[Change]:
    """Gives a change for each entry. The places of faults and risks begin at the top of the file."""
    edit = Edit(actor, reason)
    refusals: list[Refusal] = []
    begun: list[tuple[Kind[Any], Place, Change]] = []
    for kind, place, data in list(_entries(document.data, refusals)):
        done = len(begun)
        with _trying(place, refusals):
            begun.append((kind, place, kind.begin(edit, data)))
        if len(begun) == done:
            edit.refused.add((kind.model, kind.name_in(data)))
    for kind, place, change in begun:
        with _trying(place, refusals):
            kind.finish(edit, change)
    for kind, place, change in begun:
        with _trying(place, refusals):
            kind.decide(edit, change)
        change.risks = [Fault((*place, *risk.place), risk.message) for risk in change.risks]

    if refusals or document.faults:
        raise _in_order(document, refusals)
    changes = [change for _, _, change in begun]
    if dry_run:
        transaction.set_rollback(True)
    elif not confirmed and (risks := [risk for change in changes for risk in change.risks]):
        raise unconfirmed(risks, "Add --yes to confirm it.")
    return changes


@contextmanager
def _trying(place: Place, refusals: list[Refusal]) -> Iterator[None]:
    try:
        with transaction.atomic():
            yield
    except Refusal as refusal:
        refusals.append(within(place, refusal))
    except NamesRefusedEntry:
        pass


def _entries(data: Any, refusals: list[Refusal]) -> Iterator[tuple[Kind[Any], Place, Any]]:
    keys = ", ".join(KINDS)
    if not isinstance(data, dict):
        raise Invalid(f"{'The file is empty. ' * (data is None)}A policy file has lists under the keys: {keys}.")
    for key in [key for key in data if key not in KINDS]:
        close = difflib.get_close_matches(key[:100].lower(), KINDS, 1, 0.7)
        refusals.append(Invalid(f"Unknown key. {f'Did you mean `{close[0]}`?' if close else f'Use: {keys}.'}", key))
    for key, kind in KINDS.items():
        if not isinstance(entries := data.get(key), list | None):
            refusals.append(Invalid("Must be a list of entries, each beginning with `- name:`.", key))
            continue
        firsts: dict[str, int] = {}
        for at, entry in enumerate(entries or []):
            if (name := kind.name_in(entry)) and firsts.setdefault(name, at) != at:
                refusals.append(Invalid(f"{key}[{firsts[name]}] has this name too.", key, at, "name"))
            else:
                yield kind, (key, at), entry


def _in_order(document: Document, refusals: list[Refusal]) -> Refusal:
    whole = together([*refusals, Invalid.of(document.faults)] if document.faults else refusals)
    # A value whose variable is missing has nothing else wrong with it yet.
    unread = {fault.place for fault in document.faults}
    faults = [*document.faults, *(fault for fault in whole.faults if fault.place not in unread)]
    whole.faults = sorted(faults, key=lambda fault: document.position(fault.place))
    return whole
