"""Builds a PDF's header and footer from the job's templates."""

import base64
import html
import re
from collections.abc import Callable

from ada_url import URL

from apps.browser.failures import limit_exceeded
from apps.browser.page.asset_server import ORIGIN, Assets, missing_asset_failure
from apps.core.failures import JobFailed
from apps.core.units import MB
from apps.jobspec.attempt import AttemptSpec

_MARKUP = re.compile(r"<!--.*?(?:-->|\Z)|<style\b.*?(?:</style|\Z)|<[a-z][^<>]*>", re.I | re.S)
_SOURCE = re.compile(r"""(\s(?:src|href|xlink:href)\s*=\s*)("[^"]*"|'[^']*'|[^\s>]+)""", re.I)
_CSS_URL = re.compile(r"""\burl\(("[^"]*"|'[^']*'|[^()]*)\)""", re.I)


def inline_assets(template: str, spec: AttemptSpec, warn: Callable[[str, str], None]) -> str:
    """Replace the assets that a template refers to with `data:` URLs, since Chromium loads nothing for a template."""
    files = spec.bundle and Assets(spec.bundle)
    room = spec.limits.request_mb * MB

    def to_data_url(reference: str, resource_type: str) -> str | None:
        """Return the `data:` URL that replaces a reference, or None to leave it."""
        nonlocal room
        reference = html.unescape(reference).strip().strip("\"'")
        if not reference or reference.lower().startswith(("data:", "#")):
            return None
        url = URL(reference, ORIGIN).href if URL.can_parse(reference, ORIGIN) else reference
        if not files or (url.startswith("http") and not url.startswith(ORIGIN)) or resource_type == "stylesheet":
            warn("resource_failed", f"A header or footer cannot load {reference}. Put it in the template itself.")
            return "data:,"
        if not url.startswith(ORIGIN) or not (asset := files.find(url, resource_type)):
            raise JobFailed(missing_asset_failure(url))
        if (room := room - len(asset[1])) < 0:
            raise limit_exceeded(
                "request_mb", spec.limits.request_mb, "A header or footer is too large with its assets"
            )
        return f"data:{asset[0].replace(' ', '')};base64,{base64.b64encode(asset[1]).decode()}"

    def in_css(match: re.Match[str]) -> str:
        return f"url({url})" if (url := to_data_url(match[1], "image")) else match[0]

    def in_markup(match: re.Match[str]) -> str:
        text = match[0]
        if text.startswith("<!--"):
            return text
        if tag := re.match(r"<(img|image|link)\s", text, re.I):
            kind = "stylesheet" if tag[1].lower() == "link" else "image"
            text = _SOURCE.sub(
                lambda source: f'{source[1]}"{url}"' if (url := to_data_url(source[2], kind)) else source[0], text
            )
        return _CSS_URL.sub(in_css, text)

    return _MARKUP.sub(in_markup, template)
