"""Stitches a screenshot together from its tiles."""

import io
import struct
import threading
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from PIL import Image, ImageChops
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile

from apps.browser.page.geometry import Box, Tiles

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_COLOR_TYPES = {"RGB": 2, "RGBA": 6}
_PNG_FILTER_UP = b"\x02"
"""Each byte of the row is stored as its difference from the byte above."""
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
            return _encode_png(mode, size, strips)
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


def _encode_png(mode: str, size: tuple[int, int], strips: Iterable[Image.Image]) -> bytes:
    """Encode full-width strips, from the top down, as one PNG. Pillow can only encode an image that is in memory."""
    output, compressor = io.BytesIO(), zlib.compressobj(level=1)
    output.write(_PNG_SIGNATURE)
    _write_chunk(output, b"IHDR", struct.pack(">IIBBBBB", *size, 8, _PNG_COLOR_TYPES[mode], 0, 0, 0))
    last_row = Image.new(mode, (size[0], 1))
    for strip in strips:
        above = strip.crop((0, -1, strip.width, strip.height - 1))
        above.paste(last_row)
        last_row = strip.crop((0, strip.height - 1, strip.width, strip.height))
        pixels, stride = ImageChops.subtract_modulo(strip, above).tobytes(), strip.width * len(mode)
        rows = b"".join(_PNG_FILTER_UP + pixels[start : start + stride] for start in range(0, len(pixels), stride))
        if compressed := compressor.compress(rows):
            _write_chunk(output, b"IDAT", compressed)
    _write_chunk(output, b"IDAT", compressor.flush())
    _write_chunk(output, b"IEND", b"")
    return output.getvalue()


def _write_chunk(output: io.BytesIO, kind: bytes, data: bytes) -> None:
    output.writelines((struct.pack(">I", len(data)), kind, data, struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))))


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
