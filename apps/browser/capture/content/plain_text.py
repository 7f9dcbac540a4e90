"""Writes a page's blocks as plain text, with markers for list items and tabs between a table's cells."""

import itertools
import textwrap

from apps.browser.capture.content.blocks import IMAGE, TEXT, Block, Span


def write_plain_text(blocks: list[Block]) -> str:
    text = _write_blocks(blocks, "\n\n")
    return text and text + "\n"


def _write_blocks(blocks: list[Block], separator: str) -> str:
    return separator.join(filter(str.strip, map(_write_block, blocks)))


def _write_block(block: Block) -> str:
    match block["type"]:
        case "list":
            numbers = itertools.repeat(None) if block["start"] is None else itertools.count(block["start"])
            return "\n".join(filter(None, map(_write_item, block["items"], numbers)))
        case "quote":
            return textwrap.indent(_write_blocks(block["blocks"], "\n\n"), "    ")
        case "table":
            return "\n".join("\t".join(" ".join(_join(cell).split()) for cell in row) for row in block["rows"])
        case "pre":
            return _join(block["spans"])
    return "\n".join(line.rstrip() for line in _join(block.get("spans", [])).strip().split("\n"))


def _write_item(blocks: list[Block], number: int | None) -> str:
    marker, text = "- " if number is None else f"{number}. ", _write_blocks(blocks, "\n")
    return text and marker + textwrap.indent(text, " " * len(marker)).removeprefix(" " * len(marker))


def _join(spans: list[Span]) -> str:
    """Return the text of the spans. An image's alternative text is set off from its neighbours by a space."""
    spans = [span for span in spans if span[TEXT]]
    parts = [span[TEXT] for span in spans[:1]]
    for previous, span in itertools.pairwise(spans):
        needs_space = (previous[IMAGE] or span[IMAGE]) and (previous[TEXT][-1] + span[TEXT][0]).isalnum()
        parts.append(" " + span[TEXT] if needs_space else span[TEXT])
    return "".join(parts)
