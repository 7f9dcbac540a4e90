"""Writes a PNG from horizontal strips. Pillow can only encode an image that is in memory whole."""

import io
import struct
import zlib
from collections.abc import Iterable

from PIL import Image, ImageChops

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOR_TYPES = {"RGB": 2, "RGBA": 6}
_FILTER_UP = b"\x02"
"""Each byte of the row is stored as its difference from the byte above."""


def encode_strips(mode: str, size: tuple[int, int], strips: Iterable[Image.Image]) -> bytes:
    """Return the PNG of strips that each have the image's mode and width, from the top down."""
    output, compressor = io.BytesIO(), zlib.compressobj(level=1)
    output.write(_SIGNATURE)
    _write_chunk(output, b"IHDR", struct.pack(">IIBBBBB", *size, 8, _COLOR_TYPES[mode], 0, 0, 0))
    last_row = Image.new(mode, (size[0], 1))
    for strip in strips:
        above = strip.crop((0, -1, strip.width, strip.height - 1))
        above.paste(last_row)
        last_row = strip.crop((0, strip.height - 1, strip.width, strip.height))
        pixels, stride = ImageChops.subtract_modulo(strip, above).tobytes(), strip.width * len(mode)
        rows = b"".join(_FILTER_UP + pixels[start : start + stride] for start in range(0, len(pixels), stride))
        if compressed := compressor.compress(rows):
            _write_chunk(output, b"IDAT", compressed)
    _write_chunk(output, b"IDAT", compressor.flush())
    _write_chunk(output, b"IEND", b"")
    return output.getvalue()


def _write_chunk(output: io.BytesIO, kind: bytes, data: bytes) -> None:
    output.writelines((struct.pack(">I", len(data)), kind, data, struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))))
