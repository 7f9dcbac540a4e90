"""A PDF's tags, outline and metadata, as PDFium reads them."""

import ctypes

import pypdfium2
import pytest
from pypdfium2 import raw

from apps.jobspec.attempt import HtmlBundle
from tests.apps.browser.capture.pdf.test_webgl import CANVAS, build_page
from tests.apps.browser.support import BLUE, evaluate, image_reply, output, pdf, result, warned

REPORT = """<!doctype html><html lang=de-AT><meta charset=utf-8><title>Bericht (Q3)</title>
<meta name=Author content=" Zoë  Müller"><h1>Bericht</h1><p>Siehe <a href=/more>mehr</a>.
<img src=/image alt="Ein Diagramm" width=20 height=20>
<h2 style=break-before:page>Zahlen</h2><table><tr><th>Jahr<tr><td>2026</table><h3>Details</h3><h2>Ausblick</h2>"""
OUTLINE = [(0, "Bericht", 0), (1, "Zahlen", 1), (2, "Details", 1), (1, "Ausblick", 1)]


@pytest.fixture(scope="module")
def chromium_path(each_build):
    return each_build


@pytest.fixture(autouse=True)
def image(site):
    site.add("/image", image_reply(BLUE))


def read_text(function, handle):
    buffer = ctypes.create_string_buffer(size := function(handle, None, 0))
    function(handle, buffer, size)
    return buffer.raw.decode("utf-16-le").rstrip("\0")


def list_tags(data):
    """Return each tag's kind and alternative text, without the tags that only group others."""

    def walk(tag):
        yield read_text(raw.FPDF_StructElement_GetType, tag), read_text(raw.FPDF_StructElement_GetAltText, tag)
        for index in range(raw.FPDF_StructElement_CountChildren(tag)):
            if child := raw.FPDF_StructElement_GetChildAtIndex(tag, index):
                yield from walk(child)

    tags = []
    for page in pypdfium2.PdfDocument(data):
        if tree := raw.FPDF_StructTree_GetForPage(page):
            for index in range(raw.FPDF_StructTree_CountChildren(tree)):
                tags += walk(raw.FPDF_StructTree_GetChildAtIndex(tree, index))
            raw.FPDF_StructTree_Close(tree)
    return [f"{kind} {alt}".strip() for kind, alt in tags if kind not in ("Document", "NonStruct", "Div")]


def list_bookmarks(data):
    return [
        (item.level, item.get_title(), item.get_dest().get_index()) for item in pypdfium2.PdfDocument(data).get_toc()
    ]


def read_metadata(data):
    document = pypdfium2.PdfDocument(data)
    assert raw.FPDF_DocumentHasValidCrossReferenceTable(document)
    found = {name: document.get_metadata_value(name.title()) for name in ("title", "author", "subject", "keywords")}
    return {name: text for name, text in found.items() if text}


async def test_by_default_there_are_no_tags_and_the_metadata_is_the_document_s(job):
    data = output(await job(REPORT, output="pdf"))
    assert read_metadata(data) == {"title": "Bericht (Q3)", "author": "Zoë Müller"}
    assert (list_tags(data), list_bookmarks(data)) == ([], [])


async def test_metadata_is_text_and_keeps_the_tags_the_outline_and_the_links(job, site):
    given = {"title": "日本語 😀 עברית", "author": "a) /Title (b\\", "subject": ">>\nendobj\n%%EOF\r<00>"}
    options = {"type": "pdf", "tagged": True, "outline": True, "metadata": given | {"keywords": ["a", "é"]}}
    outcome = await job(REPORT, output=options)
    data = output(outcome)
    assert read_metadata(data) == given | {"keywords": "a, é"}
    assert list_tags(data) == [
        "H1",
        "P",
        "Link",
        "Figure Ein Diagramm",
        "H2",
        "Table",
        "TR",
        "TH",
        "TR",
        "TD",
        "H3",
        "H2",
    ]
    assert list_bookmarks(data) == OUTLINE
    assert pdf(outcome).root_object["/Lang"] == "de-AT"
    assert [link["/A"]["/URI"] for link in pdf(outcome).pages[0].annotations] == [site.url("/more")]
    assert b"Q3" not in data


