"""The corpus benchmark tells a wrong capture from a right one. These tests need none of its libraries."""

import io
import json
import re
from dataclasses import replace

import pytest
from PIL import Image, ImageDraw

from benchmarks.corpus import servers, web_server
from benchmarks.corpus.captures import Capture, Target
from benchmarks.corpus.references import References
from benchmarks.corpus.results import Results

TARGET = Target("chart", "http://127.0.0.1/chart", "png", is_long=False)


def draw_chart(bar_height=100, label="7", colour=(154, 208, 245), page_height=720):
    image = Image.new("RGB", (1280, page_height), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((100, 400 - bar_height, 110, 400), fill=colour)
    draw.text((100, 410), label, fill="#666", font_size=12)
    png = io.BytesIO()
    image.save(png, "PNG")
    return png.getvalue()


class ChartTool:
    name = "loadline"

    def __init__(self):
        self.captured = []

    def capture_references(self, targets, at_once, wait_s):
        self.captured += targets
        return [Capture(draw_chart(), wait_s, frozenset({"dialog"})) for _ in targets]


def judge(folder, *captures):
    references = References(folder / "references")
    references.capture_missing(ChartTool(), [TARGET], wait_s=8)
    results = Results(references, folder / "mismatches")
    for capture in captures:
        results.add("idle", "loadline", TARGET, capture, is_timed=True)
    return results.summarise()


@pytest.mark.parametrize(
    "change",
    [{"bar_height": 95}, {"label": ""}, {"label": "1"}, {"colour": (184, 222, 248)}, {"page_height": 721}],
    ids=["bar at 95%", "missing label", "other label", "bar still fading in", "other height"],
)
def test_a_small_difference_is_wrong_and_is_saved(tmp_path, change):
    summary = judge(tmp_path, Capture(draw_chart(**change), 1))
    assert summary["chart-png"] == {"idle": {"silently_wrong": 1, "median_ms": 1000}}
    saved = {file.name for file in (tmp_path / "mismatches/idle").iterdir()}
    assert saved == {"chart-png-round-1.png", "chart-png-reference.png"}


def test_a_rounding_difference_in_colour_is_right(tmp_path):
    assert judge(tmp_path, Capture(draw_chart(colour=(156, 206, 245)), 1))["idle"]["percent_right"] == 100
    assert not (tmp_path / "mismatches").exists()


def test_only_a_warning_that_the_reference_lacks_counts(tmp_path):
    summary = judge(
        tmp_path,
        Capture(draw_chart(), 1, frozenset({"not_settled"})),
        Capture(draw_chart(bar_height=40), 2, frozenset({"not_settled"})),
        Capture(draw_chart(bar_height=40), 4, frozenset({"dialog"})),
        Capture(b"", 30, error="504 timeout"),
    )
    assert summary["idle"] == {
        "percent_right": 25,
        "right": 1,
        "wrong_with_warning": 1,
        "silently_wrong": 1,
        "failed": 1,
        "median_ms": 3000,
        "right_with_warning": 1,
    }


def test_a_kept_reference_is_not_taken_again(tmp_path):
    tool = ChartTool()
    for _ in range(2):
        References(tmp_path).capture_missing(tool, [TARGET], wait_s=8)
    assert tool.captured == [TARGET]


def test_references_that_disagree_are_listed(tmp_path):
    references, pdf = References(tmp_path), replace(TARGET, format="pdf")
    colours = {
        ("loadline", TARGET): "#008000",
        ("loadline", pdf): "#018101",
        ("playwright", TARGET): "blue",
        ("playwright", pdf): "white",
    }
    for (tool, target), colour in colours.items():
        (tmp_path / tool).mkdir(exist_ok=True)
        Image.new("RGB", (20, 20), colour).save(references.get_path(tool, target))
    assert references.cross_check(["loadline", "playwright"], [TARGET, pdf]) == {
        "png_references_that_differ": ["chart"],
        "loadline_pdf_references_lacking_a_colour": [],
        "playwright_pdf_references_lacking_a_colour": ["chart"],
    }


def test_the_pages_load_only_pinned_libraries_from_their_own_server():
    pinned = json.loads((web_server.PAGES_FOLDER.parent / "package.json").read_text())["devDependencies"]
    source = "".join(file.read_text() for file in web_server.PAGES_FOLDER.rglob("*.*"))
    assert set(re.findall(r"/lib/((?:@[\w-]+/)?[\w.-]+)/", source)) == set(pinned)
    assert all(re.fullmatch(r"\d+\.\d+\.\d+", version) for version in pinned.values())
    assert not re.findall(r"https?://\S+", source)
    assert set(servers.PAGES) >= servers.LONG_PAGES
