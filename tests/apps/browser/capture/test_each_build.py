"""What the headless shell and the full browser draw in different ways: frames, embedded PDFs and templates."""

import base64
import io
import re
import subprocess
from pathlib import Path

import pytest
from pypdf import PdfWriter

from apps.jobspec.attempt import HtmlBundle
from tests.apps.browser.capture.pdf.test_webgl import ONE_CANVAS, build_page
from tests.apps.browser.capture.pictures import FULL_PAGE, area, render
from tests.apps.browser.support import GREEN, pdf, result, warned
from tests.support.servers.sites import Reply

FOOTER = "<style>@font-face{{font-family:own;src:url({})}}</style><p style=font-family:own>Footer</p>".format


@pytest.fixture(scope="module")
def chromium_path(each_build):
    return each_build


@pytest.fixture
def documents(site):
    writer = PdfWriter()
    writer.add_blank_page(100, 100)
    writer.write(data := io.BytesIO())
    for path in ("/embed.pdf", "/object", "/iframe", "/hidden.pdf"):
        site.add(path, Reply(data.getvalue(), content_type="application/pdf"))


def list_embedded(outcome):
    result(outcome)
    return sorted(re.findall(r"The embedded PDF (\S+)", " ".join(warned(outcome, "resource_failed"))))


async def test_webgl_canvases_in_frames_are_printed(job, site, other_site):
    add, route = other_site
    urls = site.add("/own", build_page()), add("/other", build_page())
    outcome = await job("".join(f"<iframe src={url}></iframe>" for url in urls), route=route, output="pdf")
    assert (area(GREEN, *render(outcome)) / 2, outcome.warnings) == (ONE_CANVAS, [])


async def test_each_visible_embedded_pdf_is_named_in_a_warning(job, site, documents):
    page = """<embed src=/embed.pdf><object data=/object type=application/pdf width=300 height=150></object>
    <iframe src=/iframe></iframe><iframe hidden src=/hidden.pdf></iframe>"""
    outcome = await job(page, output=FULL_PAGE, fail_on=["not_settled"])
    assert list_embedded(outcome) == [site.url(path) for path in ("/embed.pdf", "/iframe", "/object")]


@pytest.mark.parametrize(("capture", "top", "count"), [("screenshot", 0, 1), ("screenshot", 900, 0), ("pdf", 900, 1)])
async def test_an_embedded_pdf_is_a_warning_only_if_it_is_in_the_capture(job, documents, capture, top, count):
    outcome = await job(f"<embed style=margin-top:{top}px src=/embed.pdf>", output=capture)
    assert len(list_embedded(outcome)) == count


async def test_a_template_has_its_font(job):
    found = subprocess.check_output(["fc-match", "-f", "%{postscriptname}\n%{file}", "Liberation Mono"], text=True)
    name, path = found.split("\n")
    font = Path(path).read_bytes()
    as_data = {"type": "pdf", "header_template": FOOTER(f"'data:font/ttf;base64,{base64.b64encode(font).decode()}'")}
    as_asset = {"type": "pdf", "footer_template": FOOTER("own.ttf")}
    for outcome in (
        await job(Reply("Text", headers={"Content-Security-Policy": "default-src 'none'"}), output=as_data),
        await job(bundle=HtmlBundle(b"Text", {"own.ttf": font}), output=as_asset),
    ):
        fonts = [entry.get_object()["/BaseFont"] for entry in pdf(outcome).pages[0]["/Resources"]["/Font"].values()]
        assert (name in [entry.partition("+")[2] for entry in fonts], outcome.warnings) == (True, [])


async def test_a_template_font_that_cannot_be_read_is_a_warning(job):
    outcome = await job("Text", output={"type": "pdf", "footer_template": FOOTER("data:font/ttf;base64,AAAA")})
    assert "has a font" in warned(outcome, "resource_failed")[0]
