"""Prints a document on one page that is as long as its content.

Lengths such as `100vh` grow with the page, so the content would never fit. They are recorded on the ordinary paper and
fixed at those values. The content is then measured on the longest possible page, and printed on one that fits it.
"""

import math
from collections.abc import Awaitable, Callable
from typing import Any

from apps.browser.capture.adjustments.overrides import OVERRIDES, StyleOverrides
from apps.browser.capture.pdf.pdf_file import PdfFile
from apps.browser.capture.screen_query import SCREEN_QUERY
from apps.browser.failures import job_failed
from apps.browser.page.scripts import ELEMENTS
from apps.jobspec.outputs import MAX_PAPER_INCHES, PdfOptions

PrintWithHeight = Callable[[PdfOptions, float], Awaitable[bytes]]

PROBE_OPTIONS: dict[str, Any] = {"page_ranges": "1", "tagged": False, "outline": False}
"""For a print that is only measured. The whole document is laid out, but little of it is drawn."""

_MAX_PRINTS = 5
_SPARE_PIXELS = 2
"""Added below the content, since Chromium rounds the size of the page."""
_MAX_SPARE_PIXELS = 8
_NEVER_FITS = (
    "The content does not fit on a `single_page` of any length. "
    "It may be written vertically, or a script may resize it to the page."
)
_HELPERS = r"""
  const html = document.documentElement, page = document.scrollingElement ?? html;
  const parentOf = element => element.assignedSlot ?? element.parentElement ?? element.getRootNode().host;
  const isRoot = element => element === html || element === document.body;
  const listPseudoElements = element => ["::before", "::after"]
    .filter(pseudo => !/^(none|normal)$/.test(getComputedStyle(element, pseudo).content));
"""
_REMOVE_PAGE_BREAKS = """
  for (const element of elements()) for (const pseudo of ["", ...listPseudoElements(element)]) {
    const style = getComputedStyle(element, pseudo);
    for (const name of ["break-before", "break-after"])
      if (/^(page|left|right|recto|verso)$/.test(style[name])) override(element, {[name]: "auto"}, pseudo);
    if (style.page !== "auto") override(element, {page: "auto"}, pseudo);
  }
"""
# `computedStyleMap` resolves viewport units, and keeps `auto` and percentages. A pseudo-element has no such map.
# Most of the time goes into reading it, so shorthands are used, and properties that do not apply are left out.
_FIX_LENGTHS = """
  const NAMES = `height min-height max-height width min-width max-width margin padding font-size line-height gap
    flex-basis transform translate`.split(/\\s+/);
  const listNames = ({position, display}) => NAMES.concat(position === "static" ? [] : ["top", "bottom"],
    display.includes("grid") ? ["grid-template-rows", "grid-auto-rows"] : []);
  const readLengths = (element, pseudo, names) => {
    const style = getComputedStyle(element, pseudo), map = !pseudo && element.computedStyleMap(), values = {};
    for (const name of names ?? listNames(style)) values[name] = String(map ? map.get(name) : style[name]);
    return {element, pseudo, values, position: style.position, top: style.top, height: style.height};
  };
  const recordLengths = () => elements().filter(element => element.checkVisibility() && !element.ownerSVGElement)
    .flatMap(element => ["", ...listPseudoElements(element)].map(pseudo => readLengths(element, pseudo)));
  const findWrappers = (element = document.body) => {
    const children = [...element?.children ?? []].filter(child => child.offsetHeight);
    return [element, ...children.length === 1 ? findWrappers(children[0]) : []];
  };
  const fixLengths = (recorded, pageHeight) => {
    const wrappers = new Set(findWrappers());
    const changes = recorded.filter(({position}) => position !== "fixed").map(before => {
      const {element, pseudo, values} = before, now = readLengths(element, pseudo, Object.keys(values));
      const hasGrown = name => parseFloat(now[name]) > parseFloat(before[name]) + 1;
      const styles = Object.fromEntries(Object.entries(values).filter(([name, value]) => value !== now.values[name]));
      const isStretched = before.position === "absolute" && values.top !== "auto" && values.bottom !== "auto";
      if (hasGrown("height") && (isStretched || values.height.includes("%"))) styles.height = before.height;
      if (hasGrown("height") && values["min-height"].includes("%"))
        styles["min-height"] = `${Math.min(pageHeight, parseFloat(before.height))}px`;
      if (hasGrown("top") && before.position === "absolute" && (values.top.includes("%") || values.bottom !== "auto"))
        Object.assign(styles, {top: before.top, bottom: "auto", height: before.height});
      // Filling the window with what wraps all the content would only leave the end of the page blank.
      if (!pseudo && styles["min-height"] && (isRoot(element) || wrappers.has(element))) styles["min-height"] = "0";
      if (!pseudo && isRoot(element) && styles.height) styles.height = "auto";
      return {element, pseudo, styles};
    }).filter(({styles}) => Object.keys(styles).length);
    for (const {element, pseudo, styles} of changes) override(element, styles, pseudo);
    return changes.length > 0;
  };
"""
_FIND_END = """
  const findEnd = pageHeight => {
    const clipping = new Set(), fixed = new Set();
    let end = html.getBoundingClientRect().bottom + parseFloat(getComputedStyle(html).marginBottom) + scrollY;
    for (const element of elements()) {
      const {position, overflowY, display} = getComputedStyle(element), parent = parentOf(element);
      const escapes = position === "absolute" && isRoot(element.offsetParent);
      if (position === "fixed" && element.innerText?.trim())
        end = Math.max(end, Math.min(pageHeight, element.offsetHeight));
      if (position === "fixed" || fixed.has(parent)) fixed.add(element);
      else if (clipping.has(parent) && !escapes) clipping.add(element);
      else if (!isRoot(element) && element.checkVisibility()) {
        if (overflowY !== "visible" && display !== "inline") clipping.add(element);
        const {top, bottom} = element.getBoundingClientRect();
        const overflows = !clipping.has(element) && element.scrollHeight > element.clientHeight;
        end = Math.max(end, scrollY + bottom, overflows ? scrollY + top + element.scrollHeight : 0);
      }
    }
    return end;
  };
"""
_WATCH_PRINTING = f"""() => {{
  {ELEMENTS}{OVERRIDES}{_HELPERS}{_FIX_LENGTHS}{_FIND_END}{_REMOVE_PAGE_BREAKS}
  let recorded, ordinaryHeight, prints = 0;
  const query = {SCREEN_QUERY};
  query.onchange = ({{matches}}) => {{
    if (matches) return;
    if (++prints === 1) recorded = recordLengths(), ordinaryHeight = page.clientHeight;
    let hasChanged = prints === 2 && fixLengths(recorded, ordinaryHeight);
    // In quirks mode, `auto` fills the page. The counter makes this the latest rule, after those for fixed bars.
    for (const root of prints > 1 && document.compatMode === "BackCompat" ? [html, document.body ?? html] : [])
      if (String(root.computedStyleMap().get("height")) === "auto")
        override(root, {{height: "fit-content", "--print": prints}}), hasChanged = true;
    const isMeasured = prints > 2 || prints === 2 && !hasChanged;
    overrides.printedHeights = [page.clientHeight, isMeasured ? Math.max(10, findEnd(ordinaryHeight)) : 0];
  }};
  overrides.printedHeights = [0, 0];
  overrides.undo.push(() => query.onchange = null);
}}"""


