"""Comparing real renderings of a page that differs on every load."""

import random
from importlib.resources import files

import pytest

from apps.rollouts.output_diff.compare import compare_samples
from apps.rollouts.output_diff.pdfs import read_pdf
from apps.rollouts.output_diff.samples import OutputFile, OutputSample
from tests.apps.browser.support import BLUE, build_spec, evaluate, image_reply, output, result, run_spec
from tests.support.servers.sites import Reply, Site

FONT = (files("unfold") / "static/unfold/fonts/inter/Inter-Medium.woff2").read_bytes()
OUTPUTS = {"screenshot": ("image/png", {"full_page": True}), "pdf": ("application/pdf", {})}


def noisy_page(run, font="/font", image="/image", button="#2563eb", total="Total owed this month"):
    rng = random.Random(run)
    news = "<br>".join(f"Order {rng.getrandbits(48):x} was shipped" for _ in range(1 + run // 2 % 3))
    return f"""<!doctype html><meta charset=utf-8><title>Report</title>
    <style>@font-face {{ font-family: Web; src: url({font}) }} body {{ font: 16px serif }}</style>
    <p>Printed at 09:{58 + run * 7 // 60}:{run * 7 % 60:02}
    <div style="width:200px;height:40px;background:hsl({run * 67} 80% 50%)"></div>
    <p>{news}<h2 style="margin-top:70px">Quarterly report</h2>
    <p style="font-family:Web,serif">The northern depot sent every order before winter closed the roads.
    <p>{total}<p><img src="{image}" width=120 height=60>
    <p><button style="background:{button};color:white;border:0;padding:8px 24px">Pay now</button>
    <p style="height:400px">The end"""


@pytest.fixture(scope="module")
def render(chromium):
    async def render(kind, runs, **fault):
        content_type, options = OUTPUTS[kind]
        samples = []
        for run in runs:
            url = site.add("/", noisy_page(run, **fault))
            steps = [evaluate("({title: document.title, id: Math.random(), now: Date.now()})")]
            outcome = await run_spec(chromium, build_spec(site, url=url, steps=steps, output={"type": kind, **options}))
            samples.append(OutputSample({"output": OutputFile(content_type, output(outcome))}, result(outcome)))
        return samples

    with Site() as site:
        site.add("/font", Reply(FONT, content_type="font/woff2"))
        site.add("/image", image_reply(BLUE))
        yield render


def differing(baseline, candidate):
    return {found.aspect for found in compare_samples(baseline, candidate).differences if found.differs}


@pytest.mark.parametrize(
    ("kind", "faults"),
    [
        (
            "screenshot",
            [
                ({"font": "/gone"}, "pixels"),
                ({"image": "/gone"}, "pixels"),
                ({"button": "#2a9d4a"}, "pixels"),
                ({"total": "Total owed &#x10FF00;&#x10FF00;&#x10FF00;&#x10FF00;&#x10FF00;"}, "pixels"),
            ],
        ),
        ("pdf", [({"font": "/gone"}, "fonts"), ({"image": "/gone"}, "images")]),
    ],
)
async def test_noise_is_allowed_for_and_faults_are_caught(render, kind, faults):
    baseline, candidate = await render(kind, [0, 2, 4, 6]), await render(kind, [1, 3, 5, 7])
    assert differing(baseline, candidate) == set()
    for fault, aspect in faults:
        assert aspect in differing(baseline, candidate[:2] + await render(kind, [9, 11], **fault)), fault


async def test_the_text_and_the_tags_of_a_long_single_page_are_compared(job):
    async def print_ledger(word, **options):
        page = f"<h1>Ledger</h1><p>{word}<p style=font-size:6px>" + " ".join(f"AV{n}To" for n in range(12_000))
        data = output(await job(page, output={"type": "pdf", "single_page": True, "outline": True, **options}))
        return [OutputSample({"output": OutputFile("application/pdf", data)}, {})] * 2

    baseline = await print_ledger("Paid")
    assert read_pdf(baseline[0].files["output"].data).is_cut
    assert differing(baseline, await print_ledger("Paid")) == set()
    assert differing(baseline, await print_ledger("Owed", outline=False)) == {"text", "tags", "language", "outline"}
