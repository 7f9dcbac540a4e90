"""Sets a PDF's metadata, corrects the titles of its bookmarks, and hides secrets in its tags."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import partial

from apps.browser.capture.pdf.pdf_file import STRING, PdfFile, decode_text, encode_text
from apps.browser.capture.secret_masking import replace_with_dots
from apps.browser.page.scripts import ELEMENTS
from apps.browser.page.tab import Tab
from apps.jobspec.outputs import MAX_METADATA_LENGTH, PdfMetadata, PdfOptions
from apps.jobspec.redaction import Redactor

_READ_DOCUMENT = f"""withHeadings => {{
  {ELEMENTS}
  const html = document.documentElement;
  const clean = text => text.replace(/[ \\t\\n\\r\\f]+/g, " ").trim().toWellFormed();
  const authors = [...document.querySelectorAll("meta[name=author i]")].map(meta => clean(meta.content ?? ""));
  const headings = withHeadings ? elements().filter(one => one.matches("h1, h2, h3, h4, h5, h6, [role=heading]")) : [];
  return {{
    url: location.href,
    title: document.title,
    author: [...new Set(authors.filter(Boolean))].join(", ").slice(0, 1e6).toWellFormed(),
    language: html?.getAttribute("lang") || html?.getAttribute("xml:lang") || document.body?.lang || "",
    headings: headings.map(heading => clean(heading.innerText ?? "").replaceAll("\\xad", "")),
  }};
}}"""
# The entries in which Chromium writes an element's accessible name, its language, or a heading's text.
_TAG_TEXT = re.compile(rb"/(?:Alt|Desc|Lang|Summary|Title) (%b)" % STRING, re.S)
_BULLET = b"\x80"  # in PDFDocEncoding


@dataclass(frozen=True)
class DocumentInfo:
    url: str
    title: str
    author: str
    language: str
    headings: list[str]


async def read_document_info(tab: Tab, options: PdfOptions) -> DocumentInfo:
    return DocumentInfo(**await tab.call(_READ_DOCUMENT, options.outline))


def update_pdf(data: bytes, options: PdfOptions, document: DocumentInfo, redact: Redactor) -> tuple[bytes, bool]:
    """Return the finished PDF, and whether a secret was hidden in it."""
    file = PdfFile(data)
    info, catalog = (file.follow(file.trailer, key) for key in ("Info", "Root"))
    # Some builds use the URL as the title of an untitled document.
    defaults = {"title": file.get_text(info, "Title") if document.title else "", "author": document.author}
    texts = defaults | (options.metadata or PdfMetadata()).model_dump(exclude_none=True)
    redacted = {name: redact(text) for name, text in texts.items()}
    for name, text in redacted.items():
        file.set_text(info, name.capitalize(), text[:MAX_METADATA_LENGTH])
    if options.is_tagged and document.language:  # Chromium reads neither `xml:lang` nor the body's `lang`
        file.set_text(catalog, "Lang", document.language.strip())
    if options.is_tagged and texts["title"] and b"/ViewerPreferences" not in file.read(catalog):
        file.add_entry(catalog, b"/ViewerPreferences <</DisplayDocTitle true>>")
    if options.outline:
        _correct_bookmarks(file, catalog, document.headings)
    data = file.to_bytes()
    masked = _TAG_TEXT.sub(partial(_mask_entry, redact), data) if redact and options.is_tagged else data
    return masked, redacted != texts or masked != data


def _correct_bookmarks(file: PdfFile, catalog: int, headings: list[str]) -> None:
    """Give each bookmark its heading's text.

    Chromium takes a title from the text as it is painted. So it joins lines without a space, reverses the words of
    right-to-left text, and repeats text that has a shadow.
    """
    by_text = {_remove_spaces(heading): heading for heading in headings}
    by_letters = defaultdict(set)
    for heading in headings:
        by_letters[_count_letters(heading)].add(heading)
    pending = [file.follow(file.read(catalog), "Outlines", "First")]
    while pending:
        if not (number := pending.pop()):
            continue
        pending += [file.follow(file.read(number), key) for key in ("First", "Next")]
        title = file.get_text(number, "Title")
        if heading := by_text.get(_remove_spaces(title), ""):
            file.set_text(number, "Title", heading)
        elif (letters := _count_letters(title)) and len(similar := by_letters[letters]) == 1:
            file.set_text(number, "Title", *similar)


def _remove_spaces(text: str) -> str:
    return "".join(text.split())


def _count_letters(text: str) -> frozenset[tuple[str, int]]:
    """Return a key that is the same for a text in any order, and repeated any number of times."""
    counts = Counter(filter(str.isalnum, text))
    repeats = math.gcd(*counts.values())
    return frozenset((letter, count // repeats) for letter, count in counts.items())


def _mask_entry(redact: Redactor, entry: re.Match[bytes]) -> bytes:
    """Replace the secrets in an entry with dots. Its length stays the same, so that every object keeps its offset."""
    key, string = entry[0].removesuffix(entry[1]), entry[1]
    text = decode_text(string)
    if (masked := replace_with_dots(text, redact.find_spans(text))) == text:
        return entry[0]
    if string.startswith(b"<"):
        return (key + encode_text(masked)).ljust(len(entry[0]))
    literal = _BULLET.join(re.sub(rb"[\\()]", rb"\\\g<0>", part.encode()) for part in masked.split("•"))
    return (b"%b(%b)" % (key, literal)).ljust(len(entry[0]))
