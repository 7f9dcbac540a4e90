"""Compare PDFs by their pages, text, fonts, images and amount of drawing. Metadata is ignored."""

import io
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from pypdf import PageObject, PdfReader

from apps.rollouts.output_diff.text import compare_words, count_words
from apps.rollouts.output_diff.variation import AspectResult, compare_by_count, compare_numbers, find_outliers

_MAX_PAGES = 20
_MAX_DRAWING_BYTES = 400_000
_MAX_OPERATORS = 40_000
_MAX_OBJECTS = 2000


class _OperatorLimitError(BaseException):
    """Stops text extraction. It is not an Exception, because pypdf swallows those inside a form XObject."""


@dataclass
class PdfSummary:
    pages: int
    width: float
    height: float
    words: Counter[str] = field(default_factory=Counter)
    fonts: set[str] = field(default_factory=set)
    images: int = 0
    image_pixels: int = 0
    drawing: int = 0
    """Bytes of drawing instructions."""
    operators: int = 0
    is_partial: bool = False


def read_pdf(data: bytes) -> PdfSummary | None:
    try:
        pages = PdfReader(io.BytesIO(data)).pages
        pdf = PdfSummary(len(pages), float(pages[0].mediabox.width), float(pages[0].mediabox.height))
        seen: set[int] = set()
        for page in pages[:_MAX_PAGES]:
            _read_resources(pdf, page, seen)
            contents = page.get_contents()
            pdf.drawing += 0 if contents is None else len(contents.get_data())
            if pdf.drawing <= _MAX_DRAWING_BYTES:
                _read_words(pdf, page)
        pdf.is_partial = pdf.pages > _MAX_PAGES or pdf.drawing > _MAX_DRAWING_BYTES or pdf.operators > _MAX_OPERATORS
    except Exception:  # a site's damaged file can make pypdf raise anything
        return None
    return pdf


def _read_words(pdf: PdfSummary, page: PageObject) -> None:
    def count_operator(*_: Any) -> None:
        pdf.operators += 1
        if pdf.operators > _MAX_OPERATORS:
            raise _OperatorLimitError

    with suppress(_OperatorLimitError):
        pdf.words += count_words(page.extract_text(visitor_operand_before=count_operator))


def _take_unseen_objects(resources: Any, kind: str, seen: set[int]) -> list[Any]:
    objects = []
    for reference in resources[kind].values() if kind in resources else ():
        if len(seen) < _MAX_OBJECTS and id(item := reference.get_object()) not in seen:
            seen.add(id(item))
            objects.append(item)
    return objects


def _read_resources(pdf: PdfSummary, owner: Any, seen: set[int]) -> None:
    if "/Resources" not in owner:
        return
    for font in _take_unseen_objects(owner["/Resources"], "/Font", seen):
        name = font["/FontDescriptor"].get("/FontName") if "/FontDescriptor" in font else font.get("/BaseFont")
        pdf.fonts.add(str(name).rpartition("+")[2].lstrip("/"))  # the part before the plus is a random subset tag
    for item in _take_unseen_objects(owner["/Resources"], "/XObject", seen):
        if item.get("/Subtype") == "/Image":
            pdf.images += 1
            pdf.image_pixels += int(item["/Width"]) * int(item["/Height"])
        else:
            pdf.drawing += len(item.get_data())
            _read_resources(pdf, item, seen)


def compare_pdfs(baseline: Sequence[PdfSummary], candidate: Sequence[PdfSummary]) -> list[AspectResult]:
    def both(attribute: str) -> tuple[list[Any], list[Any]]:
        return [getattr(pdf, attribute) for pdf in baseline], [getattr(pdf, attribute) for pdf in candidate]

    note = " (only the start of a long PDF is read)" if any(pdf.is_partial for pdf in (*baseline, *candidate)) else ""
    # Text of varying length may spill onto another page in only the candidate's runs.
    spill = len({pdf.words.total() for pdf in baseline}) > 1
    resized = map(max, find_outliers(*both("width"), 2), find_outliers(*both("height"), 2))
    fonts = set.intersection(*(pdf.fonts for pdf in baseline))
    # An image that fails to load is replaced by an icon, so the number of images alone would not show it.
    before, after = both("image_pixels")
    images = map(max, find_outliers(*both("images"), 0), find_outliers(before, after, 0.2 * min(before)))
    least_drawing = min(pdf.drawing for pdf in baseline)
    drawing = [min(pdf.drawing, least_drawing) for pdf in candidate]  # more drawing is not a fault
    lost_drawing = find_outliers([pdf.drawing for pdf in baseline], drawing, 0.6 * least_drawing)
    return [
        compare_numbers("pages", "Pages", *both("pages"), spill),
        compare_by_count("dimensions", list(resized), "The paper has another size"),
        compare_words(*both("words"), note),
        compare_by_count("fonts", [not fonts <= pdf.fonts for pdf in candidate], "A font is lost"),
        compare_by_count("images", list(images), "An image is lost, added or replaced"),
        compare_by_count("drawing", lost_drawing, "Most of the drawing is lost"),
    ]
