"""Compare what a PDF has besides its pages: its tags, language, outline and metadata."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pypdf import PdfReader

from apps.rollouts.output_diff.variation import AspectResult, compare_by_count, find_outliers

_MAX_TAGS = 2000
_MAX_BOOKMARKS = 2000
_MAX_VISITS = 20_000
# The other tags only group these, and a release may add or drop them without a reader noticing.
_MEANINGFUL_TAGS = re.compile(r"/(H[1-6]?|P|L|LI|Table|TR|TH|TD|Link|Figure)")
# Not the producer or the dates, which differ in every release or run.
_METADATA_KEYS = ("/Title", "/Author", "/Subject", "/Keywords")


@dataclass(frozen=True)
class PdfStructure:
    tags: Counter[str]
    """The number of tags of each kind, and of those that have alternative text. Empty for an untagged PDF."""
    language: str
    outline: tuple[tuple[int, str], ...]
    """The level and the title of each bookmark."""
    metadata: dict[str, str]


def read_structure(reader: PdfReader) -> PdfStructure:
    catalog: Any = reader.root_object
    info: Any = reader.metadata or {}
    return PdfStructure(
        _count_tags(catalog["/StructTreeRoot"]) if "/StructTreeRoot" in catalog else Counter(),
        _get_text(catalog, "/Lang").lower(),
        tuple(_iter_bookmarks(catalog["/Outlines"])) if "/Outlines" in catalog else (),
        {key: _get_text(info, key) for key in _METADATA_KEYS},
    )


def _get_text(dictionary: Any, key: str) -> str:
    return str(dictionary[key]) if key in dictionary else ""


def _count_tags(root: Any) -> Counter[str]:
    tags, pending = Counter(["root"]), [root]
    for _ in range(_MAX_VISITS):
        if not pending or tags.total() >= _MAX_TAGS:
            break
        node = pending.pop().get_object()
        if isinstance(node, list):
            pending += reversed(node)
        elif isinstance(node, dict):
            if _MEANINGFUL_TAGS.fullmatch(kind := _get_text(node, "/S")):
                tags.update([kind, "/Alt"] if _get_text(node, "/Alt") else [kind])
            pending += [node["/K"]] if "/K" in node else []
    return tags


def _iter_bookmarks(root: Any) -> Iterator[tuple[int, str]]:
    pending = [(0, root)]
    for _ in range(_MAX_BOOKMARKS):
        if not pending:
            break
        level, item = pending.pop()
        if level:
            yield level, _get_text(item, "/Title")
        pending += [(level + (key == "/First"), item[key]) for key in ("/Next", "/First") if key in item]


def compare_structures(
    baseline: Sequence[PdfStructure], candidate: Sequence[PdfStructure], has_varying_text: bool
) -> list[AspectResult]:
    """Compare the aspects that the PDFs have. Tags or an outline that only the candidate has are no fault."""
    pdfs, results = (*baseline, *candidate), []
    if any(pdf.tags for pdf in baseline):
        changed = _find_changed_tags(baseline, candidate, has_varying_text)
        results.append(compare_by_count("tags", changed, "Tags are lost or changed"))
    if any(pdf.language for pdf in baseline):
        changed = [_has_changed([old.language for old in baseline], pdf.language) for pdf in candidate]
        results.append(compare_by_count("language", changed, "The language is lost or changed"))
    if any(pdf.outline for pdf in baseline):
        constant = set(baseline[0].outline).intersection(*(pdf.outline for pdf in baseline))
        outlines = [pdf.outline for pdf in baseline]
        changed = [_has_changed(outlines, pdf.outline) or not constant <= set(pdf.outline) for pdf in candidate]
        results.append(compare_by_count("outline", changed, "Bookmarks are lost or changed"))
    if keys := [key for key in _METADATA_KEYS if any(pdf.metadata[key] for pdf in pdfs)]:
        changed = [
            any(_has_changed([old.metadata[key] for old in baseline], pdf.metadata[key]) for key in keys)
            for pdf in candidate
        ]
        results.append(compare_by_count("metadata", changed, "The title, author, subject or keywords differ"))
    return results


def _has_changed(baseline: Sequence[object], value: object) -> bool:
    """Return true if a constant value is another, or if one that varies but is never empty has become empty."""
    return value != baseline[0] if len(set(baseline)) == 1 else all(baseline) and not value


def _find_changed_tags(
    baseline: Sequence[PdfStructure], candidate: Sequence[PdfStructure], has_varying_text: bool
) -> list[bool]:
    changed = [False] * len(candidate)
    for kind in set(baseline[0].tags).intersection(*(pdf.tags for pdf in baseline)):
        before, after = ([pdf.tags[kind] for pdf in side] for side in (baseline, candidate))
        outliers = find_outliers(before, after, 2 + 0.2 * min(before) if has_varying_text else 0)
        changed = [
            was or is_outlier or not count for was, is_outlier, count in zip(changed, outliers, after, strict=True)
        ]
    return changed
