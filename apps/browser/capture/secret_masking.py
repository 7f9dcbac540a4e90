"""Replaces secrets with dots while a page is captured, and then restores the page."""

import contextlib
import itertools
from collections.abc import AsyncIterator
from typing import Any

from apps.browser.cdp.frame import Frame
from apps.browser.cdp.javascript import RemoteObject
from apps.browser.failures import BrowserError, best_effort
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.scripts import ELEMENTS
from apps.browser.page.tab import Tab
from apps.jobspec.redaction import Redactor

_FRAME_S = 2
_TYPED = 'Symbol.for("loadline.typed")'
MARK_FIELD = f"(field, isSecret) => {{ (field.control ?? field)[{_TYPED}] = isSecret; }}"
"""Records whether a field holds a secret. Its text may not match, since a page may reformat a card number."""
TYPED_ATTRIBUTE = "data-loadline-typed"
# The record is a property in the page's own world, which an isolated world cannot see.
_FLAG_TYPED = f"""isFlagged => {{
  {ELEMENTS}
  for (const field of elements())
    if (field[{_TYPED}] && field.type !== "password" && (field.value ?? field.textContent) || !isFlagged)
      field.toggleAttribute("{TYPED_ATTRIBUTE}", isFlagged);
}}"""
_READ = f"""links => {{
  const runs = [[]], attributes = [], fields = [], roots = [document];
  const note = (element, name, text) => text && attributes.push({{element, name, text}});
  const walk = parent => {{
    for (const child of parent.childNodes) {{
      if (child.nodeType === 3) runs.at(-1).push({{node: child, text: child.data}});
      if (child.nodeType !== 1 || child.matches("script, style, title")) continue;
      for (const name of ["placeholder", "alt"]) note(child, name, child.getAttribute(name));
      if (child.localName === "optgroup") note(child, "label", child.label);
      if (links && child.matches("a, area")) {{
        // A relative link takes on the page's own address.
        const name = child.hasAttribute("href") ? "href" : "xlink:href", given = child.getAttribute(name);
        note(child, name, typeof child.href === "string" && !given?.startsWith("#") ? child.href : given);
      }}
      if (child.localName === "option") {{ note(child, "label", child.label); continue; }}  // its text may be its value
      if (child.matches("input, textarea")) {{
        if (child.value && child.type !== "password") fields.push({{element: child, text: child.value}});
        continue;
      }}
      if (child[{_TYPED}]) fields.push({{element: child, text: child.textContent}});
      const apart = child.localName === "br" || getComputedStyle(child).display !== "inline";
      if (apart) runs.push([]);
      if (child.shadowRoot) roots.push(child.shadowRoot), walk(child.shadowRoot);
      walk(child);
      if (apart) runs.push([]);
    }}
  }};
  walk(document);
  return {{runs: runs.filter(run => run.some(item => item.text.trim())), attributes, fields, roots, undo: []}};
}}"""
_TEXTS = f"""({{runs, attributes, fields}}) => ({{
  runs: runs.map(run => run.map(item => item.text)),
  attributes: attributes.map(item => item.text),
  fields: fields.map(field => [field.text, Boolean(field.element[{_TYPED}])]),
}})"""
# Editable content is masked with CSS only, or the page might save the dots to the site.
_MASK = """({runs, attributes, fields, roots, undo}, plan) => {
  let shown = false;
  const sight = element => shown ||= Boolean((element.closest("select") ?? element).checkVisibility());
  const styled = new Set(), property = "-webkit-text-security";
  const style = element => {
    if (styled.has(element)) return;
    styled.add(element), sight(element);
    const had = element.hasAttribute("style");
    const before = [element.style.getPropertyValue(property), element.style.getPropertyPriority(property)];
    element.style.setProperty(property, "disc", "important");
    undo.push(() => {
      element.style.setProperty(property, ...before);
      if (!had && !element.getAttribute("style")) element.removeAttribute("style");
    });
  };
  const checked = new Map(runs.flat().map(item => [item.node, item.text]));
  const write = (node, masked) => {
    const before = node.data, parent = node.parentElement ?? node.parentNode?.host;
    if (!parent || masked === before) return;
    if (parent.isContentEditable) return style(parent);
    sight(parent), checked.set(node, node.data = masked);
    undo.push(() => { if (node.data === masked) node.data = before; });
  };
  for (const at of plan.fields) style(fields[at].element);
  for (const [at, masked] of plan.attributes) {
    const {element, name} = attributes[at], before = element.getAttribute(name);
    sight(element), element.setAttribute(name, masked);
    undo.push(() => {
      if (element.getAttribute(name) !== masked) return;
      before === null ? element.removeAttribute(name) : element.setAttribute(name, before);
    });
  }
  for (const [run, at, masked] of plan.texts) {
    const {node, text} = runs[run][at];
    if (node.data === text) write(node, masked);
  }
  // The page may write the text again, as a clock does. One that undoes each change must not make this endless.
  let sweeps = 500;
  const withDots = (text, secret) => text.replaceAll(secret, "•".repeat([...secret].length));
  const sweep = () => {
    if (sweeps-- > 0) for (const root of roots) {
      const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
      for (let node; node = walker.nextNode(); )
        if (checked.get(node) !== node.data && !node.parentElement?.closest("script, style, title, option, textarea"))
          write(node, plan.found.reduce(withDots, node.data));
    }
    observer.takeRecords();
  };
  const observer = new MutationObserver(sweep);
  for (const root of roots) observer.observe(root, {subtree: true, childList: true, characterData: true});
  undo.push(() => observer.disconnect());
  sweep();
  return shown;
}"""
_UNMASK = "({undo}) => undo.splice(0).reverse().forEach(step => step())"