async def test_each_pdf_step_has_its_own_options(job):
    steps = [{"do": "pdf", "outline": True}, {"do": "pdf", "tagged": True, "metadata": {"author": ""}}]
    outlined, tagged = (capture.data for capture in (await job(REPORT, steps=steps)).captures)
    assert (list_bookmarks(outlined), list_bookmarks(tagged)) == (OUTLINE, [])
    assert ("H1" in list_tags(tagged), read_metadata(tagged)) == (True, {"title": "Bericht (Q3)"})


async def test_an_untitled_document_has_no_title_and_is_not_updated(job, site):
    fetched = await job(url=site.add("/untitled", "<p>Text") + "?token=abc123", output="pdf")
    submitted = await job(bundle=HtmlBundle(b"<p>Text", {}), output={"type": "pdf", "outline": True})
    for data in map(output, (fetched, submitted)):
        assert (read_metadata(data), data.count(b"%%EOF")) == ({}, 1)
        assert b"abc123" not in data
        assert b"localhost" not in data


async def test_the_language_may_be_the_body_s_and_a_given_title_is_displayed(job):
    options = {"type": "pdf", "tagged": True, "metadata": {"title": "Titre"}}
    catalog = pdf(await job("<body lang=fr><p>Texte", output=options)).root_object
    assert (catalog["/Lang"], catalog["/ViewerPreferences"]["/DisplayDocTitle"].value) == ("fr", True)


async def test_a_bookmark_reads_as_its_heading_does(job):
    page = """<meta charset=utf-8><h2 style=width:60px>Over three lines</h2><h2>Line<br>break</h2>
    <h2 dir=rtl>שלום עולם</h2><h2 style="text-shadow:1px 1px red">Shadow</h2><h2 hidden>Hidden</h2>
    <h2>Part 12</h2><h2>Part 21</h2><h2><img src=/image alt=Logo></h2><div role=heading>By (role) /Next 1 0 R</div>"""
    titles = [title for _, title, _ in list_bookmarks(output(await job(page, output={"type": "pdf", "outline": True})))]
    expected = ["Over three lines", "Line break", "שלום עולם", "Shadow", "Part 12", "Part 21", "Logo"]
    assert titles == [*expected, "By (role) /Next 1 0 R"]


@pytest.mark.parametrize("secret", ["hunter2", "pä(ss\\word😀"])
async def test_secrets_are_hidden_in_the_metadata_the_outline_and_the_tags(job, secret):
    page = f"""<meta charset=utf-8><title>For {secret}</title><meta name=author content="{secret}">
    <h1 style=width:50px>Key {secret}</h1><img src=/image alt="a {secret}"><img src=/image aria-label="(b) {secret}">
    <svg role=img width=9 height=9><title>c {secret}</title><rect width=9 height=9 /></svg>
    <img src=/image aria-labelledby=field><input id=field value="{secret}">"""
    options = {"type": "pdf", "outline": True, "metadata": {"subject": f"On {secret}"}}
    outcome = await job(page, secrets={"key": secret}, output=options)
    data, dots = output(outcome), "•" * len(secret)
    assert read_metadata(data) == {"title": "For [secret]", "author": "[secret]", "subject": "On [secret]"}
    assert list_bookmarks(data) == [(0, f"Key {dots}", 0)]
    figures = [tag for tag in list_tags(data) if tag.startswith("Figure")]
    assert figures == [f"Figure {text}{dots}" for text in ("a ", "(b) ", "c ", "")]
    assert secret.encode() not in data
    assert secret.encode("utf-16-be").hex().upper().encode() not in data
    assert warned(outcome, "secret_redacted")


async def test_the_adjustments_for_printing_keep_the_tags(job, other_site):
    add, route = other_site
    canvas = CANVAS.replace("<canvas", "<canvas role=img aria-label=Chart")
    html = f"""<h1>Top</h1><h2 class=ad>Advertisement</h2>{canvas}
    <iframe title=Map src={add("/frame", "Frame")}></iframe>
    <div style="position:fixed;bottom:0;height:60px;width:100%;background:red"></div>{"<p>Line" * 60}<h2>End</h2>"""
    steps = [{"do": "pdf", "outline": True}, evaluate("canvas.isConnected")]
    outcome = await job(build_page(html), route=route, hide=[".ad"], steps=steps)
    data = outcome.captures[0].data
    assert result(outcome)["value"]
    assert list_tags(data) == ["H1", "Figure Chart", *["P"] * 60, "H2"]
    assert [title for _, title, _ in list_bookmarks(data)] == ["Top", "End"]
