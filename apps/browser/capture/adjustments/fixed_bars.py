"""Keeps fixed and sticky bars from covering the text of a full-page screenshot or a PDF."""

from collections.abc import Awaitable, Callable

from apps.browser.capture.adjustments.overrides import OVERRIDES, StyleOverrides
from apps.browser.capture.screen_query import SCREEN_QUERY
from apps.browser.page.scripts import ELEMENTS

# A bar is a fixed element, or an opaque part of a larger one, that lies along the top or the bottom of the viewport.
# The script that includes these defines `view`, which has the viewport's size.
_HELPERS = r"""
  const html = document.documentElement, page = document.scrollingElement ?? html;
  const childrenOf = element => {
    const slotted = element.assignedNodes?.({flatten: true});
    return slotted?.length ? slotted : [...(element.shadowRoot ?? element).childNodes];
  };
  const alpha = color => Number(/(?:\/|^rgba.*,) ([\d.]+)\)$/.exec(color)?.[1] ?? 1);
  const findOpaque = (element, opacity = 1) => {
    const style = getComputedStyle(element);
    if ((opacity *= style.opacity) < 0.5 || style.display === "none") return [];
    const layers = ["::before", "::after"].map(pseudo => getComputedStyle(element, pseudo))
      .filter(layer => layer.content !== "none" && layer.position === "absolute");
    const isFilled = element.matches("img, iframe, canvas, video") || [style, ...layers].some(layer =>
      alpha(layer.backgroundColor) * opacity >= 0.5 || layer.backgroundImage !== "none"
        || layer.backdropFilter !== "none");
    if (isFilled && style.visibility === "visible" && element.offsetHeight) return [element];
    return childrenOf(element).flatMap(child => child.nodeType === 1 ? findOpaque(child, opacity) : []);
  };
  const getEdge = ({top, bottom, left, right}) => {
    const height = view.clientHeight;
    if (bottom <= Math.max(top, 0) || top >= height || right <= 0 || left >= view.clientWidth) return null;
    if (top < height * 0.25 && bottom <= height * 0.5) return "top";
    return top >= height * 0.4 && bottom > height * 0.8 ? "bottom" : null;
  };
  const survey = (runningHeaders = new Set()) => {
    const fixed = [], texts = [];
    const walk = element => {
      const style = getComputedStyle(element);
      if (style.display === "none" || style.opacity === "0") return;
      if (style.position === "fixed" && !element.offsetParent) return style.zIndex < 0 || fixed.push(element);
      const clips = style.overflow !== "visible" || style.clip !== "auto" || style.clipPath !== "none";
      if (clips && element !== html && element !== document.body && element.offsetHeight <= 2) return;
      for (const child of childrenOf(element)) {
        if (child.nodeType === 1) walk(child);
        else if (child.nodeType === 3 && style.visibility === "visible" && child.data.trim()) texts.push(child);
      }
    };
    walk(html);
    const parts = fixed.flatMap(root => {
      const opaque = runningHeaders.has(root) ? [root] : findOpaque(root);
      const edge = getEdge(root.getBoundingClientRect());
      const boxes = parts => parts.map(part => part.getBoundingClientRect());
      if (edge) return [{element: root, edge, boxes: boxes(opaque)}];
      return opaque.map(part => ({element: part, edge: getEdge(part.getBoundingClientRect()), boxes: boxes([part])}));
    });
    const bars = parts.filter(part => part.edge), panels = parts.filter(part => !part.edge);
    const range = new Range();
    const lines = !parts.length ? [] : texts.flatMap(text => {
      range.selectNode(text);
      return [...range.getClientRects()].map(box => ({box, parent: text.parentElement}));
    });
    return {fixed, bars, panels, lines};
  };
  const overlaps = (bar, line, shift) => Math.min(bar.right, line.right) - Math.max(bar.left, line.left) > 2
    && Math.min(bar.bottom + shift, line.bottom) - Math.max(bar.top + shift, line.top) > 2;
  const getRoom = bars => Math.ceil(Math.max(0, ...bars.flatMap(({edge, boxes}) =>
    boxes.map(box => edge === "top" ? box.bottom : view.clientHeight - box.top))));
  const releaseStickyFooters = () => {
    const isInScroller = node => node && node !== document.body && node !== html
      && (/auto|scroll|hidden/.test(getComputedStyle(node).overflowY) || isInScroller(node.parentElement));
    elements().filter(element => {
      const {position, bottom} = getComputedStyle(element);
      return position === "sticky" && bottom !== "auto" && !isInScroller(element.parentElement);
    }).forEach(element => override(element, {bottom: "auto"}));
  };
"""
# A panel is an opaque fixed element that is not a bar. A dialog may be inside a translucent backdrop.
_FIND_COVERING_PANELS = """
  const findSolid = (element, opacity = 1) => {
    const style = getComputedStyle(element);
    if ((opacity *= style.opacity) <= 0.9 || style.display === "none") return [];
    if (element.localName === "iframe" || alpha(style.backgroundColor) > 0.9) return [element];
    return childrenOf(element).flatMap(child => child.nodeType === 1 ? findSolid(child, opacity) : []);
  };
  const covers = (panel, box, {box: line, parent}) => {
    if (!parent || !overlaps(box, line, 0)) return false;
    const x = (Math.max(line.left, box.left) + Math.min(line.right, box.right)) / 2;
    const y = (Math.max(line.top, box.top) + Math.min(line.bottom, box.bottom)) / 2;
    const stack = panel.getRootNode().elementsFromPoint(x, y);
    if (!stack.includes(panel)) return false;
    if (stack.includes(parent)) return stack.indexOf(panel) < stack.indexOf(parent);
    // Hit testing finds neither text that is clipped, nor the page behind a modal dialog.
    const isInert = panel.closest(":modal") || parent.closest("[inert]")
      || getComputedStyle(document.body ?? html).pointerEvents === "none";
    return Boolean(isInert) && panel.contains(stack[0]) && (box.width < view.clientWidth || box.height < innerHeight);
  };
  const findCoveringPanels = (panels, lines) => panels.flatMap(({element}) => findSolid(element))
    .map(element => ({element, boxes: [element.getBoundingClientRect()]}))
    .filter(({element, boxes: [box]}) => lines.some(line => covers(element, box, line)));
  const isAtBottom = ({boxes: [{top, bottom}]}) => bottom > view.clientHeight * 0.8
    && top - (view.clientHeight - bottom) > view.clientHeight * 0.1;
"""
_ARRANGE_FULL_PAGE = f"""() => {{
  {ELEMENTS}{OVERRIDES}{_HELPERS}{_FIND_COVERING_PANELS}
  // On a mobile profile, a page that is wider than the screen has its fixed elements in a larger viewport.
  const view = {{clientWidth: innerWidth, clientHeight: innerHeight}};
  releaseStickyFooters();
  // A page that grows during the capture is captured again, and then has another end.
  const undo = overrides.undoFullPage ??= [];
  undo.splice(0).forEach(step => step());
  document.getAnimations().filter(back => back.transitionProperty === "translate").forEach(back => back.finish());
  const {{bars, panels, lines}} = survey(), height = page.scrollHeight, toEnd = height - view.clientHeight - scrollY;
  const [headers, footers] = ["top", "bottom"].map(edge => bars.filter(bar => bar.edge === edge));
  const covering = findCoveringPanels(panels, lines);
  footers.push(...covering.filter(isAtBottom));
  const isInFront = ({{box, parent}}, bar) => parent && parent === parent.getRootNode().elementFromPoint(
    (Math.max(box.left, bar.left) + Math.min(box.right, bar.right)) / 2,
    (Math.max(box.top, bar.top) + Math.min(box.bottom, bar.bottom)) / 2);
  const above = getRoom(headers.filter(({{element, boxes}}) => boxes.some(bar => lines.some(line =>
    overlaps(bar, line.box, 0) && (getComputedStyle(element).pointerEvents === "none" || !isInFront(line, bar))))));
  const below = getRoom(footers.filter(({{boxes}}) =>
    boxes.some(bar => lines.some(line => overlaps(bar, line.box, toEnd)))));
  if (above) {{
    const margin = parseFloat(getComputedStyle(html).marginTop) + above;
    undo.push(override(html, {{"margin-top": `${{margin}}px`, "overflow-anchor": "none"}}));
  }}
  const end = page.scrollHeight + below, shift = end - view.clientHeight - scrollY;
  const spacer = {{content: '""', position: "absolute", top: `${{end - 1}}px`, width: "1px", height: "1px"}};
  if (below) undo.push(override(html, spacer, "::after"));
  for (const {{element}} of shift > 0 ? footers : []) {{
    const [x, y = "0px"] = getComputedStyle(element).translate.replace("none", "0px").split(" ");
    undo.push(override(element, {{translate: `${{x}} calc(${{y}} + ${{shift / element.currentCSSZoom}}px)`}}));
  }}
  return !covering.every(isAtBottom);
}}"""
# Only a media query listener that fires during printing sees the page as it is laid out on the paper. There, a fixed
# element is at its place on the first sheet, and the text of each sheet follows that of the one before.
_WATCH_PRINTING = f"""() => {{
  {ELEMENTS}{OVERRIDES}{_HELPERS}
  const view = page;
  releaseStickyFooters();
  const isSolidAndInFront = ({{element, boxes: [box]}}) =>
    (element.localName === "iframe" || alpha(getComputedStyle(element).backgroundColor) > 0.9)
    && element.contains(element.getRootNode().elementFromPoint(box.x + box.width / 2, box.y + box.height / 2))
    && (box.width < innerWidth || box.height < innerHeight);  // or it may be the page's background
  const dialogs = new Set(survey().panels.filter(isSolidAndInFront).map(({{element}}) => element));
  const runningHeaders = new Set();
  const measure = () => {{
    const {{fixed, bars, panels, lines}} = survey(runningHeaders), height = page.clientHeight;
    // Chromium prints what is fixed above or below the page area on the neighbouring sheet, and never in the margin.
    const outside = fixed.flatMap(element => {{
      const {{offsetTop: top, offsetHeight: size}} = element, middle = top + size / 2;
      const isShown = size && size < height / 2 && element.checkVisibility({{visibilityProperty: true}});
      if (!isShown || middle >= 0 && middle <= height) return [];
      return [{{element, edge: middle < 0 ? "top" : "bottom", distance: middle < 0 ? -top : top + size - height}}];
    }});
    const coversText = ({{boxes}}) => boxes.some(bar => lines.some(({{box}}) =>
      overlaps(bar, box, Math.floor((box.top + box.height / 2) / height) * height)));
    const covering = bars.filter(coversText);
    const isUnderDialog = panels.some(panel => dialogs.has(panel.element) && coversText(panel));
    const [top, bottom] = ["top", "bottom"].map(edge => getRoom(covering.filter(bar => bar.edge === edge)));
    const firstLine = lines.reduce((first, {{box}}) => box.top < 0 ? first : Math.min(first, box.top), Infinity);
    return {{outside, covering, isUnderDialog, top, bottom, height, hasRoomOnFirstSheet: firstLine >= top}};
  }};
  const query = {SCREEN_QUERY};
  let printed, hasMadeRoom = false, hasMoved = false;
  query.onchange = ({{matches}}) => {{ if (!matches) printed = measure(); }};
  overrides.undo.push(() => query.onchange = null);
  overrides.uncoverText = paperHeight => {{
    const {{outside, covering, isUnderDialog, top, bottom, height, hasRoomOnFirstSheet}} = printed ?? measure();
    if (outside.length && !hasMoved) {{
      hasMoved = true;
      for (const {{element, edge, distance}} of outside) {{
        const isInMargin = distance <= paperHeight - height + 2;  // otherwise the page keeps it out of sight
        const atEdge = {{top: "auto", bottom: "auto", [edge]: "0", "margin-block": "0"}};
        override(element, isInMargin ? atEdge : {{opacity: "0"}});
        if (isInMargin) runningHeaders.add(element);
      }}
      return "moved";
    }}
    if (!covering.length) return isUnderDialog ? "covered" : null;
    if (hasMadeRoom || top + bottom > height * 0.6) {{
      for (const {{element}} of covering) override(element, {{opacity: "0"}});
      return "removed";
    }}
    hasMadeRoom = true;
    // With `clone`, the root's padding is repeated on every sheet.
    const {{paddingTop, paddingBottom}} = getComputedStyle(html), grows = {{height: "auto", "max-height": "none"}};
    override(html, {{
      ...grows, "box-decoration-break": "clone", "overflow-anchor": "none",
      "padding-top": `calc(${{paddingTop}} + ${{top}}px)`, "padding-bottom": `calc(${{paddingBottom}} + ${{bottom}}px)`,
    }});
    if (document.body) override(document.body, grows);
    if (top && hasRoomOnFirstSheet)
      override(html, {{content: '""', display: "block", "margin-top": `${{-top}}px`}}, "::before");
    return "made_room";
  }};
}}"""


