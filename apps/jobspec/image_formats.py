"""The size limits of the image formats, and the check of a job's screenshots against them."""

import math
from collections.abc import Iterator

from apps.core.errors import FieldPath, Invalid
from apps.jobspec.outputs import ScreenshotOptions
from apps.jobspec.work import Work

_MAX_SIDES = {"jpeg": ("JPEG", 65_500), "webp": ("WebP", 16_383)}


def to_device_pixels(length: float, scale: float) -> int:
    return max(1, math.floor(length * scale + 0.5))


def get_size_error(image_format: str, width: int, height: int) -> str | None:
    """Return an error message if the format cannot hold an image of this many pixels."""
    name, limit = _MAX_SIDES.get(image_format, ("", math.inf))
    if max(width, height) <= limit:
        return None
    return f"The screenshot would be {width} by {height} pixels, and {name}'s limit is {limit} a side. Use PNG."


def check_screenshot_sizes(work: Work, width: int, height: int, scale: float) -> None:
    """Raise Invalid for a screenshot that is already known to be too large for its format.

    `width`, `height` and `scale` are the profile's. The size of an element or a full page is known only later.
    """
    if work.recording or work.params is not None:  # either may set a viewport and a scale of its own
        width, height, scale = 1, 1, min(scale, 1)
    if work.viewport:
        width, height = work.viewport.width, work.viewport.height
    for place, options in _iter_screenshots(work):
        if options.selector:
            continue
        size = (options.clip.width, options.clip.height) if options.clip else (width, height)
        if error := get_size_error(options.format, *(to_device_pixels(side, work.scale or scale) for side in size)):
            raise Invalid(error, *place, "clip" if options.clip else "format")


def _iter_screenshots(work: Work) -> Iterator[tuple[FieldPath, ScreenshotOptions]]:
    for index, step in enumerate(work.steps):
        if isinstance(step, ScreenshotOptions):
            yield ("steps", index), step
    if isinstance(work.output, ScreenshotOptions):
        yield ("output",), work.output
