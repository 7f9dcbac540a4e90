"""Leaves the elements that a job's `hide` names out of its captures."""

import re
from collections.abc import Awaitable, Callable, Sequence

from apps.browser.capture.adjustments.overrides import OVERRIDES, StyleOverrides, in_frames
from apps.browser.failures import job_failed
from apps.browser.page.scripts import ELEMENTS

Marker = Callable[[str], Awaitable[None]]
"""Runs `MARK_MATCHES` on the matches of one of Playwright's selectors, in every frame."""

_MARK = "data-loadline-hidden"
MARK_MATCHES = f"""matches => matches.forEach(element => element.setAttribute("{_MARK}", ""))"""

_LITERALS = re.compile(r"""\\.|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'""", re.S)
_PLAYWRIGHT_SYNTAX = re.compile(
    r"^\s*(\*?[\w:-]+\s*=|\(*//|\.\.|\")|>>"
    r"|:(has-text|text|text-is|text-matches|visible|nth-match|light|left-of|right-of|above|below|near)(?![\w-])"
)
# The rules also hide what appears later. Only an inline style wins over the page's own important inline style.
_HIDE = f"""selectors => {{
  {ELEMENTS}{OVERRIDES}
  for (const selector of selectors)
    try {{ new DocumentFragment().querySelector(selector); }} catch {{ return selector; }}
  const roots = [document, ...elements().map(element => element.shadowRoot).filter(Boolean)];
  const find = selector => roots.flatMap(root => [...root.querySelectorAll(selector)]);
  if (!overrides.hidden) {{
    overrides.hidden = selectors;
    for (const selector of selectors) addRule(selector, {{display: "none", transition: "none"}});
    overrides.undo.push(() => elements().forEach(element => element.removeAttribute("{_MARK}")));
  }}
  roots.forEach(adopt);
  for (const element of selectors.flatMap(find).filter(match => getComputedStyle(match).display !== "none")) {{
    const {{style}} = element, before = [style.display, style.getPropertyPriority("display")];
    style.setProperty("display", "none", "important");
    overrides.undo.push(() => style.display === "none" && style.setProperty("display", ...before));
  }}
}}"""
FIND_HIDDEN = "(globalThis.overrides?.hidden ?? []).flatMap(selector => [...document.querySelectorAll(selector)])"
"""An expression for the hidden elements of a document, outside its shadow roots."""


def needs_playwright(selector: str) -> bool:
    """Return true if a selector uses Playwright's syntax, and so is not plain CSS."""
    return bool(_PLAYWRIGHT_SYNTAX.search(_LITERALS.sub(lambda text: "_" if text[0][0] == "\\" else '""', selector)))


class ElementHider:
    def __init__(self, overrides: StyleOverrides, selectors: Sequence[str], mark: Marker | None) -> None:
        """`mark` may be None if all the selectors are plain CSS."""
        self._overrides = overrides
        self._selectors = selectors
        self._mark = mark

    async def hide(self) -> None:
        """Hide the matches. Call this again after a wait, for the frames and shadow roots that have appeared."""
        if not self._selectors:
            return
        css = [f"[{_MARK}]"]
        for selector in self._selectors:
            if self._mark and needs_playwright(selector):
                await self._mark(selector)
            else:
                css.append(selector)
        tab = self._overrides.tab
        results = await in_frames(tab, lambda frame: self._overrides.call(_HIDE, css, frame=frame))
        if invalid := results[tab.page.main_frame]:
            raise job_failed("capture_failed", f"`{invalid}` in `hide` is not a valid selector.")
