"""Comparing WebP pictures, plain text, Markdown, and the structure of PDFs."""

import io

import pytest
from PIL import Image
from pypdf import PdfWriter
from pypdf.generic import ArrayObject, DictionaryObject, NameObject, RectangleObject, TextStringObject

from apps.rollouts.output_diff.samples import OutputFile, OutputSample
from tests.apps.rollouts.output_diff.test_compare import differing, page, pdf, shot

MARKDOWN = """# Report

At 9:{run:02} see [the list](https://shop.example/list).

| Item | Sum |
| --- | --- |
| Tea | 4 |
"""


def test_webp_is_compared_by_what_it_shows():
    baseline = [shot(page(None), "webp", quality=80)] * 4
    assert differing(baseline, [shot(page(None), "webp", quality=60)] * 4) == set()
    assert differing(baseline, [shot(page(None, fault="cut"), "webp", quality=80)] * 4) == {"dimensions"}
    marked = page(None).copy()
    marked.paste("red", (100, 100, 200, 140))
    assert differing(baseline, [shot(marked, "webp", quality=80)] * 4) == {"pixels"}


def test_a_webp_s_transparency_counts_and_the_colour_under_it_does_not():
    clear, other, white = (
        [shot(Image.new("RGBA", (64, 64), colour), "webp", exact=True)] * 4
        for colour in ((255, 255, 255, 0), (0, 0, 0, 0), (255, 255, 255, 255))
    )
    assert (differing(clear, other), differing(clear, white)) == (set(), {"pixels"})


@pytest.mark.parametrize("kind", ["plain", "markdown"])
@pytest.mark.parametrize(
    ("old", "new", "aspects"),
    [("", "", set()), ("# ", "", {"text"}), ("/list", "/other", {"text"}), ("| Tea | 4 |\n", "", {"text"})],
)
def test_text_and_markdown(kind, old, new, aspects):
    def sample(text):
        return OutputSample({"output": OutputFile(f"text/{kind}; charset=utf-8", text.encode())}, {})

    baseline = [sample(MARKDOWN.format(run=run)) for run in range(4)]
    assert differing(baseline, [sample(MARKDOWN.format(run=run).replace(old, new)) for run in range(4, 8)]) == aspects


def structured(run, tags=("H1", "P", "Figure"), alt="Chart", lang="de", outline=("Intro",), height=792, **metadata):
    """Return a PDF whose title and last bookmark vary from run to run."""
    writer = PdfWriter(clone_from=io.BytesIO(pdf("Report").files["output"].data))
    writer.pages[0].mediabox = RectangleObject((0, 0, 612, height))
    elements = [DictionaryObject({NameObject("/S"): NameObject(f"/{tag}")}) for tag in tags]
    if elements:
        elements[-1][NameObject("/Alt")] = TextStringObject(alt)
        writer.root_object[NameObject("/StructTreeRoot")] = DictionaryObject({NameObject("/K"): ArrayObject(elements)})
    writer.root_object[NameObject("/Lang")] = TextStringObject(lang)
    for title in outline and (*outline, f"At 9:0{run}"):
        writer.add_outline_item(title=title, page_number=0)
    texts = {"Title": f"Report {run}", "Author": "Accounts", "Producer": f"Skia {run}"} | metadata
    writer.add_metadata({f"/{name}": text for name, text in texts.items()})
    writer.write(data := io.BytesIO())
    return OutputSample({"output": OutputFile("application/pdf", data.getvalue())}, {})


@pytest.mark.parametrize(
    ("change", "aspects"),
    [
        ({}, set()),
        ({"tags": ("NonStruct", "H1", "P", "Figure"), "lang": "DE", "height": 798}, set()),
        ({"tags": ()}, {"tags"}),
        ({"tags": ("P", "P", "Figure")}, {"tags"}),
        ({"alt": ""}, {"tags"}),
        ({"lang": "en"}, {"language"}),
        ({"outline": ()}, {"outline"}),
        ({"outline": ("IntroIntro",)}, {"outline"}),
        ({"Author": "Other"}, {"metadata"}),
        ({"Title": ""}, {"metadata"}),
        ({"height": 900}, {"dimensions"}),
    ],
)
def test_a_pdf_s_structure(change, aspects):
    baseline, candidate = [structured(run) for run in range(4)], [structured(run, **change) for run in range(4, 8)]
    assert differing(baseline, candidate) == aspects
