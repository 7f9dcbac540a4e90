"""Compare a capture with its reference, pixel by pixel."""

import io
from functools import reduce

from PIL import Image, ImageChops

from benchmarks.corpus import libraries

# Anti-aliasing stays within these. One digit of 12 px text does not.
_CHANNEL_TOLERANCE = 24
_MAX_DIFFERENT_PIXELS = 8
_PDF_DPI = 120
_SHEET_GAP = 8


def to_image(capture: bytes) -> Image.Image:
    """Decode a PNG, or rasterise a PDF with its sheets one below another."""
    if not capture.startswith(b"%PDF"):
        return Image.open(io.BytesIO(capture)).convert("RGB")
    with libraries.import_module("pypdfium2").PdfDocument(capture) as document:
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
