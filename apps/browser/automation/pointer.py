"""Clicks, hovers and taps where Playwright cannot: at an exact point in a frame, with a pen, or by touch."""

import asyncio
import contextlib
import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from playwright.async_api import ElementHandle, Frame, Locator, Position
from playwright.async_api import Error as PlaywrightError

from apps.browser.automation.frame_geometry import GET_PARENT, TO_PARENT_POINT, iter_frame_elements
from apps.browser.cdp.connection import CdpSession
from apps.browser.failures import best_effort, job_failed

Button = Literal["left", "middle", "right"]
Modifier = Literal["Alt", "Control", "ControlOrMeta", "Meta", "Shift"]

_POLL_S = 0.05
_FRAME_S = 1
"""How long a frame gets to draw or to respond. One without scripts runs no animation callback."""
_SCROLL_POSITIONS = (0.5, 0.9, 0.1)
"""Where in the viewport to put a point that is out of sight or covered, as by a fixed bar. Each is tried in turn."""
_BUTTON_BITS = {"left": 1, "right": 2, "middle": 4, "back": 8, "forward": 16}

# Returns the point that `locate` gives, and whether a pointer there reaches the element. Scrolls until it does.
_REVEAL = f"""(element, locate, scrollPosition) => {{
  {GET_PARENT}
  const view = window.visualViewport, root = element.getRootNode();
  const control = element.matches("input, select, textarea, iframe") ? element
    : element.closest("button, a, [role=button], [role=link]") ?? element;
  const check = () => {{
    const {{x, y}} = locate(), point = {{x: x - view.offsetLeft, y: y - view.offsetTop}};
    const isInView = point.x >= 0 && point.y >= 0 && point.x < view.width && point.y < view.height;
    const isInside = node => Boolean(node) && (node === control || isInside(getParent(node)));
    return {{point, isHit: isInView && [root.elementFromPoint(x, y), root.elementsFromPoint(x, y)[0]].some(isInside)}};
  }};
  const scroll = (scroller, box) => {{
    const {{x, y}} = locate(), isAcross = x >= box.x && x < box.x + box.width;
    const left = isAcross ? 0 : x - box.x - box.width / 2, top = y - box.y - box.height * scrollPosition;
    scroller.scrollBy({{left: Math.round(left), top: Math.round(top), behavior: "instant"}});
  }};
  for (let node = getParent(element); node && !check().isHit; node = getParent(node))
    if (node !== document.scrollingElement) scroll(node, node.getBoundingClientRect());
  if (!check().isHit) scroll(window, new DOMRect(view.offsetLeft, view.offsetTop, view.width, view.height));
  // A phone shows only part of the layout viewport of a page that is too wide. Only `scrollIntoView` moves that part.
  if (!check().isHit && view.width < innerWidth - 1) {{
    const {{x, y}} = locate(), marker = document.documentElement.appendChild(document.createElement("div"));
    const top = y + view.height * (0.5 - scrollPosition);
    marker.style.cssText = `all: initial; position: absolute; left: ${{x + scrollX}}px; top: ${{top + scrollY}}px`;
    marker.scrollIntoView({{block: "center", inline: "center", behavior: "instant"}});
    marker.remove();
  }}
  return check();
}}"""
_REVEAL_IN_ELEMENT = f"""(element, [position, scrollPosition]) => ({_REVEAL})(element, () => {{
  const contents = new Range();
  contents.selectNodeContents(element);
  const box = element.getBoundingClientRect(), {{borderLeftWidth, borderTopWidth}} = getComputedStyle(element);
  if (position)
    return {{x: box.x + parseInt(borderLeftWidth) + position.x, y: box.y + parseInt(borderTopWidth) + position.y}};
  const first = [...element.getClientRects(), ...contents.getClientRects()].find(one => one.width && one.height) ?? box;
  return {{x: first.x + first.width / 2, y: first.y + first.height / 2}};
}}, scrollPosition)"""
_REVEAL_IN_FIRST = f"([element], options) => element && ({_REVEAL_IN_ELEMENT})(element, options)"
_REVEAL_IN_FRAME = f"""(frame, [point, scrollPosition]) =>
  ({_REVEAL})(frame, () => ({TO_PARENT_POINT})(frame, point), scrollPosition)"""
_WAIT_FOR_PAINT = "() => new Promise(painted => requestAnimationFrame(() => requestAnimationFrame(painted)))"


class Point(NamedTuple):
    """CSS pixels from the top left corner of the page's viewport."""

    x: float
    y: float


