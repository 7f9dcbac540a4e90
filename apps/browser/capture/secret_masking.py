"""Shows secrets as dots for as long as a capture takes, and then puts the page back."""

import asyncio
import contextlib
import itertools
from collections.abc import AsyncIterator
from typing import Any

from playwright.async_api import Error as PlaywrightError
from playwright.async_api import Frame, JSHandle, Locator

from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.tab import Tab
from apps.jobspec.redaction import Redactor

_FRAME_S = 2
_TYPED = 'Symbol.for("loadline.typed")'
_READ = f"""links => {{
  const runs = [[]], attributes = [], fields = [], roots = [document];
  const note = (element, name, text) => text && attributes.push({{element, name, text}});
  const walk = parent => {{
    for (const it of parent.childNodes) {{
      if (it.nodeType === 3) runs.at(-1).push({{node: it, text: it.data}});
      if (it.nodeType !== 1 || it.matches("script, style, title, noscript")) continue;
      for (const name of ["placeholder", "alt"]) note(it, name, it.getAttribute(name));
      if (it.localName === "optgroup") note(it, "label", it.label);
      if (links && it.matches("a, area")) {{
        // A relative link takes on the page's own address.
        const name = it.hasAttribute("href") ? "href" : "xlink:href", given = it.getAttribute(name);
        note(it, name, typeof it.href === "string" && !given?.startsWith("#") ? it.href : given);
      }}
      if (it.localName === "option") {{ note(it, "label", it.label); continue; }}  // its text may be its value
      if (it.matches("input, textarea")) {{
        if (it.value && it.type !== "password") fields.push({{element: it, text: it.value}});
        continue;
      }}
      if (it[{_TYPED}]) fields.push({{element: it, text: it.textContent}});
      const apart = it.localName === "br" || getComputedStyle(it).display !== "inline";
      if (apart) runs.push([]);
      if (it.shadowRoot) roots.push(it.shadowRoot), walk(it.shadowRoot);
      walk(it);
      if (apart) runs.push([]);
    }}
  }};
  walk(document);
  return {{runs: runs.filter(run => run.some(it => it.text.trim())), attributes, fields, roots, undo: []}};
}}"""
_TEXTS = f"""({{runs, attributes, fields}}) => ({{
  runs: runs.map(run => run.map(it => it.text)),
  attributes: attributes.map(it => it.text),
  fields: fields.map(it => [it.text, Boolean(it.element[{_TYPED}])]),
}})"""
# What a person can edit is masked by style alone, or the page might save the dots at the site.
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
  const judged = new Map(runs.flat().map(it => [it.node, it.text]));
  const write = (node, masked) => {
    const before = node.data, parent = node.parentElement ?? node.parentNode?.host;
    if (!parent || masked === before) return;
    if (parent.isContentEditable) return style(parent);
    sight(parent), judged.set(node, node.data = masked);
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
  const sweep = () => {
    if (sweeps-- > 0) for (const root of roots) {
      const walker = document.createTreeWalker(root, NodeFilter.SHOW_TEXT);
      for (let node; node = walker.nextNode(); )
        if (judged.get(node) !== node.data && !node.parentElement?.closest("script, style, title, option, textarea"))
          write(node, plan.found.reduce((text, it) => text.replaceAll(it, "•".repeat([...it].length)), node.data));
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


async def mark_field(field: Locator, is_secret: bool) -> None:
    """A page may reformat what is typed, as with a card's number, so the field is known by itself too."""
    await field.evaluate(f"(it, isSecret) => {{ (it.control ?? it)[{_TYPED}] = isSecret; }}", is_secret)


@contextlib.asynccontextmanager
async def mask_secrets(tab: Tab, report: OutcomeBuilder, links: bool = False) -> AsyncIterator[None]:
    if not report.redact:
        yield
        return
    read: list[JSHandle] = []
    try:
        shown = await _mask_frame(tab.page.main_frame, report.redact, links, read)
        for frame in tab.page.frames[1:]:
            with contextlib.suppress(PlaywrightError, TimeoutError):  # it may be detached, or never have loaded
                async with asyncio.timeout(_FRAME_S if not frame.url else None):
                    shown |= await _mask_frame(frame, report.redact, links, read)
        yield
    except BaseException:
        tab.watch.spawn(_unmask(read))  # not awaited, since the page may be what does not answer
        raise
    await _unmask(read)
    if shown:
        report.warn_redacted("a PDF" if links else "a screenshot")


async def _mask_frame(frame: Frame, redact: Redactor, links: bool, read: list[JSHandle]) -> bool:
    """Texts are read out and judged here, since a frame of another site must not be handed the secrets."""
    read.append(found := await frame.evaluate_handle(_READ, links))
    plan = _plan_masking(await found.evaluate(_TEXTS), redact)
    return any(plan.values()) and bool(await found.evaluate(_MASK, plan))


async def _unmask(read: list[JSHandle]) -> None:
    for found in read:
        with contextlib.suppress(PlaywrightError):  # its document has gone
            await found.evaluate(_UNMASK)
            await found.dispose()


def _plan_masking(page: dict[str, Any], redact: Redactor) -> dict[str, list[Any]]:
    texts, found = [], set()
    for number, run in enumerate(page["runs"]):
        whole, starts = "".join(run), list(itertools.accumulate(map(len, run), initial=0))
        # A secret may be split over several elements, or stand as a word only within its own.
        spans = redact.find_spans(whole)
        if len(run) > 1:
            spans += [
                (start + a, start + b)
                for start, text in zip(starts, run, strict=False)
                for a, b in redact.find_spans(text)
            ]
        found |= {whole[start:end] for start, end in spans}
        masked = _replace_with_dots(whole, spans)
        parts = (masked[start:end] for start, end in itertools.pairwise(starts))
        texts += [[number, at, part] for at, part in enumerate(parts) if part != run[at]]
    attributes = ((at, text, redact.find_spans(text)) for at, text in enumerate(page["attributes"]))
    return {
        "texts": texts,
        "found": sorted(found, key=len, reverse=True),
        "attributes": [[at, _replace_with_dots(text, spans)] for at, text, spans in attributes if spans],
        "fields": [at for at, (text, typed) in enumerate(page["fields"]) if typed or redact.find_spans(text)],
    }


def _replace_with_dots(text: str, spans: list[tuple[int, int]]) -> str:
    for start, end in spans:
        text = text[:start] + "•" * (end - start) + text[end:]
    return text
