"""Overrides the styles of a page for the length of one capture.

The rules are in a constructed stylesheet, which a Content Security Policy allows and a page's scripts do not rewrite.
"""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from apps.browser.capture.render_wait import STALL_S
from apps.browser.cdp.frame import Frame
from apps.browser.failures import best_effort
from apps.browser.page.tab import Tab

# An important declaration in a layer wins over the page's important declarations outside layers, however specific.
OVERRIDES = """
  const overrides = globalThis.overrides ??= {sheet: new CSSStyleSheet(), rules: new Map(), undo: []};
  const adopt = root => {
    if (root.adoptedStyleSheets.includes(overrides.sheet)) return;
    root.adoptedStyleSheets.push(overrides.sheet);
    overrides.undo.push(() => root.adoptedStyleSheets = root.adoptedStyleSheets.filter(own => own !== overrides.sheet));
  };
  const addRule = (selector, styles) => {
    if (!overrides.sheet.cssRules.length) overrides.sheet.insertRule("@layer {}");
    const [layer] = overrides.sheet.cssRules;
    const rule = layer.cssRules[layer.insertRule(":not(*) {}", layer.cssRules.length)];
    rule.selectorText = selector;
    for (const [name, value] of Object.entries(styles)) rule.style.setProperty(name, value, "important");
  };
  const override = (element, styles, pseudo = "") => {
    const attribute = "data-loadline-style", key = pseudo + JSON.stringify(styles);
    if (!overrides.rules.has(key)) {
      overrides.rules.set(key, overrides.rules.size);
      addRule(`[${attribute}~="${overrides.rules.get(key)}"]${pseudo}`, {...styles, transition: "none"});
    }
    adopt(element.getRootNode());
    element.setAttribute(attribute, `${element.getAttribute(attribute) ?? ""} ${overrides.rules.get(key)}`);
    const undo = () => element.removeAttribute(attribute);
    overrides.undo.push(undo);
    return undo;
  };
"""
"""Script helpers. `override` styles one element, and `overrides.undo` has the functions that restore the page."""
_RESTORE = """() => {
  const undo = globalThis.overrides?.undo ?? [];
  globalThis.overrides = null;
  undo.reverse().forEach(step => step());
}"""


class StyleOverrides:
    """Runs the scripts that use `OVERRIDES`, and remembers their frames, so that an unchanged page costs no call."""

    def __init__(self, tab: Tab) -> None:
        self.tab = tab
        self._changed_frames: set[Frame] = set()

    async def call(self, function: str, *arguments: Any, frame: Frame | None = None) -> Any:
        """Call a function in a frame's isolated world, by default the main frame's."""
        self._changed_frames.add(frame := frame or self.tab.page.main_frame)
        return await frame.call(function, *arguments)

    async def restore(self) -> None:
        changed, self._changed_frames = self._changed_frames, set()
        await in_frames(self.tab, lambda frame: frame.call(_RESTORE), changed.__contains__)


async def in_frames(
    tab: Tab, action: Callable[[Frame], Awaitable[Any]], is_wanted: Callable[[Frame], bool] = lambda _: True
) -> dict[Frame, Any]:
    """Run an action in each frame that has a document. Leave out an iframe that is removed or does not respond."""
    results = {}

    async def run_in_iframe(frame: Frame) -> None:
        async with best_effort(STALL_S):
            results[frame] = await action(frame)

    main_frame, *iframes = tab.page.frames
    if is_wanted(main_frame):
        results[main_frame] = await action(main_frame)
    iframes = [frame for frame in iframes if frame.url and frame not in tab.unresponsive_frames and is_wanted(frame)]
    await asyncio.gather(*map(run_in_iframe, iframes))
    return results
