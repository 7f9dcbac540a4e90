import textwrap

import pytest

from apps.configuration import applying
from apps.configuration.document import Document
from apps.configuration.kinds import KINDS
from apps.core.errors import Refusal
from apps.core.models import Event


def read(text, **environment):
    return Document("p.yaml", text if isinstance(text, bytes) else textwrap.dedent(text).encode(), environment)


def apply(actor, text, environment=None, **options):
    return applying.apply(actor, read(text, **environment or {}), **options)


def faults(actor, text, expected=Refusal, environment=None):
    """The lines of the refusal. Nothing may have been logged."""
    document, logged = read(text, **environment or {}), Event.objects.count()
    with pytest.raises(expected) as refused:
        applying.apply(actor, document)
    assert Event.objects.count() == logged
    return [document.locate(fault) for fault in refused.value.faults]


def save(actor, key, name, confirmed=False, **fields):
    return KINDS[key].save(actor, {"name": name, **fields}, confirmed=confirmed)


def shown(key, name):
    [row] = [row for row in KINDS[key].rows() if str(row) == name]
    return KINDS[key].describe(row)


def refusal(expected, *args, **fields):
    with pytest.raises(expected) as refused:
        save(*args, **fields)
    return str(refused.value)
