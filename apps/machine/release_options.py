"""The Chromium launch options that a release may have."""

import re
from collections.abc import Sequence

from apps.core.errors import Invalid

# An allowlist, since Chromium has hundreds of switches that bypass the sandbox or the gate.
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
    """Validate the options and return them sorted, so that the same options make the same release."""
    for option in options:
        if option.partition("=")[0] not in ALLOWED or not re.fullmatch(r"[\w-]+(=[\w.-]{1,40})?", option, re.ASCII):
            message = f"{option[:100]!r} is not an option that a release may have: {', '.join(ALLOWED)}."
            raise Invalid(message, "--option")
    if len({option.partition("=")[0] for option in set(options)}) < len(set(options)):
        raise Invalid("An option is given twice, with two values.", "--option")
    return sorted(set(options))
