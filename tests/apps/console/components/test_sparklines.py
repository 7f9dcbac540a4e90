import re

from apps.console.components import sparklines


def test_time_without_a_reading_is_a_zero():
    spans = [(30, 5, 2), (35, 5, 4), (60, 5, 1)]
    assert sparklines.fill_gaps_with_zero(spans, 0, 120) == [
        *((0, 0), (25, 0), (30, 2), (35, 4)),
        *((37.5, 0), (55, 0), (60, 1)),
        *((65, 0), (120, 0)),
    ]
    assert sparklines.fill_gaps_with_zero([], 0, 120) == [(0, 0), (120, 0)]


def test_the_reading_that_is_under_way_is_no_zero():
    assert sparklines.fill_gaps_with_zero([(4, 5, 2), (9.2, 5.2, 3)], 0, 15) == [(4, 2), (9.2, 3)]


def test_a_line_is_scaled_from_zero_and_a_small_signal_stays_small():
    def drawn(value):
        return re.search('polyline points="([^"]*)', sparklines.draw([(0, 0), (60, value)], 0, 120, "A", 10))[1]

    assert (drawn(500), drawn(1)) == ("0,21.0 0,21.0 48,2.0", "0,21.0 0,21.0 48,19.1")
