"""Serves a submitted document and its assets to the page, from memory."""

import mimetypes
import posixpath
import unicodedata
from collections.abc import Callable
from urllib.parse import unquote, urlsplit

from playwright.async_api import Route

from apps.browser.order import Bundle
from apps.browser.outcome import ErrorKind, Failure

# Under .localhost plain http is a secure context, so the document has every API and may still load http:// images.
ORIGIN = "http://submitted.localhost/"

# Python's own table, and not the host's files, so that every host gives the same answer.
_TYPES = mimetypes.MimeTypes().types_map[True] | {
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".webp": "image/webp",
    ".woff": "font/woff",
    ".woff2": "font/woff2",
    ".ttf": "font/ttf",
    ".otf": "font/otf",
}


def content_type_of(name: str) -> str:
    return _TYPES.get(posixpath.splitext(name)[1].lower(), "application/octet-stream")


class BundleServer:
    def __init__(self, bundle: Bundle, abort: Callable[[Failure], None]) -> None:
        self._files = {_path(name): (content_type_of(name), data) for name, data in bundle.assets.items()}
        self._files["/"] = ("text/html", bundle.html)
        self._abort = abort

    async def serve(self, route: Route) -> None:
        path = _path(unquote(urlsplit(route.request.url).path))
        if path in self._files:
            content_type, data = self._files[path]
            await route.fulfill(body=data, content_type=content_type + _charset(content_type, data))
            return
        if path != "/favicon.ico":
            message = f"The document refers to `{path[1:]}`, which is not among its assets."
            self._abort(Failure(ErrorKind.APPLICATION, "asset_missing", message))
        await route.fulfill(status=404)


def _path(name: str) -> str:
    """macOS names files in decomposed Unicode, while the document that refers to them is usually composed."""
    return posixpath.normpath("/" + unicodedata.normalize("NFC", name).lstrip("/"))


def _charset(content_type: str, data: bytes) -> str:
    """HTML that came as a JSON string is UTF-8 whatever its `<meta>` says. Other bytes speak for themselves."""
    if not content_type.startswith("text/"):
        return ""
    try:
        data.decode()
    except UnicodeDecodeError:
        return ""
    return "; charset=utf-8"
