"""What a job can capture: a screenshot, a PDF or the page's content."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, model_validator

from apps.jobspec.base import FieldError, Model, Pixels, Selector, Text

PAPER_INCHES = {
    "Letter": (8.5, 11.0),
    "Legal": (8.5, 14.0),
    "Tabloid": (11.0, 17.0),
    "Ledger": (17.0, 11.0),
    "A0": (841 / 25.4, 1189 / 25.4),
    "A1": (594 / 25.4, 841 / 25.4),
    "A2": (420 / 25.4, 594 / 25.4),
    "A3": (297 / 25.4, 420 / 25.4),
    "A4": (210 / 25.4, 297 / 25.4),
    "A5": (148 / 25.4, 210 / 25.4),
    "A6": (105 / 25.4, 148 / 25.4),
}
_PER_INCH = {"px": 96, "pt": 72, "in": 1, "cm": 2.54, "mm": 25.4}
_LENGTH = re.compile(r"([0-9]+(?:\.[0-9]+)?|\.[0-9]+) ?(px|pt|in|cm|mm)?")
MAX_PAPER_INCHES = 200
"""The longest side that a PDF page can have."""
MAX_METADATA_LENGTH = 4096


def to_inches(length: float | str) -> float:
    if not isinstance(length, str):
        return length / _PER_INCH["px"]
    if not (match := _LENGTH.fullmatch(length.strip().lower())):
        raise ValueError('Must be a length such as "2cm", in px, pt, in, cm or mm.')
    return float(match[1]) / _PER_INCH[match[2] or "px"]


def orient_paper(paper: tuple[float, float], landscape: bool | None) -> tuple[float, float]:
    if landscape is None:
        return paper
    return (max(paper), min(paper)) if landscape else (min(paper), max(paper))


def get_margin_error(margins: dict[str, float], paper: tuple[float, float]) -> str | None:
    """Return an error message if the margins leave no room. Chromium would silently drop them."""
    for one, other, length, dimension in (("left", "right", paper[0], "wide"), ("top", "bottom", paper[1], "high")):
        if (taken := margins.get(one, 0) + margins.get(other, 0)) > length - 0.02:
            return (
                f"`margin` leaves no room: {one} and {other} take {taken * 25.4:.0f} mm, "
                f"and the paper is {length * 25.4:.0f} mm {dimension}."
            )
    return None


def _validate_length(value: Any) -> float | str:
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        raise ValueError('Must be a number of pixels, or a length such as "2cm".')
    if not (
        0 <= to_inches(value) <= MAX_PAPER_INCHES if isinstance(value, str) else 0 <= value <= MAX_PAPER_INCHES * 96
    ):
        raise ValueError(f"Must be between 0 and {MAX_PAPER_INCHES} inches.")
    return value


def _validate_side(value: float | str) -> float | str:
    if to_inches(value) < 0.1:
        raise ValueError("Must be at least a tenth of an inch.")
    return value


def _normalize_paper(value: Any) -> Any:
    return value.capitalize() if isinstance(value, str) else value


def _validate_page_ranges(text: str) -> str:
    for part in text.split(","):
        match = re.fullmatch(r" *([1-9][0-9]{0,5})(?: *- *([1-9][0-9]{0,5})?)? *", part)
        if not match or (match[2] and int(match[2]) < int(match[1])):
            raise ValueError('Must be pages and rising ranges, counted from 1, such as "1-3, 5, 8-".')
    return text


Animations = Literal["disabled", "allow"]
Length = Annotated[Any, PlainValidator(_validate_length, json_schema_input_type=float | str)]
Side = Annotated[Length, AfterValidator(_validate_side)]
Paper = Annotated[
    Literal["Letter", "Legal", "Tabloid", "Ledger", "A0", "A1", "A2", "A3", "A4", "A5", "A6"],
    BeforeValidator(_normalize_paper),
]


class Clip(Model):
    """A rectangle of the page in CSS pixels, from the top left corner of the document."""

    x: Pixels = 0
    y: Pixels = 0
    width: Annotated[Pixels, Field(ge=1)]
    height: Annotated[Pixels, Field(ge=1)]


class ScreenshotOptions(Model):
    full_page: bool = False
    """Capture the whole page, and not only the viewport. Lazy images are loaded first."""
    selector: Selector | None = None
    """Capture the first element that matches."""
    clip: Clip | None = None
    """Capture this rectangle."""
    format: Literal["png", "jpeg", "webp"] = "png"
    """The image's format."""
    quality: Annotated[int, Field(ge=0, le=100)] | None = None
    """For JPEG and WebP; 80 by default."""
    omit_background: bool = False
    """For PNG and WebP: leave transparent what the page does not paint."""
    animations: Animations = "disabled"
    """Animations and transitions that have an end are taken to it first; "allow" captures them as they are."""

    @model_validator(mode="after")
    def _check_options(self) -> Self:
        self.allow_one("full_page", "selector")
        self.allow_one("clip", "selector")
        if self.quality is not None and self.format == "png":
            raise FieldError("quality", '`quality` needs `format` to be "jpeg" or "webp".')
        if self.omit_background and self.format == "jpeg":
            raise FieldError("omit_background", '`omit_background` needs `format` to be "png" or "webp".')
        return self


