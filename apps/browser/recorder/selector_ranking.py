"""How far each of a step's selectors can be trusted to find the element that was recorded."""

import re
from typing import Literal, NamedTuple

from apps.browser.recorder import aria_selectors

MIN_TRUNCATED_LENGTH = 12
"""Recorder saves a text of up to this length whole. It may cut a longer one after any word from here on."""

SelectorKind = Literal["name", "text", "mark", "position"]

_TEXT = "text/"
_MARK_CHARACTERS = 300
_CSS_MARK = re.compile(r"""(#(\\[0-9a-f]+ |\\.|[\w-])+|\[(?!type\b|role\b|class\b)[\w-]+=[^]]+\])(\.[\w-]+)*$""")
_XPATH_MARK = re.compile(r"\[@[\w-]+=[^]]+\]$")


class SelectorCandidate(NamedTuple):
    chain: list[str]
    alternative: int
    kind: SelectorKind


def list_as_recorded(chains: list[list[str]]) -> list[SelectorCandidate]:
    return [SelectorCandidate(chain, at, "mark") for at, chain in enumerate(chains)]


def rank_for_action(chains: list[list[str]]) -> list[SelectorCandidate]:
    """A text must be the element's whole text. One that may have been shortened is tried last as its start."""
    names = {
        aria_selectors.parse_name_and_role(part)[0].strip()
        for it in chains
        for part in it
        if part.startswith(aria_selectors.PREFIX)
    }
    ways, last = [], []
    for at, chain in enumerate(chains):
        *outer, part = chain
        if not part.startswith(_TEXT):
            ways.append(SelectorCandidate(chain, at, _classify(chain)))
            continue
        text = part.removeprefix(_TEXT)
        ways.append(SelectorCandidate([*outer, f"whole/{text}"], at, "text"))
        if len(text) >= MIN_TRUNCATED_LENGTH and text.strip() not in names:
            last.append(SelectorCandidate([*outer, f"start/{text}"], at, "text"))
    return ways + last


def _classify(chain: list[str]) -> SelectorKind:
    if any(part.startswith(aria_selectors.PREFIX) and aria_selectors.parse_name_and_role(part)[0] for part in chain):
        return "name"
    if chain[-1].startswith(aria_selectors.PREFIX):
        return "position"
    mark = _XPATH_MARK if chain[-1].startswith("xpath/") else _CSS_MARK
    return "mark" if mark.search(chain[-1][-_MARK_CHARACTERS:]) else "position"
