"""Policy as a file that applies without changing anything."""

import io
import re
import sys
from typing import Any

from django.contrib.auth.models import User
from django.db import transaction
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from apps.configuration import variables
from apps.configuration.editing import Edit
from apps.configuration.kinds import KINDS
from apps.core.errors import Place

_PLAIN = re.compile(r"[^\W\d][\w.-]*")
_BLOCK = re.compile(r"[!-~][ -~]*(\n+[ -~]*[!-~])+\n?")


@transaction.atomic
def policy(actor: User) -> dict[str, list[dict[str, Any]]]:
    """What the user may see, as of one moment."""
    actor = Edit(actor).actor
    return {key: [kind.describe_for(actor, row) for row in kind.rows()] for key, kind in KINDS.items()}


def as_yaml(data: dict[str, Any]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.width = sys.maxsize
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.representer.add_representer(type(None), lambda to, _: to.represent_scalar("tag:yaml.org,2002:null", "null"))
    yaml.dump(_styled(data, ()), text)
    return text.getvalue()


def _styled(value: Any, place: Place) -> Any:
    styled: CommentedMap | CommentedSeq
    if isinstance(value, dict):
        styled = CommentedMap((_quoted(key), _styled(inner, (*place, key))) for key, inner in value.items())
        inners = list(styled.values())
    elif isinstance(value, list):
        styled = inners = CommentedSeq(_styled(inner, (*place, at)) for at, inner in enumerate(value))
    elif isinstance(value, str):
        text = variables.escape(value, place)
        return LiteralScalarString(text) if _BLOCK.fullmatch(text) else _quoted(text)
    else:
        return int(value) if isinstance(value, float) and value.is_integer() else value
    if len(place) > 2 and not any(isinstance(inner, dict | list | LiteralScalarString) for inner in inners):
        styled.fa.set_flow_style()
    return styled


def _quoted(text: str) -> str:
    return text if _PLAIN.fullmatch(text) else DoubleQuotedScalarString(text)
