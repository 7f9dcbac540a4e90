"""Builds a PDF's header and footer from the job's templates."""

import base64
import contextlib
import html
import re
from collections.abc import Callable, Iterable
from typing import Any

from ada_url import URL

from apps.browser.cdp.javascript import call_function
from apps.browser.failures import limit_exceeded
from apps.browser.page.asset_server import ORIGIN, Assets, missing_asset_failure
from apps.browser.page.tab import Tab
from apps.core.failures import JobFailed
from apps.core.units import MB
from apps.jobspec.attempt import AttemptSpec
from apps.jobspec.outputs import PdfOptions, to_inches

_TEMPLATE_INSET_INCHES = 0.4
"""Chromium's distance from the paper's edge to a template, plus a gap between the template and the content."""
# By default Chromium renders a template in an unreadably small font, only as wide as its text, and without backgrounds.
_TEMPLATE = (
    '<div style="box-sizing:border-box;width:100%;padding:0 {right}in 0 {left}in;font:12px sans-serif;'
    'display:flow-root;print-color-adjust:exact">{html}</div>'
)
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
_WRITE = """html => new Promise(loaded => {
  document.open();
  addEventListener("load", () => (document.body.offsetHeight, document.fonts.ready.then(() => loaded())));
  document.write(html);
  document.close();
})"""
# Chromium overwrites every element of these classes, so rename the classes and the rules that style them.
_FILL = """texts => {
  for (const [name, text] of Object.entries(texts)) {
    for (const element of document.querySelectorAll(`.${name}`)) {
      element.classList.replace(name, `filled-${name}`);
      element.textContent = text;
    }
    for (const element of document.querySelectorAll("style"))
      element.textContent = element.textContent.replace(new RegExp(`\\\\.${name}(?![\\\\w-])`, "g"), `.filled-${name}`);
  }
  const broken = [...document.images].some(image => image.src && image.src !== "data:," && !image.naturalWidth);
  return {html: document.body.innerHTML, height: document.body.offsetHeight, broken};
}"""
_LOAD_FONTS = """async urls => {
  globalThis.fonts = urls.map(url => new FontFace("template", `url("${url}")`));  // the reference keeps them cached
  return (await Promise.allSettled(fonts.map(font => font.load()))).map(({status}) => status === "fulfilled");
}"""
_FONT_FACE = re.compile(r"@font-face\s*\{[^}]*", re.I)
_MARKUP = re.compile(r"<!--.*?(?:-->|\Z)|<style\b.*?(?:</style|\Z)|<[a-z][^<>]*>", re.I | re.S)
_SOURCE = re.compile(r"""(\s(?:src|href|xlink:href)\s*=\s*)("[^"]*"|'[^']*'|[^\s>]+)""", re.I)
_CSS_URL = re.compile(r"""\burl\(("[^"]*"|'[^']*'|[^()]*)\)""", re.I)


def inline_assets(template: str, spec: AttemptSpec, warn: Callable[[str, str], None]) -> str:
    """Replace the assets that a template refers to with `data:` URLs, since Chromium loads nothing for a template."""
    files = spec.bundle and Assets(spec.bundle)
    bytes_left = spec.limits.request_mb * MB

    def to_data_url(reference: str, resource_type: str) -> str | None:
        """Return the `data:` URL that replaces a reference, or None to leave it."""
        nonlocal bytes_left
        reference = html.unescape(reference).strip().strip("\"'")
        if not reference or reference.lower().startswith(("data:", "#")):
            return None
        url = URL(reference, ORIGIN).href if URL.can_parse(reference, ORIGIN) else reference
        if not files or (url.startswith("http") and not url.startswith(ORIGIN)) or resource_type == "stylesheet":
            warn("resource_failed", f"A header or footer cannot load {reference}. Put it in the template itself.")
            return "data:,"
        if not url.startswith(ORIGIN) or not (asset := files.find(url, resource_type)):
            raise JobFailed(missing_asset_failure(url))
        if (bytes_left := bytes_left - len(asset[1])) < 0:
            problem = "A header or footer is too large with its assets"
            raise limit_exceeded("request_mb", spec.limits.request_mb, problem)
        return f"data:{asset[0].replace(' ', '')};base64,{base64.b64encode(asset[1]).decode()}"

    def in_css(match: re.Match[str]) -> str:
        return f"url({url})" if (url := to_data_url(match[1], "image")) else match[0]

    def in_markup(match: re.Match[str]) -> str:
        text = match[0]
        if text.startswith("<!--"):
            return text
        if tag := re.match(r"<(img|image|link)\s", text, re.I):
            kind = "stylesheet" if tag[1].lower() == "link" else "image"
            text = _SOURCE.sub(lambda src: f'{src[1]}"{url}"' if (url := to_data_url(src[2], kind)) else src[0], text)
        return _CSS_URL.sub(in_css, text)

    return _MARKUP.sub(in_markup, template)


