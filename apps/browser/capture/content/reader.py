"""Captures a page's content in the format that the job asks for."""

import asyncio
from functools import partial

from apps.browser.capture.adjustments.adjuster import PageAdjuster
from apps.browser.capture.content.block_redaction import redact_blocks
from apps.browser.capture.content.blocks import Block, BlockReader
from apps.browser.capture.content.html import read_html
from apps.browser.capture.content.plain_text import write_plain_text
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.tab import Tab
from apps.jobspec.outputs import Content

ARTIFACTS = {
    "html": ("page.html", "text/html; charset=utf-8"),
    "text": ("content.txt", "text/plain; charset=utf-8"),
    "markdown": ("content.md", "text/markdown; charset=utf-8"),
}
"""The name and the content type of each format's artifact."""


async def read_content(tab: Tab, options: Content, builder: OutcomeBuilder, adjuster: PageAdjuster) -> bytes:
    if options.format == "html":
        html = await adjuster.run(partial(read_html, tab, builder))
        return builder.redact_and_warn(html, "the content").encode()
    reader = BlockReader(tab, bool(builder.redact))
    blocks = await adjuster.run(reader.read)
    has_secret = bool(builder.redact) and await asyncio.to_thread(redact_blocks, blocks, builder.redact)
    if has_secret or reader.has_typed_secret:
        builder.warn_redacted("the content")
    return (await asyncio.to_thread(write_plain_text if options.format == "text" else _write_markdown, blocks)).encode()


def _write_markdown(blocks: list[Block]) -> str:
    # Imported here, so that only a worker that writes Markdown loads the converter.
    from apps.browser.capture.content.markdown import write_markdown  # noqa: PLC0415

    return write_markdown(blocks)
