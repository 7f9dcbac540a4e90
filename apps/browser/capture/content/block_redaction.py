"""Hides secrets in a page's blocks, before a converter can escape them or split them with markup."""

import array
import bisect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator

from apps.browser.capture.content.blocks import IMAGE, LINK, TEXT, Block, Span, iter_span_lists
from apps.jobspec.redaction import PLACEHOLDER, Redactor

_INVISIBLE = re.compile(r"[\u200b-\u200f\u2060\ufeff]")
# A search holds the global interpreter lock, so a long text is searched in overlapping parts.
_PART_LENGTH, _OVERLAP_LENGTH = 200_000, 50_000

Match = tuple[int, int, int, bool]
"""A span's index, the start and the end of a secret's part in its text, and whether the secret starts there."""


def redact_blocks(blocks: list[Block], redact: Redactor) -> bool:
    """Replace each secret in the blocks with a placeholder. Return true if there was one."""
    span_lists = list(iter_span_lists(blocks))
    spans = [span for span_list in span_lists for span in span_list]
    has_secret = _redact_across_spans(spans, redact.without_whitespace())
    for span_list in span_lists:
        # A short secret must be a whole word, which it may be in its paragraph or only in its own element.
        if len(span_list) > 1:
            texts = [span[TEXT] for span in span_list]
            has_secret |= _replace(span_list, _split_matches(texts, _find("".join(texts), redact)))
    for span in spans:
        if found := _find(span[TEXT], redact):
            has_secret |= _replace([span], _split_matches([span[TEXT]], found))
        for url in (LINK, IMAGE):
            if span[url] and (redacted := redact(span[url])) != span[url]:
                span[url], has_secret = redacted, True
    return has_secret


def _redact_across_spans(spans: list[Span], redact: Redactor) -> bool:
    """Hide the long secrets, whatever white space, line breaks or elements the page has put in them."""
    texts = [_remove_blanks(span[TEXT]) for span in spans]
    matches = list(_split_matches(texts, _find("".join(texts), redact)))
    positions = {index: _list_positions(spans[index][TEXT]) for index in {match[0] for match in matches}}
    return _replace(
        spans,
        (
            (index, positions[index][start], positions[index][end - 1] + 1, first)
            for index, start, end, first in matches
        ),
    )


def _find(text: str, redact: Redactor) -> list[tuple[int, int]]:
    if len(text) <= _PART_LENGTH:
        return redact.find_spans(text)
    found = []
    for offset in range(0, len(text), _PART_LENGTH):
        part = text[offset : offset + _PART_LENGTH + _OVERLAP_LENGTH]
        found += [(offset + start, offset + end) for start, end in redact.find_spans(part) if start < _PART_LENGTH]
    return found


def _remove_blanks(text: str) -> str:
    return "".join(_INVISIBLE.sub("", text).split())


def _list_positions(text: str) -> array.array:
    """Return the position of each character that is not blank."""
    return array.array("L", (position for position, character in enumerate(text) if _remove_blanks(character)))


def _split_matches(texts: list[str], found: list[tuple[int, int]]) -> Iterator[Match]:
    """Split ranges of the joined texts at the ends of the texts."""
    starts = list(itertools.accumulate(map(len, texts), initial=0)) if found else []
    for start, end in found:
        first = bisect.bisect_right(starts, start) - 1
        for index in range(first, bisect.bisect_left(starts, end)):
            if texts[index]:
                yield index, max(0, start - starts[index]), min(len(texts[index]), end - starts[index]), index == first


def _replace(spans: list[Span], matches: Iterator[Match]) -> bool:
    by_span = defaultdict(list)
    for index, *match in matches:
        by_span[index].append(match)
    for index, ranges in by_span.items():
        text, kept, position = spans[index][TEXT], [], 0
        for start, end, is_first in sorted(ranges):
            kept += [text[position:start], PLACEHOLDER if is_first else ""]
            position = max(position, end)
        spans[index][TEXT] = "".join(kept) + text[position:]
    return bool(by_span)
