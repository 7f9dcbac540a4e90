"""Writes a page's blocks as GitHub Flavored Markdown, by giving the converter plain HTML of them.

The converter escapes every character that can be Markdown syntax somewhere, so it would write `3\\.14` and `e\\-mail`.
Where such a character cannot be syntax, it is replaced with a Unicode noncharacter for the conversion.
"""

import html
import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

import html_to_markdown

from apps.browser.capture.content.blocks import IMAGE, LINK, MARKS, TEXT, Block, Span
from apps.browser.failures import job_failed
from apps.jobspec.redaction import PLACEHOLDER

_OPTIONS = html_to_markdown.ConversionOptions(
    autolinks=False,
    br_in_tables=True,
    bullets="-",
    compact_tables=True,
    escape_asterisks=True,
    escape_misc=True,
    escape_underscores=True,
    extract_metadata=False,
    preprocessing=html_to_markdown.PreprocessingOptions(enabled=False),
    sub_symbol="<sub>",
    sup_symbol="<sup>",
)
# The converter needs about 40 times its input in memory, so a long page is converted in parts.
_PART_LENGTH, _PART_ROWS = 200_000, 1000
_TAGS = {"b": "strong", "i": "em", "s": "del", "^": "sup", "_": "sub", "c": "code"}

_STAND_INS = {character: chr(0xFDD0 + index) for index, character in enumerate("-+=>#.)_&[]\\")}
_TO_STAND_INS = str.maketrans(_STAND_INS)
# The converter would escape the brackets of code in a link, where a backslash is shown as it is.
_IN_CODE = str.maketrans({"[": _STAND_INS["["], "]": _STAND_INS["]"], "\n": " "})
_BACKSLASH = _STAND_INS["\\"]
# What would start a list, a heading or a quotation, or underline the line before it.
_BLOCK_SYNTAX = re.compile(r"\s*(?:(?:[-+]|#+|\d+[.)])(?=\s|$)|>|[-=][-=\s]*$)")
_NOT_SYNTAX = re.compile(
    rf"[-+=>.)]|#(?=\s*[^#\s])|(?<=[^\W_])_+(?=[^\W_])|&(?![#\w]{{1,40}};)|{re.escape(PLACEHOLDER)}(?![(:])"
)
_SYNTAX_IN_ALT = re.compile(r"[*`<~]|(?<![^\W_])_|_(?![^\W_])")


class _Piece(NamedTuple):
    """A span with its HTML."""

    markup: str
    text: str
    marks: str
    link: str


def write_markdown(blocks: list[Block]) -> str:
    markup: list[str] = []
    parts, length = [], 0
    for block in blocks:
        is_long_table = len(block.get("rows", ())) > _PART_ROWS
        # Two lists that follow each other would become one, unless they are converted together.
        if is_long_table or (length > _PART_LENGTH and block["type"] != "list"):
            parts.append(_convert("".join(markup)))
            markup, length = [], 0
        if is_long_table:
            parts.append("\n".join(_convert_long_table(block)))
        else:
            markup.append(_to_html(block))
            length += len(markup[-1])
    text = "\n\n".join(filter(None, [*parts, _convert("".join(markup))]))
    return text and text + "\n"


def _convert(markup: str) -> str:
    try:
        text = html_to_markdown.convert(markup, _OPTIONS).content or ""
    except html_to_markdown.ConversionError as error:
        raise job_failed("capture_failed", "The page could not be converted to Markdown.") from error
    for character, stand_in in _STAND_INS.items():
        text = text.replace(stand_in, character)
    return text.strip("\n")


def _convert_long_table(table: Block) -> Iterator[str]:
    for start in range(0, len(table["rows"]), _PART_ROWS):
        part = table | {
            "rows": table["rows"][start : start + _PART_ROWS],
            "hasHeader": table["hasHeader"] and not start,
        }
        lines = _convert(_to_html(part))
        yield lines.split("\n", 2)[-1] if start else lines  # without the header and the line under it


def _to_html(block: Block) -> str:
    match kind := block["type"]:
        case "hr":
            return "<hr>"
        case "quote":
            return f"<blockquote>{''.join(map(_to_html, block['blocks']))}</blockquote>"
        case "list":
            is_numbered = block["start"] is not None
            items = "".join(_item_to_html(item) for item in block["items"] if item or is_numbered)
            return f'<ol start="{block["start"]}">{items}</ol>' if is_numbered else f"<ul>{items}</ul>"
        case "table":
            rows = [[_spans_to_html(cell, starts_line=False) for cell in row] for row in block["rows"]]
            # A table in Markdown must have a header. An empty one does not make a row of data look like one.
            header = rows.pop(0) if block["hasHeader"] else [""] * len(rows[0])
            body = "".join(f"<tr><td>{'</td><td>'.join(row)}</td></tr>" for row in rows)
            return f"<table><tr><th>{'</th><th>'.join(header)}</th></tr>{body}</table>"
        case "pre":
            language = f' class="language-{html.escape(block["language"])}"' if "language" in block else ""
            return f"<pre><code{language}>{html.escape(''.join(span[TEXT] for span in block['spans']))}</code></pre>"
    return f"<{kind}>{_spans_to_html(block['spans'], starts_line=kind == 'p')}</{kind}>"


