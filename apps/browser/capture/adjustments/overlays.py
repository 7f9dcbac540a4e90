"""Hides the fixed and sticky elements that would be painted over the element of a screenshot."""

from apps.browser.capture.adjustments.overrides import OVERRIDES, StyleOverrides, in_frames
from apps.browser.page.geometry import Element
from apps.browser.page.scripts import ELEMENTS

_MARK = "data-loadline-target"
_HIDE_OVERLAYS = f"""target => {{
  {ELEMENTS}{OVERRIDES}
  const all = elements();
  if (!(target ??= all.find(element => element.hasAttribute("{_MARK}")))) return false;
  target.removeAttribute("{_MARK}");
  const parent = node => node.assignedSlot ?? node.parentElement ?? node.getRootNode().host;
  const contains = (outer, node) => Boolean(node) && (node === outer || contains(outer, parent(node)));
  const box = target.getBoundingClientRect();
  // A fixed background, or the backdrop of the element's dialog, is part of how the element looks.
  const isBehind = other => {{
    if (getComputedStyle(other).zIndex < 0) return true;
    const edge = other.getBoundingClientRect();
    const left = Math.max(0, box.left, edge.left), width = Math.min(innerWidth, box.right, edge.right) - left;
    const top = Math.max(0, box.top, edge.top), height = Math.min(innerHeight, box.bottom, edge.bottom) - top;
    return width > 0 && height > 0 && [0.1, 0.5, 0.9].some(part => {{
      const stack = target.getRootNode().elementsFromPoint(left + width * part, top + height * part);
      const index = stack.findIndex(node => contains(other, node));
      return index > 0 && stack.slice(0, index).some(node => contains(target, node));
    }});
  }};
  const overlays = all.filter(other => /fixed|sticky/.test(getComputedStyle(other).position) && other.checkVisibility()
    && !contains(other, target) && !contains(target, other) && !isBehind(other));
  for (const overlay of overlays) {{
    override(overlay, {{opacity: "0"}});
    if (overlay.matches(":modal, :popover-open")) override(overlay, {{opacity: "0"}}, "::backdrop");
  }}
  return true;
}}"""


async def hide_overlays(overrides: StyleOverrides, element: Element) -> None:
    """Hide them in the element's own frame, and in each frame around it."""
    # The selector's engine runs in the page's own world, so an attribute identifies the element in the isolated one.
    await element.evaluate(f"""element => element.setAttribute("{_MARK}", "")""")
    has_element = await in_frames(overrides.tab, lambda frame: overrides.call(_HIDE_OVERLAYS, frame=frame))
    frame = next((frame for frame, is_found in has_element.items() if is_found), None)
    while frame and frame.parent:
        await (await frame.get_owner_element()).evaluate(_HIDE_OVERLAYS)
        frame = frame.parent
