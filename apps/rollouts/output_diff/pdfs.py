"""Compare PDFs by their pages, text, fonts, images, amount of drawing, tags, outline and metadata."""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from pypdf import PageObject, PdfReader
from pypdf.generic import DecodedStreamObject, NameObject

from apps.rollouts.output_diff.pdf_structure import PdfStructure, compare_structures, read_structure
from apps.rollouts.output_diff.text import compare_words, list_words
from apps.rollouts.output_diff.variation import AspectResult, compare_by_count, compare_numbers, find_outliers

_MAX_PAGES = 20
_MAX_DRAWING_BYTES = 400_000
_MAX_OPERATORS = 40_000
_MAX_OBJECTS = 2000
_SPILL_POINTS = 36


class _OperatorLimitError(BaseException):
    """Stops text extraction. It is not an Exception, because pypdf swallows those inside a form XObject."""


@dataclass
class PdfSummary:
    pages: int
    width: float
    height: float
    structure: PdfStructure
    words: list[str] = field(default_factory=list)
    fonts: set[str] = field(default_factory=set)
    images: int = 0
    image_pixels: int = 0
    drawing: int = 0
    """Bytes of drawing instructions."""
    operators: int = 0
    is_cut: bool = False
    """Its words end at a limit on drawing instructions, which another release may reach at another word."""


def read_pdf(data: bytes) -> PdfSummary | None:
    try:
        pages = (reader := PdfReader(io.BytesIO(data))).pages
        paper = pages[0].mediabox
        pdf = PdfSummary(len(pages), float(paper.width), float(paper.height), read_structure(reader))
        seen: set[int] = set()
        for page in pages[:_MAX_PAGES]:
            _read_resources(pdf, page, seen)
            contents = page.get_contents()
            instructions = b"" if contents is None else contents.get_data()
            if (room := _MAX_DRAWING_BYTES - pdf.drawing) > 0 and instructions:
                _read_words(pdf, page, instructions, room)
            pdf.drawing += len(instructions)
        pdf.is_cut = pdf.drawing > _MAX_DRAWING_BYTES or pdf.operators > _MAX_OPERATORS
    except Exception:  # a site's damaged file can make pypdf raise anything
        return None
    return pdf


def _read_words(pdf: PdfSummary, page: PageObject, instructions: bytes, max_bytes: int) -> None:
    """Read a page's words up to the limits. A `single_page` may be over them by itself, and its start still counts."""

    def count_operator(*_: Any) -> None:
        pdf.operators += 1
        if pdf.operators > _MAX_OPERATORS:
            raise _OperatorLimitError

    if len(instructions) > max_bytes:  # pypdf parses all of a page's instructions before it visits the first
        page[NameObject("/Contents")] = start = DecodedStreamObject()
        start.set_data(b"".join(instructions[:max_bytes].rpartition(b"\nET\n")[:2]))
    texts: list[str] = []
    try:
        text = page.extract_text(
            visitor_operand_before=count_operator, visitor_text=lambda text, *_: texts.append(text)
        )
    except _OperatorLimitError:
        text = "".join(texts)
    pdf.words += list_words(text)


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

    pdfs = (*baseline, *candidate)
    is_partial = any(pdf.is_cut or pdf.pages > _MAX_PAGES for pdf in pdfs)
    note = " (only the start of a long PDF is read)" if is_partial else ""
    # The last word may itself be cut.
    length = min((len(pdf.words) - 1 for pdf in pdfs if pdf.is_cut and pdf.words), default=None)
    old_words, new_words = ([Counter(pdf.words[:length]) for pdf in side] for side in (baseline, candidate))
    # Text of varying length may spill onto another page in only the candidate's runs.
    spill = len({len(pdf.words) for pdf in baseline}) > 1
    # The height of a single page follows its text, and adds up every small change in the height of a line.
    is_single = all(pdf.pages == 1 for pdf in baseline)
    slack = 2 + is_single * (0.01 * baseline[0].height + spill * _SPILL_POINTS)
    resized = map(max, find_outliers(*both("width"), 2), find_outliers(*both("height"), slack))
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
        compare_words(old_words, new_words, note),
        compare_by_count("fonts", [not fonts <= pdf.fonts for pdf in candidate], "A font is lost"),
        compare_by_count("images", list(images), "An image is lost, added or replaced"),
        compare_by_count("drawing", lost_drawing, "Most of the drawing is lost"),
        *compare_structures(*both("structure"), spill),
    ]
