"""Warns about a PDF in an `<embed>`, `<object>` or `<iframe>`.

The headless shell has no PDF viewer: it shows a placeholder for a plugin, and downloads the PDF of a frame. The full
browser has a viewer, but no event says when that has drawn the document.
"""

from apps.browser.capture.adjustments.overrides import in_frames
from apps.browser.capture.iframes import IS_SHOWN
from apps.browser.cdp.frame import Frame
from apps.browser.failures import best_effort
from apps.browser.page.geometry import Box, get_bounds, get_layout
from apps.browser.page.scripts import ELEMENTS
from apps.browser.page.tab import Tab

_FRAME_S = 10
_FIND_PLUGINS = f"""() => {{
  {ELEMENTS}
  return elements().filter(element => /^(embed|object)$/.test(element.localName)).flatMap(element => {{
    const url = element.src || element.data || "", {{x, y, width, height}} = element.getBoundingClientRect();
    const isPdf = /pdf$/i.test(element.type || /^data:[^;,]*|^[^?#]*/.exec(url)[0]);
    const isShown = width > 1 && height > 1 && element.checkVisibility({{visibilityProperty: true}});
    return url && isPdf && isShown ? [{{url: url.slice(0, 4000), box: [x + scrollX, y + scrollY, width, height]}}] : [];
  }});
}}"""


async def warn_about_embedded_pdfs(tab: Tab, area: Box | None = None) -> None:
    """Warn about each visible PDF, or with `area` about those that lie in that part of the page."""
    plugins = await in_frames(tab, lambda frame: frame.call(_FIND_PLUGINS), lambda frame: not frame.is_in_pdf_viewer)
    main_frame, *iframes = tab.page.frames
    urls = [
        pdf["url"] for pdf in plugins[main_frame] if not area or Box.enclosing(*pdf["box"]).intersect(area).has_area
    ]
    for frame in iframes:
        in_frame = [pdf["url"] for pdf in plugins.get(frame, ())] + _list_navigations_to_pdfs(tab, frame)
        async with best_effort(_FRAME_S):  # it has been removed, or its parent does not respond
            urls += in_frame if in_frame and await _is_shown(tab, frame, area) else []
    for url in dict.fromkeys(url[:40] if url.startswith("data:") else url.partition("#")[0] for url in urls):
        message = f"The embedded PDF {url} may be missing: the browser does not reliably draw one in a page."
        tab.monitor.warn("resource_failed", message)


def _list_navigations_to_pdfs(tab: Tab, frame: Frame) -> list[str]:
    if frame.is_in_pdf_viewer:
        return [] if frame.parent and frame.parent.is_in_pdf_viewer else [frame.url]
    if frame.url not in ("", "about:blank"):  # it still shows the document in which a download began
        return []
    downloads = [download for download in tab.context.downloads.values() if download.frame_id == frame.id]
    return [download.url for download in downloads if download.suggested_filename.lower().endswith(".pdf")]


async def _is_shown(tab: Tab, frame: Frame, area: Box | None) -> bool:
    while frame.parent:
        if not await (owner := await frame.get_owner_element()).evaluate(IS_SHOWN):
            return False
        frame = frame.parent
    if not area:
        return True
    _, viewport = await get_layout(tab)
    bounds = await get_bounds(owner)
    return bounds is not None and Box.enclosing(*bounds).moved(viewport.x, viewport.y).intersect(area).has_area
