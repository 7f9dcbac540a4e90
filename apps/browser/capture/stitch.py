"""Stitches a screenshot together from its tiles."""

import io
import threading
from collections.abc import Iterator
from typing import Any

from PIL import Image
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile

from apps.browser.capture import png
from apps.browser.page.geometry import Box, Tiles

_STRIP_PIXELS = 250_000
_STITCH_LOCK = threading.Lock()
"""A stitched image takes up to half a gigabyte, so only one is made at a time."""


def stitch_grid(rows: list[list[bytes]], encoding: dict[str, Any], transparent: bool) -> bytes:
    """Join a grid of PNGs into one image. For a PNG, only one row of the grid is decoded at a time."""
    with _STITCH_LOCK:
        tiles = [[Image.open(io.BytesIO(tile)) for tile in row] for row in rows]
        size = sum(tile.width for tile in tiles[0]), sum(row[0].height for row in tiles)
        mode = "RGBA" if transparent else "RGB"
        strips = _iter_strips(tiles, mode, size[0])
        if encoding["format"] == "png":
            return png.encode_strips(mode, size, strips)
        image, top = Image.new(mode, size), 0
        for strip in strips:
            image.paste(strip, (0, top))
            top += strip.height
        image.save(joined := io.BytesIO(), **encoding)
        return joined.getvalue()


def _iter_strips(tiles: list[list[ImageFile]], mode: str, width: int) -> Iterator[Image.Image]:
    """Yield the joined image in strips from the top down, closing each tile once it has been used."""
    strip_height = max(1, _STRIP_PIXELS // width)
    for row in tiles:
        for top in range(0, row[0].height, strip_height):
            strip, left = Image.new(mode, (width, min(strip_height, row[0].height - top))), 0
            for tile in row:
                strip.paste(tile.crop((0, top, tile.width, top + strip.height)), (left, 0))
                left += tile.width
            yield strip
        for tile in row:
            tile.close()


def overlay_tiles(
    background: bytes | tuple[int, int], tiles: Tiles, encoding: dict[str, Any], spared: Box | None = None
) -> bytes:
    """Paste tiles over a PNG, or over a transparent image of the given size, everywhere except in `spared`."""
    with _STITCH_LOCK:
        # Not `Image.open`, which has a limit on pixels of its own.
        image = PngImageFile(io.BytesIO(background)) if isinstance(background, bytes) else Image.new("RGBA", background)
        x, y, width, height = spared if spared and spared.has_area else (0, 0, 0, 0)
        spared_area = image.crop((x, y, x + width, y + height))
        for position, tile in tiles:
            image.paste(Image.open(io.BytesIO(tile)), (position.x, position.y))
        image.paste(spared_area, (x, y))
        final = image.convert("RGB") if encoding["format"] == "jpeg" and image.mode != "RGB" else image
        final.save(patched := io.BytesIO(), compress_level=1, **encoding)
        return patched.getvalue()
