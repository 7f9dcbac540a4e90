"""Find the cells in which an image differs from a reference, allowing for content that has moved up or down."""

import io
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

from PIL import Image, ImageChops, ImageFilter, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from apps.rollouts.output_diff.samples import OutputFile

Cell = tuple[int, int]
Cells = frozenset[Cell]

CELL_SIZE = 16
# Image.open would emit a DecompressionBombWarning for images smaller than the largest screenshot.
FORMATS: dict[str, Callable[[io.BytesIO], Image.Image]] = {
    "image/png": PngImagePlugin.PngImageFile,
    "image/jpeg": JpegImagePlugin.JpegImageFile,
    "image/webp": WebPImagePlugin.WebPImageFile,
}
_MAX_PIXELS = 125_000_000
_WORKING_PIXELS = 4_000_000
# Fills transparent areas, so it is a colour that a page is unlikely to use.
_BACKDROP = (200, 170, 210)
# Out of 255. Once blurred, an edge that has moved by half a pixel stays under both.
_EDGE_THRESHOLD, _TINT_THRESHOLD = 44, 12
_EDGE_PIXELS = 4
_VERTICAL_BANDS = 4
_MAX_SHIFTS = 4
_MIN_VOTES = 8


def get_image_size(file: OutputFile) -> tuple[int, int] | None:
    try:
        width, height = FORMATS[file.content_type](io.BytesIO(file.data)).size
    except Exception:  # a damaged file can make Pillow raise anything
        return None
    return (width, height) if width * height <= _MAX_PIXELS else None


def get_reduction_factor(size: tuple[int, int]) -> int:
    return math.ceil(math.sqrt(size[0] * size[1] / _WORKING_PIXELS))


def decode(file: OutputFile, frame: tuple[int, int]) -> Image.Image | None:
    """Decode the part of the image that lies within `frame`, scaled down if the frame is large."""
    factor = get_reduction_factor(frame)
    try:
        source = FORMATS[file.content_type](io.BytesIO(file.data))
        width, height = min(source.width, frame[0]), min(source.height, frame[1])
        image = Image.new("RGB", (math.ceil(width / factor), math.ceil(height / factor)), _BACKDROP)
        step = factor * max(1, _WORKING_PIXELS // (width * factor))
        for top in range(0, height, step):  # in strips, so that a huge image is in memory only once
            strip = source.crop((0, top, width, min(top + step, height)))
            strip = strip.convert("RGBA" if source.has_transparency_data else "RGB").reduce(factor)
            image.paste(strip, (0, top // factor), strip if strip.mode == "RGBA" else None)
    except Exception:
        return None
    return image


@dataclass(frozen=True)
class ChangedCells:
    in_place: Cells
    anywhere: Cells
    """The cells that still differ after every vertical shift has been tried."""
    has_shifted: bool
    is_blank: bool


class ReferenceImage:
    def __init__(self, image: Image.Image) -> None:
        self.image = image
        self.columns, self.rows = math.ceil(image.width / CELL_SIZE), math.ceil(image.height / CELL_SIZE)
        self.unchanged = ChangedCells(frozenset(), frozenset(), False, _is_blank(image))
        self._blurred = _blur(image)
        self._landmarks = _find_landmarks(image)

    def find_changes(self, image: Image.Image, strictness: int) -> ChangedCells:
        blurred = _blur(image)
        in_place = anywhere = self._find_differing_cells(blurred, 0, strictness)
        for shift in self._find_vertical_shifts(image) if in_place else ():
            anywhere &= self._find_differing_cells(blurred, shift, strictness)
        return ChangedCells(in_place, anywhere, anywhere != in_place, _is_blank(image))

    def _find_vertical_shifts(self, image: Image.Image) -> list[int]:
        landmarks = _find_landmarks(image)
        votes = Counter(row - self._landmarks[key] for key, row in landmarks.items() if key in self._landmarks)
        del votes[0]
        best = votes.most_common(_MAX_SHIFTS)
        return [shift for shift, count in best if count >= max(_MIN_VOTES, best[0][1] / 8)]

    def _find_differing_cells(self, blurred: Image.Image, shift: int, strictness: int) -> Cells:
        # Areas that the image does not cover count as equal: they moved out of view, or the size check reports them.
        moved = self._blurred.copy()
        moved.paste(blurred, (0, -shift))
        pixel_differences = _get_max_channel_difference(self._blurred, moved)
        edges = _apply_threshold(pixel_differences, _EDGE_THRESHOLD // strictness).reduce(CELL_SIZE)
        tints = _get_max_channel_difference(self._blurred.reduce(CELL_SIZE), moved.reduce(CELL_SIZE))
        has_edges = _apply_threshold(edges, _EDGE_PIXELS - 1)
        flags = ImageChops.lighter(has_edges, _apply_threshold(tints, _TINT_THRESHOLD // strictness)).tobytes()
        return frozenset((index % self.columns, index // self.columns) for index, flag in enumerate(flags) if flag)


def _apply_threshold(image: Image.Image, level: int) -> Image.Image:
    """Return the image with pixels above the level white, and the rest black."""
    return image.point([0] * (level + 1) + [255] * (255 - level))


def _get_max_channel_difference(one: Image.Image, other: Image.Image) -> Image.Image:
    return reduce(ImageChops.lighter, ImageChops.difference(one, other).split())


def _blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.BoxBlur(1))


def _is_blank(image: Image.Image) -> bool:
    low, high = image.convert("L").getextrema()
    return bool(high - low <= _TINT_THRESHOLD)  # type: ignore[operator]  # one band gives two numbers


def _find_landmarks(image: Image.Image) -> dict[tuple[int, bytes], int]:
    """Return the first row at which each coarse three-row pattern occurs, in each of a few vertical bands."""
    first_rows: dict[tuple[int, bytes], int] = {}
    coarse = image.convert("L").resize((_VERTICAL_BANDS * 8, image.height), Image.Resampling.BOX)
    coarse = coarse.point([level // 16 for level in range(256)])
    for band in range(_VERTICAL_BANDS):
        rows = coarse.crop((band * 8, 0, band * 8 + 8, coarse.height)).tobytes()
        for row in range(coarse.height - 2):
            first_rows.setdefault((band, rows[row * 8 : row * 8 + 24]), row)
    return first_rows
