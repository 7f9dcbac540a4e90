from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.capacity.evidence import Miss
from apps.capacity.reports import charts
from tests.support.factories.evidence import evidence, step


def drawn(measured):
    return [ElementTree.fromstring(chart.svg) for chart in charts.draw_measurement_charts(measured)]


def with_steps(*steps):
    return evidence().model_copy(update={"steps": list(steps), "recommendation": None})


def lines(svg):
    return {
        polyline.findtext("title"): [tuple(map(float, point.split(","))) for point in polyline.get("points").split()]
        for polyline in svg.iter("polyline")
    }


def test_the_limit_and_the_failing_step_are_marked_at_their_steps():
    for svg in drawn(evidence(6)):
        points = lines(svg)
        *_, (at_limit, _), (at_failure, _) = points.get("At peak") or points.get("p95") or points["Correctly completed"]
        assert {x for x, _ in points["Recommended limit: 6"]} == {at_limit}
        assert {x for x, _ in points["Failing step: 9"]} == {at_failure}
        assert svg.findtext("title").endswith("against concurrency")


def test_points_are_in_the_order_of_concurrency_and_to_scale():
    throughput, *_ = drawn(with_steps(step(1, 1), step(4, 4), step(2, 2)))
    (x1, y1), (x2, y2), (x4, y4) = lines(throughput)["Correctly completed"]
    assert x4 - x2 == pytest.approx(2 * (x2 - x1), abs=0.3)
    assert y2 - y4 == pytest.approx(2 * (y1 - y2), abs=0.3)
    assert y4 < y1
    assert "1 jobs/s at 1 at once; 2 jobs/s at 2 at once; 4 jobs/s" in throughput.findtext("desc")


def test_the_objective_the_margin_and_the_threshold_are_on_the_scale_of_the_points():
    slow = step(1, 1.3 / 2, memory_bytes=evidence().memory_bytes)
    slow.usage.available_at_peak_bytes = evidence().memory_bytes // 5
    _, latency, memory, _ = map(lines, drawn(with_steps(slow)))
    assert latency["Objective for p95: 2 s"][0][1] == latency["p95"][0][1]
    assert memory["At peak"][0][1] == memory["Margin: 20%"][0][1] < memory["Emergency threshold: 10%"][0][1]


def test_a_far_objective_does_not_flatten_the_latency():
    latency = charts.draw_measurement_charts(with_steps(step(1, 100)))[1]
    assert "Objective for p95: 2 s, above the chart" in latency.legend


def test_without_steps_or_completed_jobs_it_says_so():
    assert all("No step has finished" in chart.svg for chart in charts.draw_measurement_charts(with_steps()))
    throughput, latency, *_ = charts.draw_measurement_charts(with_steps(step(1, 0, missed=Miss.SUCCESS_RATE)))
    assert "0 jobs/s at 1 at once" in throughput.svg
    assert "No job has completed" in latency.svg
    assert "Failing step: 1" in latency.legend


@given(st.dictionaries(st.integers(1, 512), st.just(0) | st.floats(0.001, 5000), max_size=20))
def test_everything_is_drawn_inside_the_chart(rates):
    for svg in drawn(with_steps(*(step(at, rate) for at, rate in rates.items()))):
        assert all(
            0 <= x <= charts.WIDTH and 0 <= y <= charts.HEIGHT for points in lines(svg).values() for x, y in points
        )
