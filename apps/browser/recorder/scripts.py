"""The JavaScript that finds a recording's elements in a page, and judges them."""

from apps.browser.page.scripts import ELEMENTS

_STORED_MATCHES = 'Symbol.for("loadline.matches")'
_QUERY = rf"""(root, part) => {{
  {ELEMENTS}
  const squeezed = text => text.replace(/\s+/g, " ").trim();
  const withText = (scope, wanted) => {{
    const whole = [], partly = [], starting = [];
    let hits = 0;
    const read = node => {{
      if (node.nodeType === 3) return node.data;
      const isElement = node.nodeType === 1, before = hits;
      if (isElement && node.matches("head, script, style, noscript")) return "";
      const isField = isElement
        && node.matches("select, textarea, input:not([type=checkbox], [type=radio], [type=image])");
      const children = [...node.childNodes, ...node.shadowRoot?.childNodes ?? []];
      const text = isField ? node.value : children.map(read).join("");
      if (isElement && hits === before && squeezed(text).includes(wanted)) {{
        hits++, (squeezed(text) === wanted ? whole : partly).push(node);
        if (squeezed(text).startsWith(wanted + " ")) starting.push(node);
      }}
      return text;
    }};
    read(scope);
    return {{text: [...whole, ...partly], whole, start: starting.length === 1 ? starting : []}};
  }};
  const [, kind, query] = part.match(/^(?:(text|whole|start|xpath|pierce)\/)?([^]*)/);
  const inside = scope => {{
    if (["text", "whole", "start"].includes(kind)) return withText(scope, squeezed(query))[kind];
    if (kind === "pierce") return elements(scope).filter(it => it.matches(query));
    if (kind !== "xpath") return [...scope.querySelectorAll(query)];
    // XPath takes no shadow root as its start.
    const start = scope instanceof ShadowRoot ? scope.firstElementChild : scope;
    const nodes = start && document.evaluate(query, start, null, XPathResult.ORDERED_NODE_SNAPSHOT_TYPE);
    return Array.from({{length: nodes?.snapshotLength ?? 0}}, (_, at) => nodes.snapshotItem(at))
      .map(it => it.nodeType === 1 ? it : it.parentElement).filter(Boolean);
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
# The accessibility tree also has the insides of the browser's own controls, which no step can act on.
STORE_MATCHES = f"""function (at, ...nodes) {{
  const isOpen = root => root === this || root.host?.shadowRoot === root;
  (window[{_STORED_MATCHES}] ??= {{}})[at] = nodes.filter(it => it.nodeType === 1 && isOpen(it.getRootNode()));
}}"""
# A chain that is null has been followed already. If nothing was left for it, this is another document by now.
_MATCHES = f"""(chains, onlyShown) => {{
  const left = window[{_STORED_MATCHES}] ?? {{}};
  delete window[{_STORED_MATCHES}];
  if (chains.some((chain, at) => !chain && !left[at])) return null;
  const follow = chain => chain.reduce((roots, part) => roots.flatMap(it => ({_QUERY})(it, part)), [document]);
  const isShown = it => {{
    const {{width, height}} = it.getBoundingClientRect();
    return width > 0 && height > 0 && it.checkVisibility({{visibilityProperty: true}});
  }};
  return chains.map((chain, at) => [...new Set(chain ? follow(chain) : left[at])])
    .map(found => found.filter(it => it.isConnected && (!onlyShown || isShown(it))));
}}"""
# The text of a field is what it held at the time, which does not tell one field from another.
FIND_BEST_MATCH = f"""([chains, kinds]) => {{
  const all = ({_MATCHES})(chains, true) ?? [];
  const worded = new Set(all.filter((_, at) => ["name", "text"].includes(kinds[at])).flat());
  const isField = it => it.isContentEditable
    || it.matches("select, textarea, input:not([type=button], [type=submit], [type=reset])");
  const fits = it => worded.has(it) || !(kinds.includes("name") || (kinds.includes("text") && !isField(it)));
  const matches = all.map((found, at) => kinds[at] === "position" ? found.filter(fits) : found);
  const at = matches.findIndex(it => it.length);
  let best = matches[at] ?? [];
  for (const others of matches.slice(at + 1)) {{
    const known = new Set(others), agreed = best.filter(it => known.has(it));
    if (agreed.length) best = agreed;
  }}
  return {{element: best[0], count: best.length, misses: matches.map(it => !it.includes(best[0]))}};
}}"""
COUNT_MATCHES = f"""([chains, onlyShown, wanted]) => {{
  const matches = ({_MATCHES})(chains, onlyShown), {{properties, attributes}} = JSON.parse(wanted);
  if (!matches) return null;
  const has = (actual, part) => part !== null && typeof part === "object"
    ? Object(actual) === actual && Object.entries(part).every(([key, value]) => has(actual[key], value))
    : actual === part;
  const fits = it => has(it, properties)
    && Object.entries(attributes).every(([name, value]) => it.getAttribute(name) === value);
  const found = matches.find(it => it.length) ?? [];
  return [found.length, found.every(fits)];
}}"""
# Recorder measures from the outside of the border, and Playwright from the inside.
# Null is the centre. A point that is only covered is kept: on a map or a slider, the centre means something else.
GET_CLICK_POINT = """(element, [offsetX, offsetY]) => {
  element.scrollIntoViewIfNeeded();
  const box = element.getBoundingClientRect(), style = getComputedStyle(element);
  const x = offsetX ?? box.width / 2, y = offsetY ?? box.height / 2;
  const left = box.x + x, top = box.y + y, root = element.getRootNode(), hit = root.elementFromPoint(left, top);
  const isOn = it => left >= it.left && left < it.right && top >= it.top && top < it.bottom;
  const showsParent = hit && hit !== element && (hit.contains(element) || hit.contains(root.host ?? null));
  if (showsParent || ![...element.getClientRects()].some(isOn)) return null;
  return {x: x - parseInt(style.borderLeftWidth), y: y - parseInt(style.borderTopWidth)};
}"""
SCROLL_FRAME_INTO_VIEW = """frame => {
  const {width, height} = frame.getBoundingClientRect();
  if (!width || !height || !frame.checkVisibility({visibilityProperty: true})) return false;
  frame.scrollIntoView({block: "nearest", inline: "nearest", behavior: "instant"});
  return true;
}"""
GET_FIELD_TYPE = """it => it.localName === "input" ? it.type
  : it.matches("select, textarea") ? it.localName : it.isContentEditable ? "editable" : "other"
