"""Reads a page's HTML."""

from apps.browser.outcome_builder import OutcomeBuilder
from apps.browser.page.tab import Tab

# The bytes are UTF-8 whatever the page's were, and a saved file has no header to say so.
_GET_HTML = r"""room => {
  const doctype = document.doctype ? new XMLSerializer().serializeToString(document.doctype) : "";
  let html = document.documentElement?.outerHTML ?? "";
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
    html: str | int = await tab.call(_GET_HTML, builder.artifact_bytes_left)
    if isinstance(html, int):
        builder.check_artifact_size(html)
    return str(html)
