"""Prints a page to PDF. The page's own `@page` rules hold, except where the job says otherwise."""

import asyncio
import contextlib
import math
import re
from functools import partial
from typing import Any, Literal

from apps.browser.capture import pdf_header_footer, pdf_iframes, print_layout
from apps.browser.capture.render_wait import RenderWaiter
from apps.browser.capture.screenshot import Screenshotter
from apps.browser.capture.secret_masking import mask_secrets
from apps.browser.failures import job_failed
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page import scrolling
from apps.browser.page.tab import Tab
from apps.jobspec.attempt import AttemptSpec, get_effective_device
from apps.jobspec.outputs import PAPER_INCHES, PdfOptions, get_margin_error, orient_paper, to_inches

Paper = tuple[float, float]

MIN_FIT_SCALE = 0.3
"""Content that is too wide is shrunk to fit, but to no smaller a scale than this."""

_FRAMES_S = 2
_TEMPLATE_INSET_INCHES = 0.4
"""Chromium's distance from the paper's edge to a template, and a gap between that and the content."""
# Chromium sets a template in a font too small to see, as wide as its text, and with no backgrounds.
_TEMPLATE = (
    '<div style="box-sizing:border-box;width:100%;padding:0 {right}in 0 {left}in;font:12px sans-serif;'
    'display:flow-root;print-color-adjust:exact">{html}</div>'
)
_SET_STYLESHEET = """css => {
  if (!globalThis.sheet) globalThis.sheet = new CSSStyleSheet();
  sheet.replaceSync(css);
  if (!document.adoptedStyleSheets.includes(sheet)) document.adoptedStyleSheets.push(sheet);
}"""
_CSS_MARGINS = """() => {
  const margins = {};
  const read = holder => {
    try {
      for (const rule of holder.cssRules) {
        if (!(rule instanceof CSSPageRule)) read(rule.styleSheet ?? rule);
        else if (!rule.selectorText)
          for (const side of ["top", "right", "bottom", "left"])
            margins[side] = rule.style.getPropertyValue(`margin-${side}`) || margins[side];
      }
    } catch {}  // a rule with no rules in it, or a sheet of another origin
  };
  [...document.styleSheets].forEach(read);
  return margins;
}"""
_URL_AND_TITLE = "() => ({url: location.href, title: document.title || location.href})"
# Chromium overwrites every element of these classes, so they and the rules that style them get another.
_FILL = """texts => {
  for (const [name, text] of Object.entries(texts)) {
    for (const it of document.querySelectorAll(`.${name}`)) {
      it.classList.replace(name, `filled-${name}`);
      it.textContent = text;
    }
    for (const it of document.querySelectorAll("style"))
      it.textContent = it.textContent.replace(new RegExp(`\\\\.${name}(?![\\\\w-])`, "g"), `.filled-${name}`);
  }
  const broken = [...document.images].some(it => it.src && it.src !== "data:," && !it.naturalWidth);
  return {html: document.body.innerHTML, height: document.body.offsetHeight, broken};
}"""
_TITLE = re.compile(rb"/Title (?:\((?:\\.|[^\\)])*\)|<[0-9A-Fa-f]*>)", re.S)


async def print_page(tab: Tab, options: PdfOptions, order: AttemptSpec, report: OutcomeBuilder) -> bytes:
    media = order.work.media
    given = {name: getattr(options, name) for name in options.get_set_fields("header_template", "footer_template")}
    filled = {name: pdf_header_footer.inline_assets(html, order, tab.watch.warn) for name, html in given.items()}
    # Set ahead of printing, so that the fonts and images which only the print style uses are waited for.
    await _emulate_media(tab, "screen" if media == "screen" else "print")
    await print_layout.begin(tab)
    await RenderWaiter(tab, options.animations).wait_for_page(math.inf)
    redacted = await _redact_url_and_title(tab, report)
    async with mask_secrets(tab, report, links=True):
        data, chosen, paper = await _print_to_fit(tab, options.model_copy(update=filled), redacted)

    async def again(**changed: Any) -> bytes:
        async with mask_secrets(tab, report, links=True):
            return await _print(tab, chosen.model_copy(update=changed), paper, redacted)

    if blank := await pdf_iframes.find_unprintable(tab):
        camera = Screenshotter(get_effective_device(order), order.limits, report)
        data = await pdf_iframes.print_with_screenshots(
            tab, blank, camera, options.animations, partial(again, page_ranges="1"), again
        )
    await print_layout.end(tab)
    texts = f"{options.header_template} {options.footer_template}"
    if "title" in redacted or any(re.search(rf"\b{name}\b", texts) for name in redacted):
        report.warn_redacted("a PDF")
    if "title" in redacted:  # blanked to the same length, since a PDF lists the offset of each object
        data = _TITLE.sub(lambda title: b" " * len(title[0]), data, count=1)
    if media is None:
        await _emulate_media(tab, "null")
    return data


async def _emulate_media(tab: Tab, media: Literal["screen", "print", "null"]) -> None:
    """Playwright waits for every frame. One that spins never answers, and the others have been told by then."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_FRAMES_S if tab.page.main_frame.child_frames else None):
            await tab.page.emulate_media(media=media)


async def _redact_url_and_title(tab: Tab, report: OutcomeBuilder) -> dict[str, str]:
    """What to print for the page's `url` and `title`, if they hold a secret. An untitled page goes by its URL."""
    names = await tab.call(_URL_AND_TITLE) if report.redact else {}
    return {name: shown for name, text in names.items() if (shown := report.redact(text)) != text}


