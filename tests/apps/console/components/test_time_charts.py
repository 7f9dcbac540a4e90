import re
from xml.etree import ElementTree

from apps.capacity.reports.charts import Stroke
from apps.console.components import time_charts
from apps.console.components.time_charts import Series, TimeAxis, TimeMark

BLUE = Stroke("<one>", "blue")


def times(points):
    return [[at for at, _ in run] for run in Series(BLUE, points, "running").segments()]


def at_each(*moments, **more):
    return [{"at": moment, "running": 2, **more} for moment in moments]


def test_a_line_breaks_at_a_missing_reading_and_at_a_missing_signal():
    points = [*at_each(5, 10.4, 20, 25, span_s=5), {"at": 30, "span_s": 5}, *at_each(35, span_s=5)]
    assert times(points) == [[5, 10.4], [20, 25], [35]]


def test_summaries_and_the_readings_after_them_are_one_line():
    assert times([*at_each(60, 120, span_s=60), *at_each(125, 130, span_s=5)]) == [[60, 120, 125, 130]]


def test_a_chart_draws_runs_apart_and_a_lone_reading_as_a_dot():
    line = Series(BLUE, at_each(5, 10, 40, 45, 80, span_s=5), "running")
    chart = time_charts.draw("Running", "jobs", [line], TimeAxis(0, 100), 4)
    paths = {path.get("class"): path.get("d") for path in ElementTree.fromstring(chart.svg).iter("path")}
    assert (re.sub("[^A-Z]", "", paths["ll-line"]), paths["ll-dots"].count("M")) == ("MLML", 1)
    assert "<one>" not in chart.svg + chart.legend
    assert "No reading in this time" in time_charts.draw("Running", "jobs", [], TimeAxis(0, 100), 4).svg


def test_marks_that_would_overlap_share_a_label():
    period = TimeAxis(
        0, 1000, [TimeMark(-5, "0"), TimeMark(100, "1"), TimeMark(500, "2"), TimeMark(505, "3"), TimeMark(510, "4")]
    )
    assert re.findall('<g class="ll-mark"><text[^>]*>(.*?)<', period.svg) == ["1", "2\N{EN DASH}4"]
    assert period.svg.count('<path class="ll-mark"') == 4


def test_a_label_at_the_right_edge_ends_there():
    drawn = TimeAxis(0, 60, [TimeMark(30, "raised"), TimeMark(60, "cleared")]).svg
    assert re.findall('text-anchor="end">(.*?)<', drawn) == ["00:01:00", "cleared"]
