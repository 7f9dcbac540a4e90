"""Stitches a screenshot together from its tiles."""

import io
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from PIL import Image, ImageChops
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile

from apps.browser.capture import png
from apps.browser.page.geometry import Box, Tiles

_STRIP_PIXELS = 250_000
_STITCH_LOCK = threading.Lock()
"""A stitched image takes up to half a gigabyte, so only one is made at a time."""


def stitch_grid(rows: list[list[bytes]], encoding: dict[str, Any], transparent: bool) -> bytes:
    """Join a grid of PNGs into one image. For a PNG, only one row of the grid is decoded at a time."""
    mode = "RGBA" if transparent else "RGB"
    with _STITCH_LOCK:
        is_column_of_png = encoding["format"] == "png" and len(rows[0]) == 1
        if is_column_of_png and (column := png.join_vertically([tile for (tile,) in rows], mode)):
            return column
        tiles = [[Image.open(io.BytesIO(tile)) for tile in row] for row in rows]
        size = sum(tile.width for tile in tiles[0]), sum(row[0].height for row in tiles)
        strips = _iter_strips(tiles, mode, size[0])
        if encoding["format"] == "png":
            return png.build_png(mode, size, [png.compress_rows(_filter_rows(mode, size[0], strips))])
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


def _filter_rows(mode: str, width: int, strips: Iterable[Image.Image]) -> Iterator[bytes]:
    """Yield each strip's rows as a PNG stores them. Pillow can only encode an image that is in memory whole."""
    last_row = Image.new(mode, (width, 1))
    for strip in strips:
        above = strip.crop((0, -1, strip.width, strip.height - 1))
        above.paste(last_row)
        last_row = strip.crop((0, strip.height - 1, strip.width, strip.height))
        pixels, stride = ImageChops.subtract_modulo(strip, above).tobytes(), strip.width * len(mode)
        yield b"".join(png.FILTER_UP + pixels[start : start + stride] for start in range(0, len(pixels), stride))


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