@contextlib.asynccontextmanager
async def mask_secrets(tab: Tab, builder: OutcomeBuilder, links: bool = False) -> AsyncIterator[None]:
    if not builder.redact:
        yield
        return
    handles: list[RemoteObject] = []
    async with tab.restore_afterwards(lambda: _unmask(handles)):
        is_visible = await _mask_frame(tab.page.main_frame, builder.redact, links, handles)
        for frame in tab.page.frames[1:]:
            async with best_effort(_FRAME_S if not frame.url else None):  # it may be detached, or never have loaded
                is_visible |= await _mask_frame(frame, builder.redact, links, handles)
        yield
    if is_visible:
        builder.warn_redacted("a PDF" if links else "a screenshot")


@contextlib.asynccontextmanager
async def flag_typed_fields(tab: Tab, frame: Frame) -> AsyncIterator[None]:
    """Give `TYPED_ATTRIBUTE` to the frame's fields that show a secret which a step has typed."""
    async with tab.restore_afterwards(lambda: frame.evaluate(_FLAG_TYPED, False)):
        await frame.evaluate(_FLAG_TYPED, True)
        yield


async def _mask_frame(frame: Frame, redact: Redactor, links: bool, handles: list[RemoteObject]) -> bool:
    """Mask one frame. Its texts are matched in Python, since a frame of another site must not be given the secrets."""
    handles.append(handle := await frame.evaluate_handle(_READ, links))
    plan = _plan_masking(await handle.evaluate(_TEXTS), redact)
    return any(plan.values()) and bool(await handle.evaluate(_MASK, plan))


async def _unmask(handles: list[RemoteObject]) -> None:
    for handle in handles:
        with contextlib.suppress(BrowserError):  # its document has gone
            await handle.evaluate(_UNMASK)
            handle.dispose()


def _plan_masking(page: dict[str, Any], redact: Redactor) -> dict[str, list[Any]]:
    texts, matched = [], set()
    for number, run in enumerate(page["runs"]):
        joined, starts = "".join(run), list(itertools.accumulate(map(len, run), initial=0))
        # A secret may be split over several elements, or be a whole word only within its own element.
        spans = redact.find_spans(joined)
        if len(run) > 1:
            for start, text in zip(starts, run, strict=False):
                spans += [(start + first, start + last) for first, last in redact.find_spans(text)]
        matched |= {joined[start:end] for start, end in spans}
        masked = replace_with_dots(joined, spans)
        parts = (masked[start:end] for start, end in itertools.pairwise(starts))
        texts += [[number, index, part] for index, part in enumerate(parts) if part != run[index]]
    attributes = ((index, text, redact.find_spans(text)) for index, text in enumerate(page["attributes"]))
    return {
        "texts": texts,
        "found": sorted(matched, key=len, reverse=True),
        "attributes": [[index, replace_with_dots(text, spans)] for index, text, spans in attributes if spans],
        "fields": [index for index, (text, typed) in enumerate(page["fields"]) if typed or redact.find_spans(text)],
    }


def replace_with_dots(text: str, spans: list[tuple[int, int]]) -> str:
    for start, end in spans:
        text = text[:start] + "•" * (end - start) + text[end:]
    return text
