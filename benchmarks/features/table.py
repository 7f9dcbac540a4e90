"""The features that are timed. Each is a job of some size, which is also run at ten times that size."""

import base64
from collections.abc import Callable
from typing import Any, NamedTuple

from benchmarks.features.inputs import Inputs

Job = dict[str, Any]


class Feature(NamedTuple):
    size: int
    unit: str
    build: Callable[[Inputs, int], Job]


def _capture(sections: int, output_type: str, fields: Job | None = None, **options: Any) -> Feature:
    def build(inputs: Inputs, size: int) -> Job:
        return {"url": inputs.article(size), "output": {"type": output_type, **options}, **(fields or {})}

    return Feature(sections, "sections", build)


def _steps(count: int, make_steps: Callable[[int], list[Job]], **fields: Any) -> Feature:
    """`make_steps` is called with 1, 2 and so on, until there are enough steps."""

    def build(inputs: Inputs, size: int) -> Job:
        steps = [step for number in range(1, size + 1) for step in make_steps(number)]
        return {"url": inputs.form(), "steps": steps[:size], **fields}

    return Feature(count, "steps", build)


def _mixed_steps(number: int) -> list[Job]:
    return [
        {"do": "fill", "selector": "#name", "value": f"sample {number}"},
        {"do": "select", "selector": "#kind", "value": ("fern", "moss")[number % 2]},
        {"do": "press", "selector": "#name", "key": "End"},
        {"do": "hover", "selector": "h2"},
        {"do": "click", "selector": "#add"},
        {"do": "expect", "selector": "#count", "text": str(number)},
        {"do": "scroll", "selector": ".note"},
        {"do": "wait_for", "selector": "table"},
        {"do": "extract", "selector": "#count", "as": f"count{number}"},
        {"do": "evaluate", "script": "document.querySelector('#name').value", "as": f"name{number}"},
    ]


def _goto(inputs: Inputs, pages: int) -> Job:
    return {"steps": [{"do": "goto", "url": inputs.article(1)} for _ in range(pages)], "output": {"type": "content"}}


def _submitted(inputs: Inputs, images: int) -> Job:
    assets = {f"figure-{number}.png": base64.b64encode(inputs.image()).decode() for number in range(images)}
    html = inputs.html(1, "".join(f'<img src="{name}">' for name in assets))
    return {"html": html, "assets": assets, "output": {"type": "pdf"}}


def _upload(inputs: Inputs, megabytes: int) -> Job:
    steps = [
        {"do": "upload", "selector": "#file", "files": ["samples.bin"]},
        {"do": "extract", "selector": "#count", "as": "bytes"},
    ]
    assets = {"samples.bin": base64.b64encode(inputs.data(megabytes)).decode()}
    return {"url": inputs.form(), "assets": assets, "steps": steps}


def _download(inputs: Inputs, megabytes: int) -> Job:
    return {"url": inputs.page_with_download(megabytes), "steps": [{"do": "download", "selector": "#samples"}]}


def _extract_all(inputs: Inputs, sections: int) -> Job:
    return {"url": inputs.article(sections), "steps": [{"do": "extract", "selector": "td", "all": True, "as": "cells"}]}


def _recording(inputs: Inputs, count: int) -> Job:
    steps: list[Job] = [{"type": "navigate", "url": inputs.form()}]
    for _ in range(count // 2):
        steps.append({"type": "change", "selectors": [["#name"]], "value": inputs.words(1)})
        steps.append({"type": "click", "selectors": [["#add"]], "offsetX": 8, "offsetY": 8})
    return {"recording": {"title": "Add samples", "steps": steps}, "output": {"type": "screenshot"}}


def _function(inputs: Inputs, clicks: int) -> Job:
    return {"class": "function", "params": {"url": inputs.form(), "clicks": clicks}}


def _screenshot_of(make_url: Callable[[Inputs, int], str], size: int, unit: str, **fields: Any) -> Feature:
    return Feature(
        size, unit, lambda inputs, n: {"url": make_url(inputs, n), "output": {"type": "screenshot"}, **fields}
    )


def _identity(inputs: Inputs, entries: int) -> Job:
    return {
        "url": inputs.page_with_storage(entries),
        "identity": f"entries-{entries}",
        "output": {"type": "screenshot"},
    }


_FOOTER = '<p style="font-size: 12px">Page <span class="pageNumber"></span></p>'
_AUTH = {"username": "reader", "password": "field-notes"}

FEATURES = {
    "png": _capture(3, "screenshot"),
    "jpeg": _capture(1, "screenshot", format="jpeg", full_page=True),
    "webp": _capture(1, "screenshot", format="webp", full_page=True),
    "full_page": _capture(3, "screenshot", full_page=True),
    "element": _capture(3, "screenshot", selector="section:last-of-type table"),
    "clip": _capture(3, "screenshot", clip={"x": 100, "y": 1500, "width": 800, "height": 600}),
    "phone": _capture(3, "screenshot", {"class": "phone"}),
    "hide": _capture(3, "screenshot", {"hide": [".note", "ul"]}),
    "no_javascript": _capture(3, "screenshot", {"javascript": False}),
    "images": _screenshot_of(Inputs.gallery, 10, "images"),
    "pdf": _capture(2, "pdf"),
    "pdf_long": _capture(20, "pdf"),
    "pdf_footer": _capture(2, "pdf", footer_template=_FOOTER, margin={"bottom": "2cm"}),
    "pdf_tagged": _capture(2, "pdf", tagged=True, outline=True),
    "pdf_metadata": _capture(2, "pdf", metadata={"title": "Notes", "author": "Survey"}),
    "pdf_single_page": _capture(1, "pdf", single_page=True),
    "html": _capture(10, "content"),
    "text": _capture(10, "content", format="text"),
    "markdown": _capture(10, "content", format="markdown"),
    "submitted_html": Feature(10, "assets", _submitted),
    "evaluate": _steps(50, lambda n: [{"do": "evaluate", "script": f"document.links.length * {n}", "as": f"v{n}"}]),
    "mixed_steps": _steps(10, _mixed_steps),
    "tap": _steps(2, lambda _: [{"do": "tap", "selector": "#add"}], **{"class": "phone"}),
    "capture_steps": _steps(2, lambda _: [{"do": "screenshot"}, {"do": "pdf"}]),
    "goto": Feature(2, "pages", _goto),
    "extract_all": Feature(10, "sections", _extract_all),
    "upload": Feature(2, "MB", _upload),
    "download": Feature(10, "MB", _download),
    "recording": Feature(2, "steps", _recording),
    "function": Feature(2, "clicks", _function),
    "identity": Feature(200, "entries", _identity),
    "http_auth": _screenshot_of(Inputs.protected_article, 3, "sections", auth=_AUTH),
    "private_ca": _screenshot_of(Inputs.https_article, 3, "sections", **{"class": "intranet"}),
}
