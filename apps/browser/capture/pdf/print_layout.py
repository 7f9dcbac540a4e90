"""Expands scrolling elements to their full size for a PDF, measures the printed layout, and restores the page."""

from dataclasses import dataclass

from apps.browser.capture.screen_query import SCREEN_QUERY
from apps.browser.page.scripts import ELEMENTS
from apps.browser.page.tab import Tab

# Measuring every text is slow, most of all on paper. It is needed only inside an element whose content overflows it,
# or everywhere if the page may be too wide. This returns those elements, or the root.
_FIND_OVERFLOWING = f"""() => {{
  {ELEMENTS}
  const {{body, documentElement: html, scrollingElement: page}} = document;
  if (!page || !body) return [html];
  const {{direction, writingMode, display}} = getComputedStyle(body);
  if (direction !== "ltr" || writingMode !== "horizontal-tb" || /^(inline|contents)$/.test(display)) return [html];
  const overflowsAcross = element => element.scrollWidth > element.clientWidth + 1;
  const passesEdge = element => element.getBoundingClientRect().right + scrollX > page.clientWidth + 2;
  // On paper the page's own `scrollWidth` is still at least the screen's. In quirks mode the body reports that one.
  if ((page === html ? [...html.children] : [html]).some(one => overflowsAcross(one) || passesEdge(one))) return [html];
  const found = [];
  for (const element of elements(html)) {{
    const {{overflow, position, contain}} = getComputedStyle(element), clips = overflow !== "visible";
    // These may be left out of the `scrollWidth` of their ancestors.
    if (position === "absolute" || contain !== "none")
      if (passesEdge(element) || !clips && overflowsAcross(element)) return [html];
    if (clips && (overflowsAcross(element) || element.scrollHeight > element.clientHeight)) found.push(element);
  }}
  return found;
}}"""
# `ink` is the box of what an element visibly paints, and `text` is the box of the part that is text.
_SURVEY = """(measured, ancestors) => {
  const none = {left: Infinity, top: Infinity, right: -Infinity, bottom: -Infinity};
  const join = (a, b) => ({left: Math.min(a.left, b.left), top: Math.min(a.top, b.top),
    right: Math.max(a.right, b.right), bottom: Math.max(a.bottom, b.bottom)});
  const within = (a, b) => {
    const overlap = {left: Math.max(a.left, b.left), top: Math.max(a.top, b.top),
      right: Math.min(a.right, b.right), bottom: Math.min(a.bottom, b.bottom)};
    return overlap.left < overlap.right && overlap.top < overlap.bottom ? overlap : none;
  };
  const html = document.documentElement, range = new Range(), drawn = new Map(), scrollers = [], cut = new Set();
  const rootOverflow = getComputedStyle(html).overflow;
  const walk = (element, isMeasured) => {
    let ink = none, text = none;
    isMeasured ||= measured.has(element);
    if (!isMeasured && !ancestors.has(element)) return {ink, text};
    const style = getComputedStyle(element);
    if (style.opacity === "0" || style.display !== "contents" && !element.checkVisibility()) return {ink, text};
    const whole = element.matches("img, svg, canvas, video, iframe, input, select, textarea");
    const slotted = element.assignedNodes?.({flatten: true});
    const children = whole ? [] : slotted?.length ? slotted : (element.shadowRoot ?? element).childNodes;
    for (const child of children) {
      if (child.nodeType === 1) {
        const inner = walk(child, isMeasured);
        ink = join(ink, inner.ink), text = join(text, inner.text);
      } else if (isMeasured && child.nodeType === 3 && style.visibility === "visible" && child.data.trim()) {
        range.selectNode(child);
        const box = range.getBoundingClientRect();
        if (box.width) text = join(text, box);
      }
    }
    if (!isMeasured) return {ink: none, text: none};
    ink = join(ink, text);
    const painted = whole || element.localName === "table" || !element.firstElementChild
      && (style.backgroundColor !== "rgba(0, 0, 0, 0)" || style.backgroundImage !== "none");
    if (painted && style.visibility === "visible") ink = join(ink, element.getBoundingClientRect());
    drawn.set(element, {ink, text});
    const isPage = element === html || element === document.body && rootOverflow === "visible";
    if (style.overflow !== "visible" && !isPage && !/^(inline|contents)$/.test(style.display)) {
      const box = element.getBoundingClientRect(), seen = box.width > 4 && box.height > 4;
      const down = element.scrollHeight > element.clientHeight + 4;
      const across = element.scrollWidth > element.clientWidth + 4;
      const scrolls = element === document.body || /auto|scroll/.test(style.overflow) && element.localName !== "select";
      const below = down && text.bottom - box.bottom > 20 && style.webkitLineClamp === "none";
      const beside = across && Math.max(text.right - box.right, box.left - text.left) > 20;
      if (seen && scrolls && (down || across) && ink.left < Infinity) scrollers.push({element, down});
      else if (seen && (below || beside && style.textOverflow === "clip")) cut.add(element);
      if (below && box.height > innerHeight / 2 && box.width > innerWidth / 2) drawn.get(element).hidesMuch = true;
      ink = within(ink, box), text = within(text, box);
    }
    return style.position === "fixed" ? {ink: none, text: none} : {ink, text};
  };
  const {ink} = walk(html, false), width = (document.scrollingElement ?? html).clientWidth;
  const rtl = getComputedStyle(document.body ?? html).direction === "rtl";
  return {drawn, scrollers, cut, width, needed: Math.max(0, rtl ? width - ink.left - scrollX : ink.right + scrollX)};
}"""
_BEGIN = f"""() => {{
  const parent = node => node.assignedSlot ?? node.parentElement ?? node.getRootNode().host;
  const line = node => node ? [node, ...line(parent(node))] : [];
  const others = node => [...node.parentNode.children].filter(other => other !== node);
  const state = globalThis.paper ??= {{undo: [], opened: new Map(), x: scrollX, y: scrollY}};
  const survey = () => {{
    // An element that has been opened is compared with everything around it.
    const measured = state.opened.size ? [document.documentElement] : ({_FIND_OVERFLOWING})();
    return ({_SURVEY})(new Set(measured), new Set(measured.flatMap(line)));
  }};
  const set = (element, rules) => {{
    for (const [name, value] of Object.entries(rules)) {{
      const {{style}} = element, before = [style.getPropertyValue(name), style.getPropertyPriority(name)];
      const had = element.hasAttribute("style");
      state.undo.push(() => {{
        style.setProperty(name, ...before);
        if (!had && !element.getAttribute("style")) element.removeAttribute("style");
      }});
      style.setProperty(name, value, "important");
    }}
  }};
  const open = ({{element, down}}) => {{
    // A row of cards that is intended to be swiped would shrink the whole document.
    if (state.opened.has(element) || !down && !element.matches("pre, table, :has(pre, table)")) return false;
    const {{scrollLeft: left, scrollTop: top}} = element;
    state.opened.set(element, {{left, top, down, window: element.clientHeight, length: element.scrollHeight}});
    const chain = line(element).map(node => [node, node.offsetHeight, getComputedStyle(node).top]);
    for (const [node, , top] of chain) {{
      const {{position, display, overflow, width}} = getComputedStyle(node);
      const around = parent(node) && getComputedStyle(parent(node));
      set(node, {{"transition-property": "none", "overflow-x": "visible", "overflow-y": "visible", contain: "none"}});
      if (display === "block" && overflow !== "visible") set(node, {{display: "flow-root"}});
      if (!down) continue;
      set(node, {{height: "auto", "max-height": "none"}});
      if (node.localName === "textarea") set(node, {{display: "block", width, "field-sizing": "content"}});
      if (/fixed|absolute/.test(position)) set(node, {{position: "absolute", top, bottom: "auto"}});
      if (/flex/.test(around?.display) && /column/.test(around.flexDirection))
        set(node, {{"flex-basis": "auto", "flex-shrink": "0"}});
      // What is fixed would be printed on every sheet, over the content.
      for (const other of others(node))
        if (getComputedStyle(other).position === "fixed") set(other, {{position: "absolute"}});
    }}
    for (const [node, height] of chain) if (node.offsetHeight < height) set(node, {{"min-height": `${{height}}px`}});
    return true;
  }};
  const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 4
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 4;
  const isIllegible = (drawn, element, {{down, window, length}}) => {{
    if (!drawn.has(element)) return false;
    const {{ink, text}} = drawn.get(element);
    // A list that draws only the rows in sight is mostly empty once it is opened.
    const hollow = down && Math.min(length, Math.max(element.offsetHeight, element.scrollHeight))
      - (ink.bottom - ink.top) > Math.max(window, 100);
    return hollow || text.top + scrollY < -4
      || line(element).flatMap(others).some(other => drawn.has(other) && meet(drawn.get(other).text, text));
  }};
  const first = survey();
  const locked = [document.documentElement, document.body]
    .some(node => node && /hidden|clip/.test(getComputedStyle(node).overflowX));
  first.scrollers.forEach(open);
  state.query = {SCREEN_QUERY};
  const measure = () => {{
    const {{drawn, scrollers, cut, width, needed}} = survey();
    const hidden = scrollers.length > 0 || [...state.opened].some(([node, was]) => isIllegible(drawn, node, was))
      || [...cut].some(node => !first.cut.has(node) || first.drawn.get(node).hidesMuch);
    const height = (document.scrollingElement ?? document.documentElement).clientHeight;
    return {{scrollers, hidden, width, height, needed, intended: locked && first.needed > first.width + 2}};
  }};
  state.query.onchange = ({{matches}}) => {{ if (!matches) state.printed = measure(); }};
  state.anchor = () => {{
    const {{body, documentElement: html}} = document;
    if (!body || getComputedStyle(body).direction !== "rtl") return;
    const {{left, right}} = body.getBoundingClientRect();
    if (Math.abs(left - (innerWidth - right)) > 1) set(body, {{"margin-left": "auto"}});
    set(body, {{direction: "rtl"}}), set(html, {{direction: "ltr", contain: "style"}});
  }};
  state.getResult = more => {{
    const {{scrollers, ...printed}} = state.printed ?? measure();
    state.printed = null;
    return {{...printed, opened: more && scrollers.filter(open).length > 0}};
  }};
}}"""
_END = """() => {
  const {undo, opened, query, x, y} = paper;
  query.onchange = globalThis.paper = null;
  undo.reverse().forEach(step => step());
  for (const [node, {left, top}] of opened) node.scrollTo({left, top, behavior: "instant"});
  if (opened.size) scrollTo({left: x, top: y, behavior: "instant"});
}"""


@dataclass(frozen=True)
class PrintMeasurement:
    """How the page was laid out on the paper."""

    width: float
    """The paper's width between its margins, in the page's pixels."""
    height: float
    needed: float
    """The content's width. It may be 0 if the content fits."""
    intended: bool
    """The page hides its horizontal overflow on a screen too, so that is intended."""
    hidden: bool
    """Something is still behind a scroll bar, cut off by an element, or covered."""
    opened: bool
    """Elements that scroll only at the paper's width have now been expanded, so another print would show more."""

    @property
    def too_wide(self) -> bool:
        return self.needed > self.width + 2


async def begin(tab: Tab) -> None:
    await tab.call(_BEGIN)


async def prepare_to_scale(tab: Tab) -> None:
    """Make the root left-to-right. Otherwise Chromium shifts a wide right-to-left page off the paper when scaling."""
    await tab.call("() => paper.anchor()")


async def measure(tab: Tab, open_more: bool = False) -> PrintMeasurement:
    """Measure the latest print. With `open_more`, also expand the elements that still scroll."""
    return PrintMeasurement(**await tab.call("more => paper.getResult(more)", open_more))


async def end(tab: Tab) -> None:
    await tab.call(_END)
