"""Scrolls a page or an element, and detects content that is hidden behind an inner scroll bar."""

import asyncio

from apps.browser.cdp.frame import Frame
from apps.browser.failures import best_effort, job_failed
from apps.browser.page.geometry import Box, Element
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
# `root` is the box of the captured element in the viewport. A frame counts only if it covers most of that.
_IS_LARGE_FRAME = f"""(frame, root) => {{
  {_IS_LARGE}
  if (!root) return isLarge(frame, {{}});
  const box = frame.getBoundingClientRect(), [x, y, offsetWidth, offsetHeight] = root;
  const clientWidth = Math.min(box.right, x + offsetWidth) - Math.max(box.left, x);
  const clientHeight = Math.min(box.bottom, y + offsetHeight) - Math.max(box.top, y);
  return isLarge({{clientWidth, clientHeight}}, {{offsetWidth, offsetHeight}});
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


async def scroll(target: Element, step: Scroll) -> None:
    if not await target.evaluate(_SCROLL, [step.to, step.x, step.y]):
        raise job_failed("step_failed", f"`{step.selector}` does not scroll, and holds nothing that does.")


async def has_hidden_overflow(tab: Tab, element: Element | None = None) -> bool:
    """Return true if most of the page, or of the element, has its own scroll bar with more content behind it."""
    in_page = await (element.evaluate(_HAS_HIDDEN_OVERFLOW) if element else tab.call(_HAS_HIDDEN_OVERFLOW))
    bounds = await element.get_bounds() if element else None
    return bool(in_page) or await has_frame_with_hidden_overflow(tab, Box.enclosing(*bounds) if bounds else None)


async def has_frame_with_hidden_overflow(tab: Tab, within: Box | None = None) -> bool:
    frames = [frame for frame in tab.page.main_frame.children if frame.url and frame not in tab.unresponsive_frames]
    return any(await asyncio.gather(*(_frame_has_hidden_overflow(frame, within) for frame in frames)))


async def _frame_has_hidden_overflow(frame: Frame, within: Box | None) -> bool:
    async with best_effort(_FRAME_S):  # it has gone
        if await (await frame.get_owner_element()).evaluate(_IS_LARGE_FRAME, within):
            return bool(await frame.call(_FRAME_SCROLLS))
    return False
