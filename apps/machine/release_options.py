"""The launch options that a release may have."""

import re
from collections.abc import Sequence

from apps.core.errors import Invalid

# A list of what is allowed, since Chromium has hundreds of switches that go around the sandbox or the gate.
ALLOWED = (
    "--disable-font-subpixel-positioning",
    "--disable-gpu",
    "--disable-gpu-compositing",
    "--disable-gpu-rasterization",
    "--disable-lcd-text",
    "--disable-partial-raster",
    "--disable-remote-fonts",
    "--disable-skia-runtime-opts",
    "--disable-smooth-scrolling",
    "--disable-webgl",
    "--enable-gpu",
    "--enable-gpu-rasterization",
    "--font-render-hinting",
    "--force-color-profile",
    "--ignore-gpu-blocklist",
    "--num-raster-threads",
    "--use-angle",
    "--use-gl",
)


def validate_options(options: Sequence[str]) -> list[str]:
    """In order, so that the same options are the same release."""
    for option in options:
        if option.partition("=")[0] not in ALLOWED or not re.fullmatch(r"[\w-]+(=[\w.-]{1,40})?", option, re.ASCII):
            raise Invalid(
                f"{option[:100]!r} is not an option that a release may have: {', '.join(ALLOWED)}.", "--option"
            )
    if len({it.partition("=")[0] for it in set(options)}) < len(set(options)):
        raise Invalid("An option is given twice, with two values.", "--option")
    return sorted(set(options))
