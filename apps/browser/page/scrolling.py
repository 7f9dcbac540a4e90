"""Scrolls a page or an element, and detects content that is hidden behind an inner scroll bar."""

import asyncio

from playwright.async_api import Frame, Locator

from apps.browser.failures import best_effort, job_failed
from apps.browser.page.scripts import ELEMENTS
from apps.browser.page.tab import Tab
from apps.jobspec.steps import Scroll

_FRAME_S = 2
# The root's overflow is the viewport's, and so is the body's unless the root has one.
_OVERFLOW_HELPERS = """
  const page = document.scrollingElement ?? document.documentElement;
  const isPage = element => element === document.documentElement
    || element === document.body && getComputedStyle(document.documentElement).overflow === "visible";
  const scrolls = (element, axis) => !isPage(element)
    && (element === document.body ? /auto|scroll|hidden/ : /auto|scroll/)
      .test(getComputedStyle(element)["overflow" + axis]);
  const range = (element, axis) =>
    axis === "Y" ? element.scrollHeight - element.clientHeight : element.scrollWidth - element.clientWidth;
  const hides = (element, axis) => range(element, axis) > 4 && scrolls(element, axis)
    && element.checkVisibility({visibilityProperty: true});
"""
_IS_LARGE = """
  const isLarge = (element, root) => element.clientHeight > Math.min(innerHeight, root.offsetHeight || innerHeight) / 2
    && element.clientWidth > Math.min(innerWidth, root.offsetWidth || innerWidth) / 2;
"""
_HAS_HIDDEN_OVERFLOW = f"""(root = document.documentElement) => {{
  {ELEMENTS}{_OVERFLOW_HELPERS}{_IS_LARGE}
  return [root, ...elements(root), ...elements(root.shadowRoot ?? document.createElement("p"))]
    .some(element => (hides(element, "Y") || hides(element, "X")) && isLarge(element, root));
}}"""
_IS_LARGE_FRAME = f"""(frame, root) => {{
  {_IS_LARGE}
  return root ? root.contains(frame) && isLarge(frame, root) : isLarge(frame, {{}});
}}"""
_FRAME_SCROLLS = f"""() => {{
  {_OVERFLOW_HELPERS}
  return range(page, "Y") > 50 || ({_HAS_HIDDEN_OVERFLOW})();
}}"""
# A margin or a header around a full-height element lets the page itself move a little.
_SCROLL = f"""(element, [to, x, y]) => {{
  {ELEMENTS}{_OVERFLOW_HELPERS}
  const whole = element === document.documentElement || element === document.body;
  const move = (axis, by) => {{
    const own = whole ? range(page, axis) > 100 : range(element, axis) > 0 && clips(element);
    const area = node => node.clientWidth * node.clientHeight;
    const [inner] = own ? [] : elements(element).filter(node => hides(node, axis)).sort((a, b) => area(b) - area(a));
    const targets = whole ? [page, inner, hides(element, axis) && element] : [own ? element : inner];
    for (const node of targets.filter(Boolean)) {{
      if (to) node.scrollTo({{top: (to === "top" ? -1 : 1) * node.scrollHeight, behavior: "instant"}});
      else node.scrollBy({{[axis === "Y" ? "top" : "left"]: by, behavior: "instant"}});
    }}
    return Boolean(whole || inner || clips(element));
  }};
  const clips = node => /auto|scroll|hidden/.test(getComputedStyle(node).overflow);
  return [x ? move("X", x) : true, to || y ? move("Y", y) : true].every(Boolean);
}}"""


async def scroll(target: Locator, step: Scroll) -> None:
    if not await target.evaluate(_SCROLL, [step.to, step.x, step.y]):
        raise job_failed("step_failed", f"`{step.selector}` does not scroll, and holds nothing that does.")


async def has_hidden_overflow(tab: Tab, element: Locator | None = None) -> bool:
    """Return true if most of the page, or of the element, has its own scroll bar with more content behind it."""
    in_page = await (element.evaluate(_HAS_HIDDEN_OVERFLOW) if element else tab.call(_HAS_HIDDEN_OVERFLOW))
    return bool(in_page) or await has_frame_with_hidden_overflow(tab, element)


async def has_frame_with_hidden_overflow(tab: Tab, element: Locator | None = None) -> bool:
    frames = [frame for frame in tab.page.main_frame.child_frames if frame.url and frame not in tab.unresponsive_frames]
    return any(await asyncio.gather(*(_frame_has_hidden_overflow(frame, element) for frame in frames)))


async def _frame_has_hidden_overflow(frame: Frame, element: Locator | None) -> bool:
    async with best_effort(_FRAME_S):  # it has gone, or the element is in another frame
        root = element and await element.element_handle()
        if await (await frame.frame_element()).evaluate(_IS_LARGE_FRAME, root):
            return bool(await frame.evaluate(_FRAME_SCROLLS))
    return False