async def load_fonts(tab: Tab, templates: Iterable[str]) -> None:
    """Load the fonts of the templates into the renderer's memory cache, since printing does not wait for them."""
    rules = [rule for template in templates for rule in _FONT_FACE.findall(template)]
    sources = [[url.strip().strip("\"'") for url in _CSS_URL.findall(rule)] for rule in rules]
    faces = [urls for face in sources if (urls := [url for url in face if url.lower().startswith("data:")])]
    if not (urls := list(dict.fromkeys(url for face in faces for url in face if url != "data:,"))):
        return
    # A world with a policy of its own is exempt from the page's `font-src`.
    world = {"frameId": tab.page.id, "worldName": "loadline-fonts", "contentSecurityPolicy": "font-src data:"}
    context = await tab.session.send("Page.createIsolatedWorld", world)
    results = (await call_function(tab.session, context, _LOAD_FONTS, [urls], by_value=True))["value"]
    failed = {url for url, is_loaded in zip(urls, results, strict=True) if not is_loaded}
    if any(failed.issuperset(face) for face in faces):
        tab.monitor.warn("resource_failed", "A header or footer has a font that the browser could not load.")


class HeaderAndFooter:
    """Builds the print arguments for a PDF's templates. It lays each out once, however often the page is printed."""

    def __init__(self, tab: Tab, redacted: dict[str, str]) -> None:
        """`redacted` has the texts to use in place of the page's own `url` or `title`."""
        self._tab = tab
        self._redacted = redacted
        self._layouts: dict[tuple[str, float], tuple[str, float]] = {}

    async def build_print_arguments(
        self, options: PdfOptions, margins: dict[str, float], width: float
    ) -> dict[str, Any]:
        """Return the print arguments, and add room for the templates to `margins` where it is unset."""
        if not (options.header_template or options.footer_template):
            return {}
        css: dict[str, float] = {}
        for side, length in (await self._tab.call(_CSS_MARGINS)).items():
            with contextlib.suppress(ValueError):
                css[side] = to_inches(length or "")
        sides = {side: (css | margins).get(side) or _TEMPLATE_INSET_INCHES for side in ("left", "right")}
        # Chromium fills a template that is left empty with the date and title.
        arguments: dict[str, Any] = {"displayHeaderFooter": True, "headerTemplate": "<p>", "footerTemplate": "<p>"}
        templates = (
            ("top", "headerTemplate", options.header_template),
            ("bottom", "footerTemplate", options.footer_template),
        )
        for side, name, template in templates:
            if template:
                arguments[name] = _TEMPLATE.format(html=template, **sides)
                if self._redacted or side not in margins or "data:" in template:
                    if (key := (arguments[name], width)) not in self._layouts:
                        self._layouts[key] = await self._lay_out(*key)
                    arguments[name], height = self._layouts[key]
                    margins.setdefault(side, max(height + _TEMPLATE_INSET_INCHES, css.get(side, 0)))
        return arguments

    async def _lay_out(self, template: str, width: float) -> tuple[str, float]:
        """Fill the redacted texts into a template, and measure its height on a page without the document's styles."""
        tab = self._tab
        tab.page_monitor.own_pages += 1
        page = await tab.context.new_page()
        try:
            await page.main_frame.call(_WRITE, f'<!doctype html><body style="margin:0;width:{width}in">{template}')
            laid_out = await page.main_frame.call(_FILL, self._redacted)
            if laid_out["broken"]:
                tab.monitor.warn("resource_failed", "A header or footer has an image that the browser cannot read.")
            return laid_out["html"], to_inches(max(16, laid_out["height"]))
        finally:
            await page.close()
            tab.page_monitor.own_pages -= 1