async def _print_to_fit(
    tab: Tab, options: PdfOptions, redacted: dict[str, str]
) -> tuple[bytes, PdfOptions, Paper | None]:
    """Prints again where a print shows that the paper must be turned, more must be opened, or all must shrink.

    Returns the print with the options and the paper that gave it.
    """
    paper = options.paper
    if options.scale not in (None, 1):
        await print_layout.prepare_to_scale(tab)
    data = await _print(tab, options, paper, redacted)
    if paper is None and (wanted := orient_paper(_read_paper_size(data), options.landscape)) != _read_paper_size(data):
        data = await _print(tab, options, paper := wanted, redacted)
    if (printed := await print_layout.measure(tab, open_more=True)).opened:
        data = await _print(tab, options, paper, redacted)
        printed = await print_layout.measure(tab)
    if _were_margins_dropped(printed, _read_paper_size(data), options):
        raise job_failed("capture_failed", "`margin` leaves no room on the paper that the page's CSS chooses.")
    may_shrink = printed.too_wide and options.scale is None and not printed.meant
    if may_shrink and (scale := 0.98 * printed.width / printed.needed) >= MIN_FIT_SCALE:
        await print_layout.prepare_to_scale(tab)
        smaller = await _print(tab, shrunk := options.model_copy(update={"scale": scale}), paper, redacted)
        # What is placed beyond the edge, wherever that is, fits at no scale.
        if not (fitted := await print_layout.measure(tab)).too_wide:
            data, printed, options = smaller, fitted, shrunk
    if printed.too_wide:
        tab.watch.warn(
            "content_clipped",
            f"The content is {printed.needed:.0f} px wide and the paper holds {printed.width:.0f}. "
            "A smaller `scale`, `landscape` or a larger paper shows more of it.",
        )
    if printed.hidden or await scrolling.has_frame_with_hidden_overflow(tab):
        tab.watch.warn("content_clipped", "Part of the page is hidden in an element or frame that scrolls or clips.")
    return data, options, paper


def _were_margins_dropped(printed: print_layout.PrintMeasurement, paper: Paper, options: PdfOptions) -> bool:
    """Where margins do not fit the page's own paper, Chromium falls back on ours with none."""
    used = (to_inches(length * (options.scale or 1)) for length in (printed.width, printed.height))
    is_filled = all(abs(length - side) < 0.03 for length, side in zip(used, paper, strict=True))
    return is_filled and any(length > 1 for length in options.margins.values()) and not options.paper


def _read_paper_size(pdf: bytes) -> Paper:
    """CSS has many ways to choose a size, and the printed page is the one place that tells the result."""
    box = re.search(rb"/MediaBox \[0 0 ([\d.]+) ([\d.]+)\]", pdf)
    assert box
    return float(box[1]) / 72, float(box[2]) / 72


async def _print(tab: Tab, options: PdfOptions, paper: Paper | None, redacted: dict[str, str]) -> bytes:
    width, height = paper or orient_paper(PAPER_INCHES["A4"], options.landscape)
    margins = options.margins
    arguments = await _fit_templates(tab, options, margins, width, redacted)
    # Chromium lets the page's CSS win over its own print options, so ours are CSS too.
    rules = [f"margin-{side}:{length}in !important" for side, length in margins.items()]
    rules += [f"size:{width}in {height}in !important"] if paper else []
    if rules:
        await tab.call(_SET_STYLESHEET, f"@page{{{';'.join(rules)}}}")
    data = await tab.page.pdf(
        width=f"{width}in",
        height=f"{height}in",
        prefer_css_page_size=True,
        print_background=options.print_background,
        scale=options.scale,
        page_ranges=options.page_ranges,
        **arguments,
    )
    if rules:
        await tab.call(_SET_STYLESHEET, "")
    if fault := get_margin_error(margins, paper or orient_paper(_read_paper_size(data), options.landscape)):
        raise job_failed("capture_failed", fault)
    return data


async def _fit_templates(
    tab: Tab, options: PdfOptions, margins: dict[str, float], width: float, redacted: dict[str, str]
) -> dict[str, Any]:
    """Adds room for the header and footer to `margins`, on each side where the job has set none."""
    if not (options.header_template or options.footer_template):
        return {}
    css: dict[str, float] = {}
    for side, length in (await tab.call(_CSS_MARGINS)).items():
        with contextlib.suppress(ValueError):
            css[side] = to_inches(length or "")
    sides = {side: (css | margins).get(side) or _TEMPLATE_INSET_INCHES for side in ("left", "right")}
    # Chromium fills a template that is left empty with the date and title.
    arguments: dict[str, Any] = {"display_header_footer": True, "header_template": "<p>", "footer_template": "<p>"}
    for side, name in (("top", "header_template"), ("bottom", "footer_template")):
        if html := getattr(options, name):
            arguments[name] = _TEMPLATE.format(html=html, **sides)
            if redacted or side not in margins or "data:" in html:
                arguments[name], height = await _lay_out_template(tab, arguments[name], width, redacted)
                margins.setdefault(side, max(height + _TEMPLATE_INSET_INCHES, css.get(side, 0)))
    return arguments


async def _lay_out_template(tab: Tab, template: str, width: float, texts: dict[str, str]) -> tuple[str, float]:
    """The template with `texts` filled in, and its height on a blank page, out of reach of the document's styles."""
    tab.watch.own_pages += 1
    page = await tab.page.context.new_page()
    try:
        await page.set_content(f'<!doctype html><body style="margin:0;width:{width}in">{template}')
        laid_out = await page.evaluate(_FILL, texts)
        if laid_out["broken"]:
            tab.watch.warn("resource_failed", "A header or footer has an image that the browser cannot read.")
        return laid_out["html"], to_inches(max(16, laid_out["height"]))
    finally:
        await page.close()
        tab.watch.own_pages -= 1