class Margin(Model):
    """Each side is a number of pixels, or a length such as "2cm"."""

    top: Length | None = None
    right: Length | None = None
    bottom: Length | None = None
    left: Length | None = None


def _expand_margin(value: Any) -> Any:
    return value if isinstance(value, dict | Margin) else dict.fromkeys(Margin.model_fields, _validate_length(value))


Margins = Annotated[Margin, BeforeValidator(_expand_margin, json_schema_input_type=Margin | float | str)]


def _validate_metadata_text(text: str) -> str:
    if re.search(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f]", text):  # readers stop at NUL, and ESC starts a language code
        raise ValueError("Must not have control characters, other than tabs and line breaks.")
    return text


MetadataText = Annotated[str, Field(max_length=MAX_METADATA_LENGTH), AfterValidator(_validate_metadata_text)]


def _join_keywords(value: Any) -> Any:
    is_list_of_text = isinstance(value, list) and all(isinstance(keyword, str) for keyword in value)
    return ", ".join(value) if is_list_of_text else value


class PdfMetadata(Model):
    """The PDF's document properties. An empty text leaves one out."""

    title: MetadataText | None = None
    """By default the document's `<title>`."""
    author: MetadataText | None = None
    """By default the document's `<meta name="author">`."""
    subject: MetadataText | None = None
    """What the document is about."""
    keywords: (
        Annotated[MetadataText, BeforeValidator(_join_keywords, json_schema_input_type=str | list[str])] | None
    ) = None
    """One text, or a list, which is joined with commas."""


class PdfOptions(Model):
    format: Paper | None = None
    """The paper. By default the page's CSS `@page` size, or else A4."""
    width: Side | None = None
    """The paper's width, in place of `format`. It needs `height` or `single_page`."""
    height: Side | None = None
    """The paper's height."""
    landscape: bool | None = None
    """Whether the paper's long side is its width. By default as the page's CSS has it, or else portrait."""
    margin: Margins | None = None
    """One length for all sides, or one for each. By default the page's CSS `@page` margin, or else none."""
    header_template: Text | None = None
    """HTML for the top of each page. Elements of class pageNumber, totalPages, title, url and date are filled in."""
    footer_template: Text | None = None
    """The same for the bottom of each page."""
    print_background: bool = True
    """Print background colours and images."""
    scale: Annotated[float, Field(ge=0.1, le=2)] | None = None
    """The scale of the content on the paper. By default 1, or less if the content is wider than the paper."""
    page_ranges: Annotated[str, Field(max_length=1000), AfterValidator(_validate_page_ranges)] | None = None
    """The pages to keep, such as "1-3, 5"."""
    single_page: bool = False
    """Print one page that has the paper's width and is as long as the content."""
    tagged: bool | None = None
    """Include the document's structure and language, for screen readers. By default only with `outline`."""
    outline: bool = False
    """Include bookmarks for the headings. Chromium builds them from the tags, so the PDF is tagged too."""
    metadata: PdfMetadata | None = None
    """The title, author, subject and keywords."""
    animations: Animations = "disabled"
    """Animations and transitions that have an end are taken to it first; "allow" captures them as they are."""

    @model_validator(mode="after")
    def _check_paper(self) -> Self:
        if self.single_page and self.height is None:
            self.allow_one("width", "landscape")
        elif (self.width is None) != (self.height is None):
            message = "Give both `width` and `height`, or neither. With `single_page`, `width` is enough."
            raise FieldError("width" if self.width is None else "height", message)
        self.allow_one("format", "width")
        self.allow_one("single_page", "page_ranges")
        if self.paper and (fault := get_margin_error(self.margins, self.paper)):
            raise FieldError("margin", fault)
        return self

    @model_validator(mode="after")
    def _check_outline(self) -> Self:
        if self.outline and self.tagged is False:
            raise FieldError("tagged", "Cannot be false with `outline`, because bookmarks are built from the tags.")
        return self

    @property
    def is_tagged(self) -> bool:
        return self.tagged or self.outline

    @property
    def paper(self) -> tuple[float, float] | None:
        """Return the paper's width and height in inches, if the job sets them."""
        if self.width is not None and self.height is not None:
            return orient_paper((to_inches(self.width), to_inches(self.height)), self.landscape)
        if self.width is not None:
            return to_inches(self.width), PAPER_INCHES["A4"][1]
        return orient_paper(PAPER_INCHES[self.format], self.landscape) if self.format else None

    @property
    def margins(self) -> dict[str, float]:
        """Return the margins that the job sets, in inches."""
        return {side: to_inches(length) for side, length in self.margin or Margin() if length is not None}


class Screenshot(ScreenshotOptions):
    """An image of the page."""

    type: Literal["screenshot"]


class Pdf(PdfOptions):
    """The page as printed."""

    type: Literal["pdf"]


class Content(Model):
    """The page's content, after its scripts have run."""

    type: Literal["content"]
    format: Literal["html", "text", "markdown"] = "html"
    """The whole HTML, or what a reader sees as plain text or Markdown."""


def _expand_output_name(value: Any) -> Any:
    return {"type": value} if isinstance(value, str) else value


_Output = Annotated[Screenshot | Pdf | Content, Field(discriminator="type")]
Output = Annotated[
    _Output,
    BeforeValidator(_expand_output_name, json_schema_input_type=Literal["screenshot", "pdf", "content"] | _Output),
]
