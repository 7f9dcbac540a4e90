"""Reads what a page shows as a list of blocks, from which its plain text and its Markdown are written.

Only the browser knows what is hidden, what is in a shadow root, and where CSS starts a new line. A block is one of:

    {"type": "p", "spans": [...]}, and the same for "h1" to "h6", and for "pre", which may have a "language"
    {"type": "list", "start": a number, or None for bullets, "items": [[block, ...], ...]}
    {"type": "quote", "blocks": [...]}
    {"type": "table", "hasHeader": bool, "rows": [[[span, ...], ...], ...]}, with equally many cells in each row
    {"type": "hr"}

A span is `[text, marks, link URL, image URL]`. Its marks are a string with a character for each style, such as "b".
"""

import asyncio
import contextlib
import json
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

from apps.browser.capture.secret_masking import TYPED_ATTRIBUTE, flag_typed_fields
from apps.browser.cdp.frame import Frame
from apps.browser.failures import best_effort, job_failed
from apps.browser.page.asset_server import ORIGIN
from apps.browser.page.tab import Tab
from apps.jobspec.redaction import PLACEHOLDER

Block = dict[str, Any]
Span = list[str]
TEXT, MARKS, LINK, IMAGE = range(4)

MAX_SIZE = 10_000_000
"""The most characters of text and URLs. Each span, list item and table cell counts as ten more."""

_FRAME_S = 10
_MAX_FRAME_DEPTH = 5
_READ_BLOCKS = (files(__package__) / "read_blocks.js").read_text(encoding="utf-8")
_SET_FRAME_ID = "(iframe, id) => void (globalThis.contentFrameIds ??= new WeakMap()).set(iframe, id)"


class BlockReader:
    def __init__(self, tab: Tab, has_secrets: bool) -> None:
        self._tab = tab
        self._has_secrets = has_secrets
        self._size_left = MAX_SIZE
        self.has_typed_secret = False
        """A field into which a step typed a secret has been replaced with the placeholder."""

    async def read(self) -> list[Block]:
        self._size_left, self.has_typed_secret = MAX_SIZE, False
        return await self._read_frame(self._tab.page.main_frame, 0)

    async def _read_frame(self, frame: Frame, depth: int) -> list[Block]:
        children = {child.id: child for child in frame.children if _has_document(child)}
        for child in children.values():
            async with best_effort(_FRAME_S):  # it has been removed
                await (await child.get_owner_element()).evaluate(_SET_FRAME_ID, child.id)
        async with flag_typed_fields(self._tab, frame) if self._has_secrets else contextlib.nullcontext():
            result = await frame.call(_READ_BLOCKS, self._size_left, ORIGIN, TYPED_ATTRIBUTE, PLACEHOLDER)
        if result is None:
            raise job_failed(
                "capture_failed",
                f"The page has more than {MAX_SIZE:,} characters, counting URLs and markup, which is the limit for "
                'text and Markdown. Leave parts out with `hide`, or use the format "html".',
            )
        self._size_left -= result["size"]
        self.has_typed_secret |= result["hasTypedSecret"]
        blocks: list[Block] = await asyncio.to_thread(json.loads, result["json"])
        for siblings in list(_iter_block_lists(blocks)) if '"type":"frame"' in result["json"] else ():
            siblings[:] = [inner for block in siblings for inner in await self._expand(block, children, depth)]
        return blocks

    async def _expand(self, block: Block, frames: dict[str, Frame], depth: int) -> list[Block]:
        """Return the blocks of the frame that a block stands for. Any other block stays."""
        if block["type"] != "frame":
            return [block]
        if not (frame := frames.get(block["id"])):
            return []
        if depth < _MAX_FRAME_DEPTH and frame not in self._tab.unresponsive_frames:
            async with best_effort(_FRAME_S):
                return await self._read_frame(frame, depth + 1)
        self._tab.monitor.warn("content_clipped", f"The frame {frame.url} could not be read, and is left out.")
        return []


def _has_document(frame: Frame) -> bool:
    return bool(frame.url) and not (frame.is_in_pdf_viewer or frame.url.startswith("chrome-error:"))


def _iter_block_lists(blocks: list[Block]) -> Iterator[list[Block]]:
    yield blocks
    for block in blocks:
        for inner in _get_inner_lists(block):
            yield from _iter_block_lists(inner)


def _get_inner_lists(block: Block) -> list[list[Block]]:
    return [block["blocks"]] if block["type"] == "quote" else block.get("items", [])


def iter_span_lists(blocks: list[Block]) -> Iterator[list[Span]]:
    """Yield the spans of each paragraph, heading, code block and table cell, in the order of reading."""
    for block in blocks:
        if "spans" in block:
            yield block["spans"]
        for row in block.get("rows", ()):
            yield from row
        for inner in _get_inner_lists(block):
            yield from iter_span_lists(inner)
