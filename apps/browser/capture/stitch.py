"""Puts a screenshot together from its pieces."""

import io
import threading
from collections.abc import Iterator
from typing import Any

from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile

from apps.browser.capture import png
from apps.browser.page.geometry import Box

_STRIP_PIXELS = 250_000
_STITCH_LOCK = threading.Lock()
"""A joined image takes up to half a gigabyte, so there is one at a time."""


def stitch_grid(rows: list[list[bytes]], encoding: dict[str, Any], transparent: bool) -> bytes:
    """Join a grid of PNGs into one image. For a PNG, only one row of the grid is decoded at a time."""
    with _STITCH_LOCK:
        pieces = [[Image.open(io.BytesIO(piece)) for piece in row] for row in rows]
        size = sum(piece.width for piece in pieces[0]), sum(row[0].height for row in pieces)
        mode = "RGBA" if transparent else "RGB"
        strips = _iter_strips(pieces, mode, size[0])
        if encoding["format"] == "png":
            return png.encode_strips(mode, size, strips)
        whole, top = Image.new(mode, size), 0
        for strip in strips:
            whole.paste(strip, (0, top))
            top += strip.height
        whole.save(joined := io.BytesIO(), **encoding)
        return joined.getvalue()


def _iter_strips(pieces: list[list[ImageFile]], mode: str, width: int) -> Iterator[Image.Image]:
    """Yield the joined image in strips from the top down, closing each piece once it has been used."""
    strip_height = max(1, _STRIP_PIXELS // width)
    for row in pieces:
        for top in range(0, row[0].height, strip_height):
            strip, left = Image.new(mode, (width, min(strip_height, row[0].height - top))), 0
            for piece in row:
                strip.paste(piece.crop((0, top, piece.width, top + strip.height)), (left, 0))
                left += piece.width
            yield strip
        for piece in row:
            piece.close()


def overlay_tiles(
    under: bytes | tuple[int, int], pieces: list[tuple[Box, bytes]], encoding: dict[str, Any], spared: Box | None = None
) -> bytes:
    """Lays pieces over a PNG, or over a clear picture of a size, everywhere but in `spared`."""
    with _STITCH_LOCK:
        # Not `Image.open`, which has a limit on pixels of its own.
        whole = PngImageFile(io.BytesIO(under)) if isinstance(under, bytes) else Image.new("RGBA", under)
        x, y, width, height = spared if spared and spared.has_area else (0, 0, 0, 0)
        kept = whole.crop((x, y, x + width, y + height))
        for at, piece in pieces:
            whole.paste(Image.open(io.BytesIO(piece)), (at.x, at.y))
        whole.paste(kept, (x, y))
        final = whole.convert("RGB") if encoding["format"] == "jpeg" and whole.mode != "RGB" else whole
        final.save(patched := io.BytesIO(), compress_level=1, **encoding)
        return patched.getvalue()
