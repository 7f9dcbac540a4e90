"""Detects that none of a page's scripts can run again, so that the wait for a late redirect can be skipped.

It reads the response bodies, since a script can remove itself from the document. A false negative costs only that wait,
so anything that might register a callback counts as one.
"""

import asyncio
import re

from apps.browser.cdp.frame import Frame
from apps.browser.cdp.network import Request

MAX_DOCUMENT_BYTES = 200_000
# Timer ids and animation frame ids each start at 1, and all of a document's JavaScript worlds share them.
GET_STATE_IF_IDLE = """() => {
  const isFirst = setTimeout(() => 0) === 1 && requestAnimationFrame(() => 0) === 1;
  return isFirst && !window.length ? globalThis.getRenderState?.() : null;
}"""

_MAX_SCRIPTS = 4
_MAX_SCRIPT_BYTES = 5000
_STATIC_TYPES = ("document", "stylesheet", "image", "font", "script")
_SCRIPT = re.compile(rb"<script.*?(?:</script[\s/>]|\Z)", re.I | re.S)
_HANDLER = re.compile(rb"""[\s"'/]on[a-z]{3,40}\s{0,40}=|\0""", re.I)
# The ways to create a callback, to register one other than with a timer, and to hide a script's text from this check. A
# method has no keyword: it shows only by the brace after its parameters, or by a comment between the two.
_CALLBACK = re.compile(
    rb"function|=>|\bclass\b|bind|await|import|eval|then|catch|finally|listener|observer|schedul|\bon[a-z]{3}"
    rb"|\)\s*(?:\{|/[/*])|data:|blob:|<!--|&#|\0",
    re.I,
)


class PageSources:
    """The latest document that a page has requested and its scripts, while they are few and small enough to read."""

    def __init__(self) -> None:
        self.are_readable = True
        self._document: Request | None = None
        self._scripts: list[Request] = []

    def record_request(self, resource_type: str) -> None:
        self.are_readable &= resource_type in _STATIC_TYPES

    def record_response(self, request: Request) -> None:
        if not self.are_readable:
            return
        if request.resource_type == "document" and not 300 <= request.status < 400:
            self.are_readable, self._document = self._document is None, request
        elif request.resource_type == "script":
            length = request.response_headers.get("content-length", "")
            self._scripts.append(request)
            is_small = len(length) < 10 and length.isdecimal() and int(length) <= _MAX_SCRIPT_BYTES
            self.are_readable = is_small and len(self._scripts) <= _MAX_SCRIPTS

    def are_of(self, frame: Frame) -> bool:
        """Return false if the request gave the frame no document, as a download does."""
        return self._document is not None and self._document.loader_id == frame.loader_id

    async def have_no_callbacks(self, within_s: float) -> bool:
        """Return true if no source can register a callback. The timeout is for a worker's script, which may hang."""
        if not self._document:
            return False
        requests = (self._document, *self._scripts)
        bodies = asyncio.gather(*(request.read_body() for request in requests), return_exceptions=True)
        try:
            texts = [body for body in await asyncio.wait_for(bodies, within_s) if isinstance(body, bytes)]
        except TimeoutError:
            return False
        if len(texts) <= len(self._scripts):
            return False
        html, *scripts = texts
        return not (_HANDLER.search(html) or any(map(_CALLBACK.search, [*scripts, *_SCRIPT.findall(html)])))
