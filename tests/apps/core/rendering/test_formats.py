import pytest

from apps.core.rendering.formats import format_duration


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (0.05, "50 ms"),
        (2, "2 s"),
        (12.54, "12.5 s"),
        (119, "119 s"),
        (150, "2.5 min"),
        (2240, "37 min"),
        (3600, "60 min"),
        (86_400, "24 h"),
        (3 * 86_400, "3 days"),
    ],
)
def test_a_duration_is_in_the_largest_unit_that_it_has_two_of(seconds, expected):
    assert format_duration(seconds) == expected
