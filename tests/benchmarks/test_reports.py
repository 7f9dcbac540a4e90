"""The `speed` and `features` benchmarks compute their figures correctly, and notice unequal work."""

import pytest
from PIL import Image

from benchmarks import three_pages
from benchmarks.features.benchmark import describe_file
from benchmarks.support import rounds
from benchmarks.support.closed_loop import Batch


def build_rates(page, **rates):
    return rounds.rates(page, {name: [Batch(rate, 0, []) for rate in each] for name, each in rates.items()})


def test_ratios_are_taken_within_each_round_and_summarized_over_the_pages():
    report = build_rates("report", bare_loop=[1, 10, 5], loadline=[2, 20, 1], loadline_warm=[9, 90, 45])
    invoice = build_rates("invoice", bare_loop=[4], loadline=[2], loadline_warm=[16])
    summary = three_pages.summarize(report | invoice)
    figures = {name: (row["geometric_mean"], row["lowest"], row["pages"]) for name, row in summary.items()}
    assert figures == {
        "fresh_rate_to_bare_loop": pytest.approx((1, 0.5, 2)),
        "warm_rate_to_bare_loop": pytest.approx((6, 4, 2)),
    }


def test_a_failed_job_is_not_timed():
    with pytest.raises(RuntimeError, match="1 jobs of loadline failed"):
        rounds.median_times("report_alone", {"loadline": [Batch(1, 1, [0.1])]})


def test_files_that_hold_different_work_are_described_differently(tmp_path):
    short, tall = Image.new("RGB", (100, 100)), Image.new("RGB", (100, 200))
    short.save(tmp_path / "short.png")
    short.save(tmp_path / "short.jpg")
    tall.save(tmp_path / "tall.png")
    short.save(tmp_path / "one.pdf")
    short.save(tmp_path / "two.pdf", save_all=True, append_images=[tall])
    for name, data in {"whole": b"\xfe" * 9, "cut": b"\xfe" * 8, "text": b"<p>", "empty": b""}.items():
        (tmp_path / name).write_bytes(data)
    assert len(set(map(describe_file, tmp_path.iterdir()))) == 9
