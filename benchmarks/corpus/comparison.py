"""Compare a capture with its reference, pixel by pixel."""

import io
from functools import reduce

import pypdfium2
from PIL import Image, ImageChops

# Anti-aliasing stays within these. One digit of 12 px text does not.
_CHANNEL_TOLERANCE = 24
_MAX_DIFFERENT_PIXELS = 8
_PDF_DPI = 120
_SHEET_GAP = 8
_MAIN_COLOUR_SHARE = 0.01


def to_image(capture: bytes) -> Image.Image:
    """Decode a PNG, or rasterise a PDF with its sheets one below another."""
    if not capture.startswith(b"%PDF"):
        return Image.open(io.BytesIO(capture)).convert("RGB")
    with pypdfium2.PdfDocument(capture) as document:
        sheets = [sheet.render(scale=_PDF_DPI / 72).to_pil() for sheet in document]
    width, height = max(sheet.width for sheet in sheets), max(sheet.height for sheet in sheets) + _SHEET_GAP
    image = Image.new("RGB", (width, height * len(sheets)), "gray")
    for number, sheet in enumerate(sheets):
        image.paste(sheet, (0, number * height))
    return image


def describe_difference(capture: Image.Image, reference: Image.Image) -> str | None:
    """Return how two RGB images differ, or None if they match."""
    if capture.size != reference.size:
        return f"{capture.width}x{capture.height} px, and the reference is {reference.width}x{reference.height}"
    largest = reduce(ImageChops.lighter, ImageChops.difference(capture, reference).split())
    different = largest.point(lambda difference: 255 if difference > _CHANNEL_TOLERANCE else 0)
    if (count := different.histogram()[255]) <= _MAX_DIFFERENT_PIXELS:
        return None
    left, top, right, bottom = different.getbbox()
    return f"{count} pixels differ between ({left}, {top}) and ({right}, {bottom})"


def lacks_main_colour(pdf: Image.Image, screenshot: Image.Image) -> bool:
    """Return true if a colour that fills 1% of the screenshot is all but absent from the rasterised PDF.

    The two have different layouts, so they cannot be compared by pixel. This still finds a chart or a map left blank.
    """
    pdf_colours, area = pdf.getcolors(pdf.width * pdf.height), screenshot.width * screenshot.height
    return any(
        sum(pdf_count for pdf_count, pdf_colour in pdf_colours if _is_similar(colour, pdf_colour)) < count / 10
        for count, colour in screenshot.getcolors(area)
        if count >= _MAIN_COLOUR_SHARE * area
    )


def _is_similar(colour: tuple[int, ...], other: tuple[int, ...]) -> bool:
    return all(abs(a - b) <= _CHANNEL_TOLERANCE for a, b in zip(colour, other, strict=True))
