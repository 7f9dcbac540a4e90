"""The JavaScript that finds, checks and changes a recording's elements in a page."""

from apps.browser.automation.frame_geometry import GET_PARENT
from apps.browser.page.scripts import ELEMENTS

_STORED_MATCHES = 'Symbol.for("loadline.matches")'
_CLICK_GUARD = 'Symbol.for("loadline.click")'
_QUERY = rf"""(root, part) => {{
  {ELEMENTS}
  const squeezed = text => text.replace(/\s+/g, " ").trim();
  // Returns the innermost elements that contain the text, each with all of its own text.
  const containing = (scope, normalize, wanted) => {{
    const found = [];
    const read = node => {{
      if (node.nodeType === 3) return node.data;
      if (["HEAD", "SCRIPT", "STYLE"].includes(node.nodeName)) return "";
      const isElement = node.nodeType === 1, before = found.length;
      const isField = isElement
        && node.matches("select, textarea, input:not([type=checkbox], [type=radio], [type=image])");
      const inner = [...node.childNodes, ...node.shadowRoot?.childNodes ?? []].map(read).join("");
      const text = isField ? node.value : inner;
      if (isElement && found.length === before && normalize(text).includes(wanted)) found.push({{node, text}});
      return text;
    }};
    read(scope);
    return found;
  }};
  const withText = (scope, wanted, mustBeWhole) => {{
    const exact = containing(scope, text => text, wanted), whole = [], partial = [], loose = squeezed(wanted);
    for (const {{node, text}} of exact.length ? exact : containing(scope, squeezed, loose))
      (squeezed(text) === loose ? whole : partial).push(node);
    return mustBeWhole ? whole : [...whole, ...partial];
  }};
  const [, kind, query] = part.match(/^(?:(text|whole|xpath|pierce)\/)?([^]*)/);
  const inside = scope => {{
    if (kind === "text" || kind === "whole") return withText(scope, query, kind === "whole");
    if (kind === "pierce") return elements(scope).filter(node => node.matches(query));
    if (kind !== "xpath") return [...scope.querySelectorAll(query)];
    // XPath takes no shadow root as its start.
    const start = scope instanceof ShadowRoot ? scope.firstElementChild : scope;
    const nodes = start && document.evaluate(query, start, null, XPathResult.ORDERED_NODE_SNAPSHOT_TYPE);
    return Array.from({{length: nodes?.snapshotLength ?? 0}}, (_, at) => nodes.snapshotItem(at))
      .map(node => node.nodeType === 1 ? node : node.parentElement).filter(Boolean);
  }};
  try {{
    const shadowed = root.shadowRoot ? inside(root.shadowRoot) : [];
    return shadowed.length ? shadowed : inside(root);
  }} catch (error) {{
    if (error.name !== "SyntaxError") throw error;
    return [];  // another alternative may still find it
  }}
}}"""
QUERY_THIS = f"function (part) {{ return ({_QUERY})(this, part); }}"
# The accessibility tree also has the internals of the browser's own controls, which no step can act on.
STORE_MATCHES = f"""function (at, ...nodes) {{
  const isOpen = root => root === this || root.host?.shadowRoot === root;
  (window[{_STORED_MATCHES}] ??= {{}})[at] = nodes.filter(node => node.nodeType === 1 && isOpen(node.getRootNode()));
}}"""
# A null chain has its matches stored already. If none are stored, the frame has a new document.
_MATCHES = f"""(chains, onlyShown, needsFileInput) => {{
  const left = window[{_STORED_MATCHES}] ?? {{}};
  delete window[{_STORED_MATCHES}];
  if (chains.some((chain, at) => !chain && !left[at])) return null;
  const follow = chain => chain.reduce((roots, part) => roots.flatMap(root => ({_QUERY})(root, part)), [document]);
  const isShown = element => {{
    const {{width, height}} = element.getBoundingClientRect();
    return width > 0 && height > 0 && element.checkVisibility({{visibilityProperty: true}});
  }};
  const isUsable = element => needsFileInput ? element.matches("input[type=file]") : !onlyShown || isShown(element);
  return chains.map((chain, at) => [...new Set(chain ? follow(chain) : left[at])])
    .map(found => found.filter(element => element.isConnected && isUsable(element)));
}}"""
# A field's recorded text is its value at the time, which does not identify the field.
# If all the selectors agree on one element, the result is that element, which saves the calls that read an object.
FIND_BEST_MATCH = f"""([chains, kinds, needsFileInput]) => {{
  const all = ({_MATCHES})(chains, true, needsFileInput) ?? [];
  const worded = new Set(all.filter((_, at) => ["name", "text"].includes(kinds[at])).flat());
  const isField = element => element.isContentEditable
    || element.matches("select, textarea, input:not([type=button], [type=submit], [type=reset])");
  const fits = element => worded.has(element)
    || !(kinds.includes("name") || (kinds.includes("text") && !isField(element)));
  const matches = all.map((found, at) => kinds[at] === "position" ? found.filter(fits) : found);
  const at = matches.findIndex(found => found.length);
  let best = matches[at] ?? [];
  for (const others of matches.slice(at + 1)) {{
    const known = new Set(others), agreed = best.filter(element => known.has(element));
    if (agreed.length) best = agreed;
  }}
  const misses = matches.map(found => !found.includes(best[0]));
  return best.length === 1 && !misses.includes(true) ? best[0] : {{element: best[0], count: best.length, misses}};
}}"""
COUNT_MATCHES = f"""([chains, onlyShown, wanted]) => {{
  const matches = ({_MATCHES})(chains, onlyShown), {{properties, attributes}} = JSON.parse(wanted);
  if (!matches) return null;
  const has = (actual, part) => part !== null && typeof part === "object"
    ? Object(actual) === actual && Object.entries(part).every(([key, value]) => has(actual[key], value))
    : actual === part;
  const fits = element => has(element, properties)
    && Object.entries(attributes).every(([name, value]) => element.getAttribute(name) === value);
  const found = matches.find(list => list.length) ?? [];
  return [found.length, found.every(fits)];
}}"""
# Recorder measures from the outside of the border, and Playwright from the inside. Null means the centre. A point that
# is only covered is kept: on a map or a slider, the centre means something else.
GET_CLICK_POINT = """(element, [offsetX, offsetY]) => {
  element.scrollIntoViewIfNeeded();
  const box = element.getBoundingClientRect(), style = getComputedStyle(element);
  const x = offsetX ?? box.width / 2, y = offsetY ?? box.height / 2;
  const left = box.x + x, top = box.y + y, root = element.getRootNode(), hit = root.elementFromPoint(left, top);
  const isOn = rect => left >= rect.left && left < rect.right && top >= rect.top && top < rect.bottom;
  const showsParent = hit && hit !== element && (hit.contains(element) || hit.contains(root.host ?? null));
  if (showsParent || ![...element.getClientRects()].some(isOn)) return null;
  return {x: x - parseInt(style.borderLeftWidth), y: y - parseInt(style.borderTopWidth)};
}"""
# `mayBeDisabled` is true of more elements than Playwright takes for disabled, since Playwright then decides.
_ANCESTORS = f"""
  {GET_PARENT}
  const withAncestors = element => element ? [element, ...withAncestors(getParent(element))] : [];
  const mayBeDisabled = element => withAncestors(element)
    .some(node => node.matches(":disabled, [aria-disabled]:not([aria-disabled=false])"));
"""
# Returns `position`, as `GET_CLICK_POINT` does. If the element can be clicked there at once, it also returns that
# `point` of the viewport, and blocks a click that lands elsewhere, as on an overlay that opens on hover.
PREPARE_CLICK = f"""(element, offset) => {{
  {_ANCESTORS}
  const before = element.getBoundingClientRect(), position = ({GET_CLICK_POINT})(element, offset);
  const box = element.getBoundingClientRect(), {{scale, offsetLeft, offsetTop}} = window.visualViewport;
  const mayScroll = box.x !== before.x || box.y !== before.y
    || withAncestors(element).some(node => getComputedStyle(node).scrollBehavior === "smooth");
  const isZoomed = scale !== 1 || offsetLeft || offsetTop || element.currentCSSZoom !== 1;
  if (!position || mayScroll || isZoomed || mayBeDisabled(element) || matchMedia("(scripting: none)").matches)
    return {{position}};
  const [x, y] = [box.x + (offset[0] ?? box.width / 2), box.y + (offset[1] ?? box.height / 2)]
    .map(pixels => Math.trunc(pixels * 100) / 100);
  if (!element.contains(element.getRootNode().elementFromPoint(x, y))) return {{position}};
  const control = element.matches("input, select, textarea") || element.isContentEditable ? element
    : element.closest("button, a, [role=button], [role=link]") ?? element;
  const guard = window[{_CLICK_GUARD}] = {{lifted: new AbortController(), hasBlocked: false}};
  const check = event => {{
    if (!event.isTrusted) return;
    if (!guard.hasBlocked && event.composedPath().includes(control)) return guard.lifted.abort();
    guard.hasBlocked = true;
    event.preventDefault(), event.stopImmediatePropagation();
  }};
  for (const type of "pointerdown mousedown pointerup mouseup click auxclick dblclick contextmenu".split(" "))
    window.addEventListener(type, check, {{capture: true, signal: guard.lifted.signal}});
  return {{position, point: {{x, y}}}};
}}"""
# Returns true if the click was blocked.
REMOVE_CLICK_GUARD = f"""() => {{
  const guard = window[{_CLICK_GUARD}];
  delete window[{_CLICK_GUARD}];
  guard.lifted.abort();
  return guard.hasBlocked;
}}"""
SCROLL_FRAME_INTO_VIEW = """frame => {
  const {width, height} = frame.getBoundingClientRect();
  if (!width || !height || !frame.checkVisibility({visibilityProperty: true})) return false;
  frame.scrollIntoView({block: "nearest", inline: "nearest", behavior: "instant"});
  return true;
}"""
# Returns the field's type, and true if it is an `<input>` or a `<textarea>` that can be typed into at once.
DESCRIBE_FIELD = f"""field => {{
  {_ANCESTORS}
  const type = field.localName === "input" ? field.type
    : field.matches("select, textarea") ? field.localName : field.isContentEditable ? "editable" : "other";
  const isShown = field.offsetWidth * field.offsetHeight > 0 && field.checkVisibility({{visibilityProperty: true}});
  return [type, field.matches(":is(input, textarea):read-write") && isShown && !mayBeDisabled(field)];
}}"""
# An early Recorder saved a checkbox's `value` after each click, whether that checked or cleared it.
SET_CHECKED = """(box, [value, clicked]) => {
  if (value === box.value && clicked && (clicked.closest("label")?.control ?? clicked) === box) return null;
  const wanted = value === box.value || !["false", "off", ""].includes(value);
  if (box.checked !== wanted) box.click();
  return wanted;
}"""
# Keys go to the focused element, and a page may move the focus or replace the field at any time.
GUARD_INPUT = """(field, selectsText) => {
  const lifted = new AbortController();
  const guard = event => {
    const path = event.composedPath();
    if (!event.isTrusted || path.includes(field) || (path[0].isContentEditable && path[0].contains(field))) return;
    event.preventDefault(), event.stopImmediatePropagation();
  };
  for (const type of ["keydown", "beforeinput"])
    window.addEventListener(type, guard, {capture: true, signal: lifted.signal});
  if (selectsText) field.select(), field.focus();
  return lifted;
}"""
HAS_FOCUS = "field => field.getRootNode().activeElement === field"
GET_VALUE = """field => [
  field.matches("input[type=checkbox], input[type=radio]") ? field.checked : String(field.value ?? field.innerText),
  field.isConnected,
]"""
SET_VALUE = """(element, value) => {
  if (!("value" in element)) return false;
  element.focus(), element.value = value;
  for (const type of ["input", "change"]) element.dispatchEvent(new Event(type, {bubbles: true, composed: true}));
  return true;
}"""
SCROLL_ELEMENT = '(element, [left, top]) => element.scrollTo({left, top, behavior: "instant"})'
SCROLL_PAGE = '([left, top]) => window.scrollTo({left, top, behavior: "instant"})'
