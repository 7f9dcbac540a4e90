"""Finds text or an ARIA state by which a page says that its content is still to come."""

from collections.abc import Iterable

from apps.browser.cdp.frame import Frame
from apps.browser.failures import best_effort

_FRAME_S = 1
_FIND = r"""() => {
  const verbs = "loading|connecting|fetching|querying|running|processing|generating|preparing|rendering|waiting";
  const saysLoading = new RegExp(`^(${[
    "(loading|connecting|please wait)[.!…]*",
    "loading (your|the|data|content|results)\\b.*",
    `(${verbs}|please wait)\\b.*(\\.{3}|…)`,
  ].join("|")})$`, "i");
  const isShown = element => {
    const box = element.getBoundingClientRect();
    return box.width > 1 && box.bottom > 0 && box.top < innerHeight
      && element.checkVisibility({visibilityProperty: true, opacityProperty: true});
  };
  const roots = [document];
  for (const root of roots) {
    const nodes = document.createTreeWalker(root, NodeFilter.SHOW_TEXT | NodeFilter.SHOW_ELEMENT);
    for (let node; node = nodes.nextNode(); ) {
      if (node.shadowRoot) roots.push(node.shadowRoot);
      if (node.ariaBusy === "true" && isShown(node)) return "an element with aria-busy";
      const text = node.nodeValue?.trim();
      if (text?.length < 50 && saysLoading.test(text) && isShown(node.parentElement ?? root.host)) return `"${text}"`;
    }
  }
  return "";
}"""


async def find_placeholder(frames: Iterable[Frame]) -> str:
    """Name the first placeholder in the viewport of any of the frames, or return an empty string."""
    for frame in frames:
        async with best_effort(_FRAME_S if frame.parent else None):
            if placeholder := await frame.call(_FIND):
                return str(placeholder)
    return ""
