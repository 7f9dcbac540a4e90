"""Ranks a step's selectors by how reliably they find the recorded element."""

import re
from typing import Literal, NamedTuple

from apps.browser.recorder.aria_selectors import is_aria, parse_name_and_role

SelectorKind = Literal["name", "text", "attribute", "position"]
"""What a selector identifies its element by: accessible name, text, an id or other attribute, or position."""

_TEXT = "text/"
_TAIL_CHARACTERS = 300
_CSS_ATTRIBUTE = re.compile(r"""(#(\\[0-9a-f]+ |\\.|[\w-])+|\[(?!type\b|role\b|class\b)[\w-]+=[^]]+\])(\.[\w-]+)*$""")
_XPATH_ATTRIBUTE = re.compile(r"\[@[\w-]+=[^]]+\]$")


class SelectorCandidate(NamedTuple):
    chain: list[str]
    alternative: int
    kind: SelectorKind


def list_as_recorded(chains: list[list[str]]) -> list[SelectorCandidate]:
    return [SelectorCandidate(chain, index, "attribute") for index, chain in enumerate(chains)]


def rank_for_action(chains: list[list[str]]) -> list[SelectorCandidate]:
    """List the candidates for an action. An element whose whole text is the recorded one beats one that contains it."""
    candidates = []
    for index, chain in enumerate(chains):
        *outer, part = chain
        if part.startswith(_TEXT):
            candidates.append(SelectorCandidate([*outer, f"whole/{part.removeprefix(_TEXT)}"], index, "text"))
        candidates.append(SelectorCandidate(chain, index, _classify(chain)))
    return candidates


def _classify(chain: list[str]) -> SelectorKind:
    if chain[-1].startswith(_TEXT):
        return "text"
    if any(is_aria(part) and parse_name_and_role(part)[0] for part in chain):
        return "name"
    if is_aria(chain[-1]):
        return "position"
    pattern = _XPATH_ATTRIBUTE if chain[-1].startswith("xpath/") else _CSS_ATTRIBUTE
    return "attribute" if pattern.search(chain[-1][-_TAIL_CHARACTERS:]) else "position"
