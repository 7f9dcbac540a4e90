"""Ranks a step's selectors by how reliably they find the recorded element."""

import re
from typing import Literal, NamedTuple

from apps.browser.recorder import aria_selectors

MIN_TRUNCATED_LENGTH = 12
"""Recorder saves a text of up to this length whole. It may cut a longer one at any word boundary after that."""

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
    return [SelectorCandidate(chain, index, "mark") for index, chain in enumerate(chains)]


def rank_for_action(chains: list[list[str]]) -> list[SelectorCandidate]:
    """List the candidates for an action. A text must match in full, or last as a prefix if it may be truncated."""
    names = {
        aria_selectors.parse_name_and_role(part)[0].strip()
        for chain in chains
        for part in chain
        if part.startswith(aria_selectors.PREFIX)
    }
    candidates, last = [], []
    for index, chain in enumerate(chains):
        *outer, part = chain
        if not part.startswith(_TEXT):
            candidates.append(SelectorCandidate(chain, index, _classify(chain)))
            continue
        text = part.removeprefix(_TEXT)
        candidates.append(SelectorCandidate([*outer, f"whole/{text}"], index, "text"))
        if len(text) >= MIN_TRUNCATED_LENGTH and text.strip() not in names:
            last.append(SelectorCandidate([*outer, f"start/{text}"], index, "text"))
    return candidates + last


def _classify(chain: list[str]) -> SelectorKind:
    if any(part.startswith(aria_selectors.PREFIX) and aria_selectors.parse_name_and_role(part)[0] for part in chain):
        return "name"
    if chain[-1].startswith(aria_selectors.PREFIX):
        return "position"
    mark = _XPATH_MARK if chain[-1].startswith("xpath/") else _CSS_MARK
    return "mark" if mark.search(chain[-1][-_MARK_CHARACTERS:]) else "position"
