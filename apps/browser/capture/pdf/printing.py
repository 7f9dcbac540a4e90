"""Prints a page to PDF. The page's own `@page` rules apply, unless the job overrides them."""

import asyncio
import base64
import math
import re
from typing import Any

from apps.browser.capture.adjustments import fixed_bars
from apps.browser.capture.adjustments.adjuster import PageAdjuster
from apps.browser.capture.embedded_pdfs import warn_about_embedded_pdfs
from apps.browser.capture.pdf import header_footer, iframe_pictures, metadata, print_layout, webgl
from apps.browser.capture.pdf.header_footer import HeaderAndFooter
from apps.browser.capture.pdf.single_page import PROBE_OPTIONS, SinglePagePrinter
from apps.browser.capture.render_wait import RenderWaiter
from apps.browser.capture.screenshot import Screenshotter
from apps.browser.capture.scroll_through import load_whole_page
from apps.browser.capture.secret_masking import mask_secrets
from apps.browser.failures import job_failed
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page import scrolling
from apps.browser.page.tab import Tab
from apps.core.units import MB
from apps.jobspec.attempt import AttemptSpec
from apps.jobspec.outputs import PAPER_INCHES, PdfOptions, get_margin_error, orient_paper, to_inches

Paper = tuple[float, float]

MIN_FIT_SCALE = 0.3
"""Content that is too wide is shrunk to fit, but to no smaller a scale than this."""

_READ_BYTES = 4 * MB
_SET_STYLESHEET = """css => {
  if (!globalThis.sheet) globalThis.sheet = new CSSStyleSheet();
  sheet.replaceSync(css);
  if (!document.adoptedStyleSheets.includes(sheet)) document.adoptedStyleSheets.push(sheet);
}"""


async def print_page(
    tab: Tab,
    options: PdfOptions,
    spec: AttemptSpec,
    builder: OutcomeBuilder,
    adjuster: PageAdjuster,
    must_restore: bool,
) -> bytes:
    """Return the PDF. Without `must_restore` the page is left in its print style, which saves a layout."""
    media = spec.work.media
    given = {name: getattr(options, name) for name in options.get_set_fields("header_template", "footer_template")}
    filled = {name: header_footer.inline_assets(html, spec, tab.monitor.warn) for name, html in given.items()}
    if tab.until == "settled":  # as on a screen first: some charts draw nothing if they start in the print style
        await tab.settling.wait()
    await tab.wait_for_redirect()
    # Set before printing, so that fonts and images that only the print style uses are waited for.
    await tab.page.set_media(media=media or "print")
    await print_layout.begin(tab)
    loaded = await load_whole_page(adjuster, RenderWaiter(tab, options.animations), math.inf, from_top=True)
    screenshotter, has_iframes = Screenshotter(tab, builder, adjuster), bool(tab.page.main_frame.children)
    if loaded.has_plugin or has_iframes:
        await warn_about_embedded_pdfs(tab)
    if loaded.has_canvas or has_iframes:
        await webgl.prepare_canvases(adjuster.overrides, screenshotter, options.animations)
    if loaded.has_fixed:
        await fixed_bars.watch_printing(adjuster.overrides)
    await header_footer.load_fonts(tab, filled.values())
    async with mask_secrets(tab, builder, links=True):
        document = await metadata.read_document_info(tab, options)
        redacted = _redact_url_and_title(document, builder)
        templates = HeaderAndFooter(tab, redacted)
        # For a single page, these prints only choose the paper and the scale.
        first = options.model_copy(update=filled | (PROBE_OPTIONS if options.single_page else {}))
        data, fitted, paper = await _print_to_fit(tab, first, templates)
    chosen = options.model_copy(update=filled | {"scale": fitted.scale})

    async def print_masked(options: PdfOptions, page_height: float | None = None) -> bytes:
        async with mask_secrets(tab, builder, links=True):
            return await _print(tab, options, paper, templates, page_height)

    single_page = SinglePagePrinter(adjuster.overrides, print_masked)

    async def print_again(**changed: Any) -> bytes:
        again = chosen.model_copy(update=changed)
        return await (single_page.print(again) if options.single_page else print_masked(again))

    if options.single_page:
        paper = paper or _read_paper_size(data)
        await single_page.prepare(chosen, paper[1])
        data = await print_again()
    if loaded.has_fixed:
        paper_height = _read_paper_size(data)[1] / to_inches(chosen.scale or 1)
        data = await fixed_bars.uncover_printed_text(adjuster.overrides, data, paper_height, print_again)
    if blank := await iframe_pictures.find_unprintable(tab):
        data = await iframe_pictures.print_with_screenshots(tab, blank, screenshotter, options.animations, print_again)
    if must_restore:
        await print_layout.end(tab)
    texts = f"{options.header_template} {options.footer_template}"
    data, has_secret = await asyncio.to_thread(metadata.update_pdf, data, options, document, builder.redact)
    if has_secret or any(re.search(rf"\b{name}\b", texts) for name in redacted):
        builder.warn_redacted("a PDF")
    if media is None and must_restore:
        await tab.page.set_media(media="")
    return data


