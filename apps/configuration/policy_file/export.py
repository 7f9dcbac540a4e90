"""Export policy as a YAML file. Applying that file changes nothing."""

import io
import re
import sys
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from apps.configuration.entries.changes import PolicyEdit
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.configuration.policy_file import variables
from apps.core.errors import FieldPath

_PLAIN_SCALAR = re.compile(r"[^\W\d][\w.-]*")
_BLOCK_SCALAR = re.compile(r"[!-~][ -~]*(\n+[ -~]*[!-~])+\n?")


@transaction.atomic
def get_policy(actor: User) -> dict[str, list[dict[str, Any]]]:
    """Return a consistent snapshot of the entries that the user may see."""
    actor = PolicyEdit(actor).actor
    return {key: [kind.to_entry_for(actor, row) for row in kind.get_queryset()] for key, kind in ENTRY_KINDS.items()}


def to_yaml(data: dict[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = sys.maxsize
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(type(None), lambda to, _: to.represent_scalar("tag:yaml.org,2002:null", "null"))
    yaml.dump(_apply_style(data, ()), text)
    return text.getvalue()


def _apply_style(value: Any, place: FieldPath) -> Any:
    styled: CommentedMap | CommentedSeq
    if isinstance(value, dict):
        styled = CommentedMap((_quote_if_needed(key), _apply_style(item, (*place, key))) for key, item in value.items())
        children = list(styled.values())
    elif isinstance(value, list):
        styled = children = CommentedSeq(_apply_style(inner, (*place, index)) for index, inner in enumerate(value))
    elif isinstance(value, str):
        text = variables.escape(value, place)
        return LiteralScalarString(text) if _BLOCK_SCALAR.fullmatch(text) else _quote_if_needed(text)
    else:
        return int(value) if isinstance(value, float) and value.is_integer() else value
    if len(place) > 2 and not any(isinstance(inner, dict | list | LiteralScalarString) for inner in children):
        styled.fa.set_flow_style()
    return styled


def _quote_if_needed(text: str) -> str:
    return text if _PLAIN_SCALAR.fullmatch(text) else DoubleQuotedScalarString(text)
