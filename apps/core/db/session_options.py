"""Parse libpq's `options` connection parameter, so that its settings can be applied after connecting.

PgBouncer refuses a connection that sends `options` at startup, or drops the parameter if it is told to ignore it.
"""

import re
from typing import NamedTuple

# PostgreSQL splits the text at whitespace, and a backslash escapes the next character.
_WORD = r"(?:\\.|[^\s\\])+"
_ARGUMENT = re.compile(rf"(?:-c\s*|--)(?P<name>[\w.$-]+)=(?P<value>{_WORD})?|(?P<other>{_WORD})", re.DOTALL)


class SessionOptions(NamedTuple):
    settings: dict[str, str]
    """From `-c name=value` and `--name=value`. Of two values for one name, the later wins."""
    startup: str
    """Everything else, such as the `endpoint=ID` by which a provider's proxy routes. It is still sent at startup."""

    @classmethod
    def parse(cls, options: str) -> "SessionOptions":
        settings, others = {}, []
        for argument in _ARGUMENT.finditer(options):
            if argument["other"]:
                others.append(argument["other"])
            else:
                name = argument["name"].replace("-", "_").lower()
                settings[name] = re.sub(r"\\(.)", r"\1", argument["value"] or "", flags=re.DOTALL)
        return cls(settings, " ".join(others))
