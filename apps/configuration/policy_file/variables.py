"""`${VARIABLE}` in a policy file."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from apps.core.errors import FieldPath

_PLACEHOLDER = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_][A-Za-z0-9_]*)\})?")


def is_in_job(place: FieldPath) -> bool:
    return place[2:3] in (("representative",), ("job",))


def _is_code(place: FieldPath) -> bool:
    """A job's scripts and HTML, where `${...}` is JavaScript's."""
    return is_in_job(place) and place[-1] in ("script", "html", "header_template", "footer_template")


def _would_be_exported(place: FieldPath, before: str) -> bool:
    """Variables are how secrets get into a file, and of a job's values export masks only the headers."""
    is_address = place[-1] == "url" and not re.search("[?#]", before)
    return is_in_job(place) and place[3:4] != ("headers",) and not is_address


def substitute(text: str, place: FieldPath, environment: Mapping[str, str]) -> str:
    is_proxy = place[2:] == ("proxy",) and "://" in text
    login = range(text.index("://"), text.rfind("@")) if is_proxy else range(0)
    if place[2:] == ("webhook",) and (authority := re.match("[^/]*//[^/?#]*@", text)):
        login = range(text.index("//"), authority.end())

    def value(mark: re.Match[str]) -> str:
        if mark[0] == "$${":
            return "${"
        if not (name := mark["name"]):
            raise ValueError("`${` begins a variable, such as ${PROXY_PASSWORD}. For the text itself, write `$${`.")
        if _would_be_exported(place, text[: mark.start()]):
            raise ValueError(
                "Here the value would be exported as plain text. In a job, a variable may stand in a header or in "
                "an address before its `?`. For a password, use an identity's secret."
            )
        # An empty one is most often a secret that the pipeline was not given.
        if not (found := environment.get(name)):
            raise ValueError(f"The environment variable {name} is {'not set' if found is None else 'empty'}.")
        if re.search("[\ud800-\udfff]", found):
            raise ValueError(f"The environment variable {name} is not UTF-8 text.")
        return quote(found, safe="") if mark.start() in login else found

    return text if _is_code(place) else _PLACEHOLDER.sub(value, text)


def escape(text: str, place: FieldPath) -> str:
    return text if _is_code(place) else text.replace("${", "$${")