async def wait_for_point(
    element: Locator | ElementHandle,
    frame: Frame,
    position: Position | None = None,
    *,
    force: bool = False,
    must_be_enabled: bool = True,
) -> Point:
    """Scroll to an element of `frame`, wait until it is visible, enabled, still and uncovered, and return its point.

    `position` and `force` mean what they do for Playwright's `click`.
    """
    previous, scroll_positions = None, itertools.cycle(_SCROLL_POSITIONS)
    while True:
        is_enabled = await element.is_enabled()  # this also raises for an element that has been removed
        is_visible = await element.is_visible()
        if force and not is_visible:
            raise job_failed("step_failed", "Element is not visible")
        point = None
        if is_visible and (is_enabled or force or not must_be_enabled):
            point = await _reveal(element, frame, position, next(scroll_positions), force)
        if point and previous and (force or point == previous):
            return point
        # Chromium sends an event to the frame that was at its point when the page was last painted.
        await (_wait_for_paint(frame) if point else asyncio.sleep(_POLL_S))
        previous = point


async def _reveal(
    element: Locator | ElementHandle, frame: Frame, position: Position | None, scroll_position: float, force: bool
) -> Point | None:
    if isinstance(element, ElementHandle):
        found = await element.evaluate(_REVEAL_IN_ELEMENT, [position, scroll_position])
    # A locator's `evaluate` takes nine CDP commands, and `evaluate_all` three.
    elif not (found := await element.evaluate_all(_REVEAL_IN_FIRST, [position, scroll_position])):
        return None
    is_hit = found["isHit"]
    async for frame_element in iter_frame_elements(frame):
        found = await frame_element.evaluate(_REVEAL_IN_FRAME, [found["point"], scroll_position])
        is_hit &= found["isHit"]
    return Point(round(found["point"]["x"], 3), round(found["point"]["y"], 3)) if is_hit or force else None


async def _wait_for_paint(frame: Frame) -> None:
    async with best_effort(_FRAME_S):
        with contextlib.suppress(PlaywrightError):  # it has navigated
            await asyncio.gather(*(each.evaluate(_WAIT_FOR_PAINT) for each in {frame, frame.page.main_frame}))


async def wait_until_handled(frame: Frame) -> None:
    """Wait until the frame has begun any navigation that the last event asked for, as by submitting a form."""
    async with best_effort(_FRAME_S):
        with contextlib.suppress(PlaywrightError):  # it has navigated or closed
            await frame.evaluate("0")


async def hover(element: Locator | ElementHandle, frame: Frame) -> None:
    if frame.parent_frame:
        await frame.page.mouse.move(*await wait_for_point(element, frame, must_be_enabled=False))
    else:
        await element.hover()


async def click(
    element: Locator | ElementHandle,
    frame: Frame,
    *,
    button: Button = "left",
    click_count: int = 1,
    delay: float = 0,
    modifiers: Sequence[Modifier] | None = None,
    position: Position | None = None,
    force: bool = False,
) -> None:
    """Do what Playwright's `click` does, at the right point in a frame too."""
    if not frame.parent_frame:
        await element.click(
            button=button, click_count=click_count, delay=delay, modifiers=modifiers, position=position, force=force
        )
        return
    point, page = await wait_for_point(element, frame, position, force=force), frame.page
    for key in modifiers or ():
        await page.keyboard.down(key)
    await page.mouse.click(*point, button=button, click_count=click_count, delay=delay)
    for key in modifiers or ():
        await page.keyboard.up(key)
    await wait_until_handled(frame)


async def click_over_cdp(
    session: CdpSession, point: Point, pointer_type: str, button: str, count: int, hold_ms: float, modifiers: int
) -> None:
    """Click with a pen, or with a side button of the mouse. `modifiers` is CDP's bit field."""
    pointer = {"pointerType": pointer_type, "modifiers": modifiers, **point._asdict()}
    await session.send("Input.dispatchMouseEvent", {"type": "mouseMoved", **pointer})
    for number in range(1, count + 1):
        event = {"button": button, "clickCount": number, **pointer}
        pressed = {"type": "mousePressed", "buttons": _BUTTON_BITS[button], "force": 0.5}
        await session.send("Input.dispatchMouseEvent", event | pressed)
        await asyncio.sleep(hold_ms / 1000)
        await session.send("Input.dispatchMouseEvent", event | {"type": "mouseReleased"})


async def tap(session: CdpSession, point: Point, count: int = 1, hold_ms: float = 0, modifiers: int = 0) -> None:
    """Touch the screen. The end does not wait for the start's response, or a slow page would get a long press."""
    for _ in range(count):
        start = {"type": "touchStart", "touchPoints": [point._asdict()], "modifiers": modifiers}
        started = session.send("Input.dispatchTouchEvent", start)
        await asyncio.sleep(hold_ms / 1000)
        ended = session.send("Input.dispatchTouchEvent", start | {"type": "touchEnd", "touchPoints": []})
        await asyncio.gather(started, ended)
