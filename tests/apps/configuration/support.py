"""Helpers that apply policy files and save entries."""

import textwrap

import pytest

from apps.configuration.entries.registry import ENTRY_KINDS
from apps.configuration.policy_file import apply as policy_apply
from apps.configuration.policy_file.parser import PolicyFile
from apps.core.errors import Refusal
from apps.core.models import Event
from tests.support.entries import save_entry


def read(text, **environment):
    return PolicyFile("p.yaml", text if isinstance(text, bytes) else textwrap.dedent(text).encode(), environment)


def apply(actor, text, environment=None, **options):
    return policy_apply.apply_policy(actor, read(text, **environment or {}), **options)


def faults(actor, text, expected=Refusal, environment=None):
    """Apply the file, assert that it is refused and logs no event, and return the formatted faults."""
    document, logged = read(text, **environment or {}), Event.objects.count()
    with pytest.raises(expected) as refused:
        policy_apply.apply_policy(actor, document)
    assert Event.objects.count() == logged
    return [document.format_fault(fault) for fault in refused.value.faults]


def save(actor, key, name, confirmed=False, **fields):
    return save_entry(key, actor, {"name": name, **fields}, confirmed=confirmed)


def get_entry(key, name):
    [row] = [row for row in ENTRY_KINDS[key].get_queryset() if str(row) == name]
    return ENTRY_KINDS[key].to_entry(row)


def refusal(expected, *args, **fields):
    with pytest.raises(expected) as refused:
        save(*args, **fields)
    return str(refused.value)
