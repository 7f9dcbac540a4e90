"""`${VARIABLE}` in a policy file."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from apps.core.errors import Place

_MARK = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_][A-Za-z0-9_]*)\})?")


def _is_code(place: Place) -> bool:
    """A job's scripts and HTML, where `${...}` is JavaScript's."""
    return place[2:3] == ("representative",) and place[-1] in ("script", "html", "header_template", "footer_template")


def substitute(text: str, place: Place, environment: Mapping[str, str]) -> str:
    is_proxy = place[2:] == ("proxy",) and "://" in text
    login = range(text.index("://"), text.rfind("@")) if is_proxy else range(0)

    def value(mark: re.Match[str]) -> str:
        if mark[0] == "$${":
            return "${"
        if not (name := mark["name"]):
            raise ValueError("`${` begins a variable, such as ${PROXY_PASSWORD}. For the text itself, write `$${`.")
        # An empty one is most often a secret that the pipeline was not given.
        if not (found := environment.get(name)):
            raise ValueError(f"The environment variable {name} is {'not set' if found is None else 'empty'}.")
        if re.search("[\ud800-\udfff]", found):
            raise ValueError(f"The environment variable {name} is not UTF-8 text.")
        return quote(found, safe="") if mark.start() in login else found

    return text if _is_code(place) else _MARK.sub(value, text)


def escape(text: str, place: Place) -> str:
    return text if _is_code(place) else text.replace("${", "$${")
