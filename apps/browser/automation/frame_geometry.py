"""Converts coordinates in a frame to coordinates in its page.

Playwright's own conversion ignores the border, the padding and the transform of a cross-site iframe.
"""

from collections.abc import AsyncIterator
from typing import Any

from playwright.async_api import ElementHandle, Frame, Locator

from apps.browser.page.geometry import Bounds

GET_PARENT = "const getParent = node => node.assignedSlot ?? node.parentElement ?? node.getRootNode().host;"
# The styles give the frame's rotation and skew. Its bounding box gives its position, and any scale that they lack.
TO_PARENT_POINT = f"""(frame, point) => {{
  {GET_PARENT}
  let matrix = new DOMMatrix();
  for (let node = frame; node; node = node.matches(":modal, :popover-open") ? null : getParent(node)) {{
    const {{rotate, scale, transform}} = getComputedStyle(node), [scaleX, scaleY = scaleX] = scale.split(" ");
    const own = new DOMMatrix().rotate(parseFloat(rotate) || 0).scale(parseFloat(scaleX) || 1, parseFloat(scaleY) || 1);
    matrix = own.multiply(new DOMMatrix(transform)).multiply(matrix);
  }}
  const {{a, b, c, d}} = matrix, style = getComputedStyle(frame), box = frame.getBoundingClientRect();
  const inset = side => parseFloat(style[`border${{side}}Width`]) + parseFloat(style[`padding${{side}}`]);
  // Chromium lays a frame's document out at a whole pixel.
  if (matrix.isIdentity && Math.abs(box.width - frame.offsetWidth) < 1)
    return {{x: Math.round(box.x + inset("Left")) + point.x, y: Math.round(box.y + inset("Top")) + point.y}};
  const isInner = style.boxSizing !== "border-box";
  const width = parseFloat(style.width) + isInner * (inset("Left") + inset("Right"));
  const height = parseFloat(style.height) + isInner * (inset("Top") + inset("Bottom"));
  const x = inset("Left") + point.x - width / 2, y = inset("Top") + point.y - height / 2;
  return {{
    x: box.x + box.width * (0.5 + (a * x + c * y) / (Math.abs(a) * width + Math.abs(c) * height)),
    y: box.y + box.height * (0.5 + (b * x + d * y) / (Math.abs(b) * width + Math.abs(d) * height)),
  }};
}}"""

_GET_CORNERS = """element => {
  const {left, top, right, bottom} = element.getBoundingClientRect();
  return element.getClientRects().length ? [left, right].flatMap(x => [top, bottom].map(y => ({x, y}))) : null;
}"""
_TO_PARENT_POINTS = f"(frame, points) => points.map(point => ({TO_PARENT_POINT})(frame, point))"


async def iter_frame_elements(frame: Frame) -> AsyncIterator[ElementHandle]:
    """Yield the frame's `<iframe>`, and then that of each frame around it."""
    while frame.parent_frame:
        yield await frame.frame_element()
        frame = frame.parent_frame


async def get_bounds(element: Locator, frame: Frame) -> Bounds | None:
    """Return the bounds in the page's viewport of an element of `frame`, or None if it is not displayed."""
    corners: list[dict[str, Any]] | None = await element.evaluate(_GET_CORNERS)
    if not corners:
        return None
    async for frame_element in iter_frame_elements(frame):
        corners = list(await frame_element.evaluate(_TO_PARENT_POINTS, corners))
    xs, ys = [corner["x"] for corner in corners], [corner["y"] for corner in corners]
    return Bounds(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))