def _redact_url_and_title(document: metadata.DocumentInfo, builder: OutcomeBuilder) -> dict[str, str]:
    """Return the redacted `url` and `title` of the page, if they hold a secret. An untitled page's title is its URL."""
    names = {"url": document.url, "title": document.title or document.url}
    return {name: redacted for name, text in names.items() if (redacted := builder.redact(text)) != text}


async def _print_to_fit(
    tab: Tab, options: PdfOptions, templates: HeaderAndFooter
) -> tuple[bytes, PdfOptions, Paper | None]:
    """Print, and print again if the paper must be rotated, more elements expanded or the content scaled down.

    Return the PDF with the options and the paper that produced it.
    """
    paper = options.paper
    if options.scale not in (None, 1):
        await print_layout.prepare_to_scale(tab)
    data = await _print(tab, options, paper, templates)
    if paper is None and (rotated := orient_paper(_read_paper_size(data), options.landscape)) != _read_paper_size(data):
        data = await _print(tab, options, paper := rotated, templates)
    if (printed := await print_layout.measure(tab, open_more=True)).opened:
        data = await _print(tab, options, paper, templates)
        printed = await print_layout.measure(tab)
    if _were_margins_dropped(printed, _read_paper_size(data), options):
        raise job_failed("capture_failed", "`margin` leaves no room on the paper that the page's CSS chooses.")
    may_shrink = printed.too_wide and options.scale is None and not printed.intended
    if may_shrink and (scale := 0.98 * printed.width / printed.needed) >= MIN_FIT_SCALE:
        await print_layout.prepare_to_scale(tab)
        smaller = await _print(tab, shrunk := options.model_copy(update={"scale": scale}), paper, templates)
        # Content that is positioned relative to the edge does not fit at any scale.
        if not (fitted := await print_layout.measure(tab)).too_wide:
            data, printed, options = smaller, fitted, shrunk
    if printed.too_wide:
        tab.monitor.warn(
            "content_clipped",
            f"The content is {printed.needed:.0f} px wide and the paper holds {printed.width:.0f}. "
            "A smaller `scale`, `landscape` or a larger paper shows more of it.",
        )
    if printed.hidden or await scrolling.has_frame_with_hidden_overflow(tab):
        tab.monitor.warn("content_clipped", "Part of the page is hidden in an element or frame that scrolls or clips.")
    return data, options, paper


def _were_margins_dropped(printed: print_layout.PrintMeasurement, paper: Paper, options: PdfOptions) -> bool:
    """Detect that the margins did not fit the page's own paper. Chromium then uses our paper, with no margins."""
    used = (to_inches(length * (options.scale or 1)) for length in (printed.width, printed.height))
    is_filled = all(abs(length - side) < 0.03 for length, side in zip(used, paper, strict=True))
    return is_filled and any(length > 1 for length in options.margins.values()) and not options.paper


def _read_paper_size(pdf: bytes) -> Paper:
    """Read the paper size from the PDF, since CSS has too many ways to set it."""
    box = re.search(rb"/MediaBox \[0 0 ([\d.]+) ([\d.]+)\]", pdf)
    assert box
    return float(box[1]) / 72, float(box[2]) / 72


async def _print(
    tab: Tab, options: PdfOptions, paper: Paper | None, templates: HeaderAndFooter, page_height: float | None = None
) -> bytes:
    """Print once. With `page_height` the page has that height, while media queries still see the paper."""
    width, height = paper or orient_paper(PAPER_INCHES["A4"], options.landscape)
    margins = options.margins
    arguments = await templates.build_print_arguments(options, margins, width)
    # The page's CSS overrides Chromium's print options, so apply ours as CSS too.
    rules = [f"margin-{side}:{length}in !important" for side, length in margins.items()]
    rules += [f"size:{width}in {page_height or height}in !important"] if paper else []
    if rules:
        await tab.call(_SET_STYLESHEET, f"@page{{{';'.join(rules)}}}")
    arguments |= dict.fromkeys(("marginTop", "marginRight", "marginBottom", "marginLeft"), 0)
    arguments |= {
        "paperWidth": width,
        "paperHeight": height,
        "preferCSSPageSize": True,
        "printBackground": options.print_background,
        "scale": options.scale or 1,
        "pageRanges": options.page_ranges or "",
        "generateTaggedPDF": options.is_tagged,
        "generateDocumentOutline": options.outline,
        "transferMode": "ReturnAsStream",
    }
    data = await _read_stream(tab, (await tab.session.send("Page.printToPDF", arguments))["stream"])
    if rules:
        await tab.call(_SET_STYLESHEET, "")
    if fault := get_margin_error(margins, paper or orient_paper(_read_paper_size(data), options.landscape)):
        raise job_failed("capture_failed", fault)
    return data


async def _read_stream(tab: Tab, handle: str) -> bytes:
    """Read a PDF in parts, so that a large one does not hold up the other jobs that share the browser's pipe."""
    parts = []
    try:
        while True:
            part = await tab.session.send("IO.read", {"handle": handle, "size": _READ_BYTES})
            parts.append(base64.b64decode(part["data"]) if part.get("base64Encoded") else part["data"].encode())
            if part["eof"]:
                return b"".join(parts)
    finally:
        tab.session.post("IO.close", {"handle": handle})
