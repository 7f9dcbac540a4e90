"""Reads a page's HTML."""

from apps.browser.capture.adjustments.hiding import FIND_HIDDEN
from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.tab import Tab

# Removing the hidden elements would reload their frames, so comments mark the parts of the text to leave out.
_SERIALIZE = f"""() => {{
  const name = `loadline-${{Math.random()}}`.replace(".", "");
  const marks = {FIND_HIDDEN}.flatMap(element => {{
    const [start, end] = [new Comment(`${{name}}(`), new Comment(`${{name}})`)];
    element.before(start), element.after(end);
    return [start, end];
  }});
  const html = document.documentElement?.outerHTML ?? "";
  marks.forEach(mark => mark.remove());
  let depth = 0;
  return !marks.length ? html : html.split(new RegExp(`<!--${{name}}([()])-->`)).filter((part, index) => {{
    if (index % 2) depth += part === "(" ? 1 : -1;
    return !depth && index % 2 === 0;
  }}).join("");
}}"""
# The bytes are UTF-8 whatever the page's were, and a saved file has no header to say so.
_GET_HTML = r"""(room, serialize) => {
  const doctype = document.doctype ? new XMLSerializer().serializeToString(document.doctype) : "";
  let html = serialize();
  if (html.length > room) return html.length;
  const declared = [...document.querySelectorAll("meta[charset], meta[http-equiv=content-type i][content*=charset i]")];
  for (const meta of declared) {
    const right = meta.cloneNode(), name = meta.hasAttribute("charset") ? "charset" : "content";
    if (/utf-8/i.test(meta.getAttribute(name))) continue;
    right.setAttribute(name, name === "charset" ? "utf-8" : "text/html; charset=utf-8");
    html = html.replaceAll(meta.outerHTML, () => right.outerHTML);
  }
  if (!declared.length && document.head && !(document instanceof XMLDocument) && /[^\0-\x7f]/.test(html)) {
    const head = document.head.cloneNode().outerHTML.slice(0, -"</head>".length);
    html = html.replace(head, () => `${head}<meta charset="utf-8">`);
  }
  return (doctype + html).toWellFormed();
}"""


async def read_html(tab: Tab, builder: OutcomeBuilder) -> str:
    html: str | int = await tab.call(f"room => ({_GET_HTML})(room, {_SERIALIZE})", builder.artifact_bytes_left)
    if isinstance(html, int):
        builder.check_artifact_size(html)
    return str(html)
