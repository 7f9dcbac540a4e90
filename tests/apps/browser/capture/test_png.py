"""Tiles are joined into a valid PNG with the same pixels, whichever filter their rows have."""

import io
import random

import pytest
from PIL import Image

from apps.browser.capture import png
from apps.browser.capture.stitch import stitch_grid

WIDTH, AVERAGE = 300, 3


def build_tile(mode, height, row_filter):
    """Random bytes are valid rows under every filter."""
    generator = random.Random(height)
    rows = [bytes([row_filter]) + generator.randbytes(WIDTH * len(mode)) for _ in range(height)]
    return png.build_png(mode, (WIDTH, height), [png.compress_rows(rows)])


def decode(data, mode):
    return Image.open(io.BytesIO(data)).convert(mode).tobytes()


@pytest.mark.parametrize("row_filter", range(5))
@pytest.mark.parametrize(("tile_mode", "mode"), [("RGB", "RGB"), ("RGBA", "RGBA"), ("RGB", "RGBA")])
def test_a_column_of_tiles_keeps_its_pixels(tile_mode, mode, row_filter):
    tiles = [build_tile(tile_mode, height, row_filter) for height in (700, 1, 40)]
    joined = stitch_grid([[tile] for tile in tiles], {"format": "png"}, transparent=mode == "RGBA")
    assert decode(joined, mode) == b"".join(decode(tile, mode) for tile in tiles)
    assert (png.join_vertically(tiles, mode) is None) == (row_filter == AVERAGE or tile_mode != mode)
    # Pillow does not check the stream's checksum, and zlib does.
    assert decode(png.join_vertically([joined], mode), mode) == decode(joined, mode)
