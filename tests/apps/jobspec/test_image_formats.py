"""Screenshots that are known to be too large for their format before the job runs."""

import pytest

from apps.core.errors import Invalid
from apps.jobspec.image_formats import check_screenshot_sizes
from apps.jobspec.work import Work

WEBP = {"type": "screenshot", "format": "webp"}
TALL = {"width": 100, "height": 8192}


@pytest.mark.parametrize(
    ("fields", "profile_scale", "place", "limit"),
    [
        ({"output": WEBP, "viewport": TALL, "scale": 2}, 1, ("output", "format"), "WebP's limit is 16383"),
        ({"output": WEBP | {"full_page": True}, "viewport": TALL}, 2, ("output", "format"), "WebP's limit is 16383"),
        ({"output": WEBP | {"clip": TALL}}, 2, ("output", "clip"), "WebP's limit is 16383"),
        ({"steps": [{"do": "screenshot", "format": "jpeg", "clip": TALL}]}, 8, ("steps", 0, "clip"), "JPEG's limit"),
    ],
)
def test_a_known_size_past_the_limit_is_refused(fields, profile_scale, place, limit):
    with pytest.raises(Invalid, match=limit) as refused:
        check_screenshot_sizes(Work.model_validate(fields), 1280, 720, profile_scale)
    assert refused.value.faults[0].place == place


@pytest.mark.parametrize(
    "fields",
    [
        {"output": WEBP | {"clip": {"width": 100, "height": 16_383}}, "scale": 1},
        {"output": WEBP | {"selector": "h1"}, "viewport": TALL},
        {"output": WEBP | {"clip": {"width": 100, "height": 100}}, "viewport": TALL},
        {"output": "screenshot", "viewport": TALL},
    ],
)
def test_a_size_within_the_limit_or_not_yet_known_is_accepted(fields):
    assert check_screenshot_sizes(Work.model_validate(fields), 1280, 720, 2) is None