def _item_to_html(blocks: list[Block]) -> str:
    """Return a list item. Its first paragraph gets no `<p>`, which would put blank lines between the items."""
    if blocks and blocks[0]["type"] == "p":
        return f"<li>{_spans_to_html(blocks[0]['spans'])}{''.join(map(_to_html, blocks[1:]))}</li>"
    return f"<li>{''.join(map(_to_html, blocks))}</li>"


def _spans_to_html(spans: list[Span], starts_line: bool = True) -> str:
    spans = [part for span in spans for part in _simplify_marks(span) if part[TEXT] or part[IMAGE]]
    if len(spans) == 1 and not (spans[0][MARKS] or spans[0][LINK]):  # most table cells
        return _span_to_html(spans[0], starts_line, starts_line)
    pieces, has_lines = [], starts_line
    for span, following in zip(spans, [*spans[1:], None], strict=False):
        markup = _span_to_html(span, starts_line, has_lines)
        if markup.endswith("!") and following and following[LINK] and not span[LINK] and "c" not in span[MARKS]:
            markup = f"{markup[:-1]}{_BACKSLASH}!"  # or it would turn the link into an image
        pieces.append(_Piece(markup, span[TEXT], "" if span[IMAGE] else span[MARKS], span[LINK]))
        starts_line = has_lines and (span[TEXT].rstrip(" ").endswith("\n") or (starts_line and span[TEXT].isspace()))
    return "".join(_link_to_html(url, list(run)) for url, run in itertools.groupby(pieces, lambda piece: piece.link))


def _simplify_marks(span: Span) -> list[Span]:
    """Remove the marks that Markdown cannot reliably express: emphasis on code, and emphasis across a line break."""
    text, marks, link, image = span
    if "c" in marks:
        return [[text, "c", link, image]]
    if marks and "\n" in text:
        return [[part, "" if part == "\n" else marks, link, image] for part in re.split("(\n)", text)]
    return [span]


def _link_to_html(url: str, pieces: list[_Piece]) -> str:
    markup = _apply_marks(pieces, "".join(_TAGS))
    is_blank = all(piece.text.isspace() for piece in pieces)
    return f'<a href="{html.escape(url)}">{markup}</a>' if url and not is_blank else markup


def _span_to_html(span: Span, starts_line: bool, has_lines: bool) -> str:
    if span[IMAGE]:
        alt = _SYNTAX_IN_ALT.sub(rf"{_BACKSLASH}\g<0>", span[TEXT])
        return f'<img src="{html.escape(span[IMAGE])}" alt="{html.escape(alt)}">'
    if "c" in span[MARKS]:
        return html.escape(span[TEXT].translate(_IN_CODE))
    lines = []
    for number, line in enumerate(span[TEXT].split("\n")):
        syntax = _BLOCK_SYNTAX.match(line) if (has_lines if number else starts_line) else None
        end = syntax.end() if syntax else 0
        lines.append(html.escape(line[:end] + _NOT_SYNTAX.sub(_to_stand_ins, line[end:]), quote=False))
    return "<br>".join(lines)


def _to_stand_ins(match: re.Match[str]) -> str:
    return match[0].translate(_TO_STAND_INS)


def _apply_marks(pieces: list[_Piece], marks: str, before: str = "", after: str = "") -> str:
    """Wrap each run of pieces that share a mark in that mark's element. `before` and `after` are their neighbours."""
    used = "".join(piece.marks for piece in pieces)
    if not (marks := "".join(mark for mark in marks if mark in used)):
        return "".join(piece.markup for piece in pieces)
    mark, tag, parts = marks[0], _TAGS[marks[0]], []
    runs = [list(run) for _, run in itertools.groupby(pieces, lambda piece: mark in piece.marks)]
    for index, run in enumerate(runs):
        left = runs[index - 1][-1].text[-1:] if index else before
        right = runs[index + 1][0].text[:1] if index + 1 < len(runs) else after
        if mark in run[0].marks and (mark not in "bis" or _can_emphasize(left, run, right)):
            parts.append(f"<{tag}>{_apply_marks(run, marks[1:])}</{tag}>")
        else:
            parts.append(_apply_marks(run, marks[1:], left, right))
    return "".join(parts)


def _can_emphasize(before: str, run: list[_Piece], after: str) -> bool:
    """Return false where Markdown would show the asterisks: between punctuation and a letter, as in `**Note:**text`."""
    edges = (before, run[0], run[0].text[:1]), (after, run[-1], run[-1].text[-1:])
    return not any(
        outside.isalnum() and not inside.isspace() and (len(piece.marks) > 1 or not inside.isalnum())
        for outside, piece, inside in edges
    )
