"""Substitute and escape `${VARIABLE}` in a policy file."""

import re
from collections.abc import Mapping
from urllib.parse import quote

from apps.core.errors import FieldPath

_PLACEHOLDER = re.compile(r"\$\$\{|\$\{(?:(?P<name>[A-Za-z_][A-Za-z0-9_]*)\})?")


def is_in_job(place: FieldPath) -> bool:
    return place[2:3] in (("representative",), ("job",))


def _is_code(place: FieldPath) -> bool:
    """Return whether the value is a job's script or HTML, where `${...}` belongs to JavaScript."""
    return is_in_job(place) and place[-1] in ("script", "html", "header_template", "footer_template")


def _would_be_exported(place: FieldPath, before: str) -> bool:
    """Return whether export would print the value. Of a job, it masks only the headers and the password."""
    is_address = (place[-1] == "url" or place[3:4] == ("origins",)) and not re.search("[?#]", before)
    is_masked = place[3:4] == ("headers",) or place[3:] == ("auth", "password")
    return is_in_job(place) and not is_masked and not is_address


def substitute(text: str, place: FieldPath, environment: Mapping[str, str]) -> str:
    is_proxy = place[2:] == ("proxy",) and "://" in text
    credentials_span = range(text.index("://"), text.rfind("@")) if is_proxy else range(0)
    if place[2:] == ("webhook",) and (authority := re.match("[^/]*//[^/?#]*@", text)):
        credentials_span = range(text.index("//"), authority.end())

    def value(match: re.Match[str]) -> str:
        if match[0] == "$${":
            return "${"
        if not (name := match["name"]):
            raise ValueError("`${` begins a variable, such as ${PROXY_PASSWORD}. For the text itself, write `$${`.")
        if _would_be_exported(place, text[: match.start()]):
            raise ValueError(
                "Here the value would be exported as plain text. In a job, a variable may stand in a header, in "
                "`auth.password`, or in an address before its `?`. For a password to type, use an identity's secret."
            )
        # An empty variable is usually a secret that the pipeline was not given.
        if not (variable := environment.get(name)):
            raise ValueError(f"The environment variable {name} is {'not set' if variable is None else 'empty'}.")
        if re.search("[\ud800-\udfff]", variable):
            raise ValueError(f"The environment variable {name} is not UTF-8 text.")
        return quote(variable, safe="") if match.start() in credentials_span else variable

    return text if _is_code(place) else _PLACEHOLDER.sub(value, text)


def escape(text: str, place: FieldPath) -> str:
    return text if _is_code(place) else text.replace("${", "$${")
