"""Serves a submitted document and its assets to the page, from memory."""

import mimetypes
import posixpath
import re
import unicodedata
from collections.abc import Callable
from urllib.parse import unquote, urlsplit

from apps.browser.page.interception import PausedRequest
from apps.core.failures import ErrorKind, Failure
from apps.egress.route_rules import SUBMITTED_HOST
from apps.jobspec.attempt import HtmlBundle

# Under .localhost plain http is a secure context, so the document has every API and may still load http:// images.
ORIGIN = f"http://{SUBMITTED_HOST}/"

# Python's built-in table and not the host's files, so that every host gives the same type.
_CONTENT_TYPES = mimetypes.MimeTypes().types_map[True] | {
    ".js": "text/javascript",
    ".mjs": "text/javascript",
    ".webp": "image/webp",
    ".woff": "font/woff",
    ".woff2": "font/woff2",
    ".ttf": "font/ttf",
    ".otf": "font/otf",
    ".md": "text/markdown",
    ".gz": "application/gzip",
    ".docx": "application/vnd.openxmlformats-officedocument.wordprocessingml.document",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    ".pptx": "application/vnd.openxmlformats-officedocument.presentationml.presentation",
    ".odt": "application/vnd.oasis.opendocument.text",
    ".ods": "application/vnd.oasis.opendocument.spreadsheet",
    ".odp": "application/vnd.oasis.opendocument.presentation",
    ".rtf": "application/rtf",
    ".epub": "application/epub+zip",
    ".ics": "text/calendar",
    ".7z": "application/x-7z-compressed",
    ".flac": "audio/flac",
    ".m4a": "audio/mp4",
    ".ogg": "audio/ogg",
}
_SVG = re.compile(rb"<svg[\s>]")
_UNKNOWN_TYPE = "application/octet-stream"


def guess_content_type(name: str) -> str:
    return _CONTENT_TYPES.get(posixpath.splitext(name)[1].lower(), _UNKNOWN_TYPE)


def missing_asset_failure(url: str) -> Failure:
    name = _get_url_path(url)[1:] if url.startswith(ORIGIN) else url
    advice = "" if url.startswith(ORIGIN) else " Give the file as an asset, and refer to it by that name."
    message = f"The document refers to `{name}`, which is not among its assets.{advice}"
    return Failure(ErrorKind.APPLICATION, "asset_missing", message)


class Assets:
    def __init__(self, bundle: HtmlBundle) -> None:
        self._files = {_normalize_path(name): (guess_content_type(name), data) for name, data in bundle.assets.items()}
        self._files["/"] = ("text/html", bundle.html)

    def find(self, url: str, resource_type: str = "other") -> tuple[str, bytes] | None:
        """Return an asset's type and bytes. `resource_type` overrides the extension, for names such as `style.php`."""
        if not (asset := self._files.get(_get_url_path(url))):
            return None
        content_type, data = asset
        is_markup = data[:1000].removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<")
        if resource_type in ("stylesheet", "script") and not content_type.endswith(("/json", "/css")):
            content_type = "text/css" if resource_type == "stylesheet" else "text/javascript"
        elif is_markup and resource_type == "image" and _SVG.search(data):
            content_type = "image/svg+xml"
        elif is_markup and resource_type == "document" and content_type == _UNKNOWN_TYPE:
            content_type = "text/html"
        return content_type + _get_charset_suffix(content_type, data), data


def serve_asset(assets: Assets, abort: Callable[[Failure], None], request: PausedRequest) -> bool:
    """Answer a request for the submitted document's origin. Return false for any other."""
    if request.has_response or not request.url.startswith(ORIGIN):
        return False
    if asset := assets.find(request.url, request.resource_type):
        request.fulfill(*asset)
        return True
    if _get_url_path(request.url) != "/favicon.ico":
        abort(missing_asset_failure(request.url))
    request.fulfill("text/plain", status=404)
    return True


def _get_url_path(url: str) -> str:
    return _normalize_path(unquote(urlsplit(url).path))


def _normalize_path(name: str) -> str:
    """Normalize to NFC: macOS decomposes file names, while the document that refers to them is usually composed."""
    return posixpath.normpath("/" + unicodedata.normalize("NFC", name).lstrip("/"))


def _get_charset_suffix(content_type: str, data: bytes) -> str:
    """Declare UTF-8 for text that is valid UTF-8. HTML from a JSON string is UTF-8 whatever its `<meta>` says."""
    if not content_type.startswith("text/"):
        return ""
    try:
        data.decode()
    except UnicodeDecodeError:
        return ""
    return "; charset=utf-8"