class SinglePagePrinter:
    def __init__(self, overrides: StyleOverrides, print_with_height: PrintWithHeight) -> None:
        self._overrides = overrides
        self._print_with_height = print_with_height
        self._pixels_per_inch = 96.0
        self._height = 0.0
        """The page's height in inches, for the next print."""

    async def prepare(self, options: PdfOptions, paper_height: float) -> None:
        """Remove the document's page breaks, fix the lengths that depend on the page's height, and measure it."""
        await self._overrides.call(_WATCH_PRINTING)
        probe = options.model_copy(update=PROBE_OPTIONS)
        await self._print_with_height(probe, paper_height)
        ordinary, _ = await self._measure()
        # The height must differ from the paper's, which may itself be the maximum.
        self._height = MAX_PAPER_INCHES if paper_height < MAX_PAPER_INCHES - 10 else MAX_PAPER_INCHES + 10
        await self._print_with_height(probe, self._height)
        longest, content = await self._measure()
        if not content:  # that print fixed some lengths, after Chromium had chosen its scale
            await self._print_with_height(probe, self._height)
            longest, content = await self._measure()
        # This is not simply 96 / scale: Chromium also shrinks wide content by itself, and margins may be percentages.
        self._pixels_per_inch = (longest - ordinary) / (self._height - paper_height) or self._pixels_per_inch
        self._resize(content + _SPARE_PIXELS - longest)

    async def print(self, options: PdfOptions) -> bytes:
        """Print, and print again while the page does not fit the content, which may have changed."""
        has_misjudged = False
        for remaining in reversed(range(_MAX_PRINTS)):
            data = await self._print_with_height(options, self._height)
            available, content = await self._measure()
            missing = content + _SPARE_PIXELS - available
            if PdfFile(data).count_pages() == 1:
                if missing > -_MAX_SPARE_PIXELS or has_misjudged or not remaining:
                    return data
            elif content <= available:  # something that could not be measured, such as a pseudo-element, overflows
                has_misjudged, missing = True, max(available * 0.02, 50) * 2 ** (_MAX_PRINTS - 1 - remaining)
            self._resize(missing)
        raise job_failed("capture_failed", _NEVER_FITS)

    async def _measure(self) -> list[float]:
        """Return the heights of the page area and of the content in the latest print, in the document's pixels."""
        return list(await self._overrides.call("() => overrides.printedHeights"))

    def _resize(self, pixels: float) -> None:
        self._height += pixels / self._pixels_per_inch
        if self._height > MAX_PAPER_INCHES:
            raise job_failed(
                "capture_failed",
                f"The `single_page` would be about {math.ceil(self._height):,} inches long, and a PDF page can be at "
                f"most {MAX_PAPER_INCHES} inches (5,080 mm). Use a smaller `scale`, or leave out `single_page`.",
            )