"""
# An early Recorder saved the box's `value` after each click on it, whether that ticked or cleared it.
SET_CHECKED = """(box, [value, clicked]) => {
  if (value === box.value && clicked && (clicked.closest("label")?.control ?? clicked) === box) return null;
  const wanted = value === box.value || !["false", "off", ""].includes(value);
  if (box.checked !== wanted) box.click();
  return wanted;
}"""
# Keys go to whatever has the focus, and a page may move that, or draw the field anew, at any time.
GUARD_INPUT = """field => {
  const lifted = new AbortController();
  const guard = event => {
    const path = event.composedPath();
    if (!event.isTrusted || path.includes(field) || (path[0].isContentEditable && path[0].contains(field))) return;
    event.preventDefault(), event.stopImmediatePropagation();
  };
  for (const type of ["keydown", "beforeinput"])
    window.addEventListener(type, guard, {capture: true, signal: lifted.signal});
  return lifted;
}"""
GET_VALUE = """it => [
  it.matches("input[type=checkbox], input[type=radio]") ? it.checked : String(it.value ?? it.innerText),
  it.isConnected,
]"""
SET_VALUE = """(element, value) => {
  if (!("value" in element)) return false;
  element.focus(), element.value = value;
  for (const type of ["input", "change"]) element.dispatchEvent(new Event(type, {bubbles: true, composed: true}));
  return true;
}"""
SCROLL_ELEMENT = '(element, [left, top]) => element.scrollTo({left, top, behavior: "instant"})'
SCROLL_PAGE = '([left, top]) => window.scrollTo({left, top, behavior: "instant"})'
