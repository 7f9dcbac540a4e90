"""Writes a PNG from its rows, and joins PNGs one below another without decoding their pixels."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

COLOR_TYPES = {"RGB": 2, "RGBA": 6}
FILTER_UP = b"\x02"
"""Each byte of the row is stored as its difference from the byte above."""

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER = struct.Struct(">IIBBBBB")
# A PNG's first row is filtered against a row of zeros. There, Up is the same as None, and Paeth is the same as Sub.
_FIRST_ROW_FILTERS = {b"\x00": b"\x00", b"\x01": b"\x01", b"\x02": b"\x00", b"\x04": b"\x01"}
_ZLIB_HEADER, _LAST_DEFLATE_BLOCK = b"\x78\x01", b"\x03\x00"
_ADLER_MODULUS = 65521
_PART_BYTES = 256 * 1024
_THREADS = 2


class Rows(NamedTuple):
    """Filtered rows as deflate blocks, after which the blocks of more rows can follow."""

    blocks: bytes
    size: int
    adler32: int


def compress_rows(parts: Iterable[bytes]) -> Rows:
    compressor, blocks, size, checksum = zlib.compressobj(level=1, wbits=-zlib.MAX_WBITS), [], 0, zlib.adler32(b"")
    for part in parts:
        blocks.append(compressor.compress(part))
        size, checksum = size + len(part), zlib.adler32(part, checksum)
    return Rows(b"".join([*blocks, compressor.flush(zlib.Z_SYNC_FLUSH)]), size, checksum)


def build_png(mode: str, size: tuple[int, int], sections: list[Rows]) -> bytes:
    low, high = 1, 0  # the two sums of Adler-32, over all sections
    for rows in sections:
        high = (high + (rows.adler32 >> 16) + rows.size * (low - 1)) % _ADLER_MODULUS
        low = (low + (rows.adler32 & 0xFFFF) - 1) % _ADLER_MODULUS
    stream = [_ZLIB_HEADER, *(rows.blocks for rows in sections), _LAST_DEFLATE_BLOCK + struct.pack(">HH", high, low)]
    chunks = [(b"IHDR", _build_header(mode, *size)), *((b"IDAT", data) for data in stream), (b"IEND", b"")]
    parts = [_SIGNATURE]
    for kind, data in chunks:
        parts += struct.pack(">I", len(data)), kind, data, struct.pack(">I", zlib.crc32(data, zlib.crc32(kind)))
    return b"".join(parts)


def join_vertically(images: list[bytes], mode: str) -> bytes | None:
    """Join PNGs of one width. Return None if one of them is not in `mode`, or has to be decoded for another reason."""
    headers = [bytes(next(_iter_chunks(image, b"IHDR"))) for image in images]
    width, heights = _HEADER.unpack(headers[0])[0], [_HEADER.unpack(header)[1] for header in headers]
    if headers != [_build_header(mode, width, height) for height in heights]:
        return None
    if any(next(_decompress(image))[:1] not in _FIRST_ROW_FILTERS for image in images):
        return None
    with ThreadPoolExecutor(_THREADS) as threads:
        sections = list(threads.map(compress_rows, map(_iter_independent_rows, images)))
    return build_png(mode, (width, sum(heights)), sections)


def _build_header(mode: str, width: int, height: int) -> bytes:
    return _HEADER.pack(width, height, 8, COLOR_TYPES[mode], 0, 0, 0)


def _iter_independent_rows(image: bytes) -> Iterator[bytes]:
    """Yield an image's filtered rows in parts, with a filter for the first row that does not refer to a row above."""
    first = next(parts := _decompress(image))
    yield _FIRST_ROW_FILTERS[first[:1]] + first[1:]
    yield from parts


def _decompress(image: bytes) -> Iterator[bytes]:
    decompressor = zlib.decompressobj()
    for chunk in _iter_chunks(image, b"IDAT"):
        for start in range(0, len(chunk), _PART_BYTES):  # `unconsumed_tail` is a copy, so keep the input short
            data: bytes | memoryview = chunk[start : start + _PART_BYTES]
            while part := decompressor.decompress(data, _PART_BYTES):
                yield part
                data = decompressor.unconsumed_tail
    if not decompressor.eof:
        raise ValueError("The PNG is truncated.")


def _iter_chunks(image: bytes, wanted: bytes) -> Iterator[memoryview]:
    position = len(_SIGNATURE)
    while position < len(image):
        length, kind = struct.unpack_from(">I4s", image, position)
        if kind == wanted:
            yield memoryview(image)[position + 8 : position + 8 + length]
        position += length + 12
