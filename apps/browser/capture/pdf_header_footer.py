"""Chromium loads nothing for a PDF's header or footer, so the files that one refers to are put inside it."""

import base64
import html
import re
from collections.abc import Callable

from ada_url import URL

from apps.browser.failures import limit_exceeded
from apps.browser.page.asset_server import ORIGIN, Assets, missing_asset_failure
from apps.core.failures import JobFailed
from apps.jobspec.attempt import MB, AttemptSpec

_MARKUP = re.compile(r"<!--.*?(?:-->|\Z)|<style\b.*?(?:</style|\Z)|<[a-z][^<>]*>", re.I | re.S)
_SOURCE = re.compile(r"""(\s(?:src|href|xlink:href)\s*=\s*)("[^"]*"|'[^']*'|[^\s>]+)""", re.I)
_CSS_URL = re.compile(r"""\burl\(("[^"]*"|'[^']*'|[^()]*)\)""", re.I)


def inline_assets(template: str, order: AttemptSpec, warn: Callable[[str, str], None]) -> str:
    files = order.bundle and Assets(order.bundle)
    room = order.limits.request_mb * MB

    def address(given: str, resource_type: str) -> str | None:
        """The `data:` URL to put in its place, or None to leave it."""
        nonlocal room
        given = html.unescape(given).strip().strip("\"'")
        if not given or given.lower().startswith(("data:", "#")):
            return None
        url = URL(given, ORIGIN).href if URL.can_parse(given, ORIGIN) else given
        if not files or (url.startswith("http") and not url.startswith(ORIGIN)) or resource_type == "stylesheet":
            warn("resource_failed", f"A header or footer cannot load {given}. Put it in the template itself.")
            return "data:,"
        if not url.startswith(ORIGIN) or not (found := files.find(url, resource_type)):
            raise JobFailed(missing_asset_failure(url))
        if (room := room - len(found[1])) < 0:
            raise limit_exceeded(
                "request_mb", order.limits.request_mb, "A header or footer is too large with its assets"
            )
        return f"data:{found[0].replace(' ', '')};base64,{base64.b64encode(found[1]).decode()}"

    def in_css(match: re.Match[str]) -> str:
        return f"url({url})" if (url := address(match[1], "image")) else match[0]

    def in_markup(match: re.Match[str]) -> str:
        text = match[0]
        if text.startswith("<!--"):
            return text
        if tag := re.match(r"<(img|image|link)\s", text, re.I):
            kind = "stylesheet" if tag[1].lower() == "link" else "image"
            text = _SOURCE.sub(lambda it: f'{it[1]}"{url}"' if (url := address(it[2], kind)) else it[0], text)
        return _CSS_URL.sub(in_css, text)

    return _MARKUP.sub(in_markup, template)