async def arrange_for_full_page(overrides: StyleOverrides) -> None:
    """Move bottom bars to the end of the page, and lengthen the page at either end where a bar would cover text.

    A panel that covers text moves too if it is at the bottom of the viewport. Any other gives a warning.
    """
    if await overrides.call(_ARRANGE_FULL_PAGE):
        message = "A fixed dialog or panel covers text in the screenshot. `hide` can leave it out."
        overrides.tab.monitor.warn("content_clipped", message)


async def watch_printing(overrides: StyleOverrides) -> None:
    """Begin to record which bars cover text whenever the page is printed."""
    await overrides.call(_WATCH_PRINTING)


async def uncover_printed_text(
    overrides: StyleOverrides, pdf: bytes, paper_height: float, reprint: Callable[[], Awaitable[bytes]]
) -> bytes:
    """Return `pdf` if no bar covered text in it. Otherwise print again with room for the bars on every sheet.

    Where that is not enough, as when the text is positioned absolutely, print without them. `paper_height` is in the
    page's pixels.
    """
    while change := await overrides.call("height => overrides.uncoverText(height)", paper_height):
        if change == "covered":
            message = "A fixed dialog or panel covers text on the paper. `hide` can leave it out."
            overrides.tab.monitor.warn("content_clipped", message)
            break
        pdf = await reprint()
        if change == "removed":
            overrides.tab.monitor.warn("content_clipped", "A fixed bar was left out, since it would cover text.")
            break
    return pdf
