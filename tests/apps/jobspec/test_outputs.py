"""The options of PDFs and of content."""

import pytest
from pydantic import ValidationError

from apps.jobspec.validation import list_faults
from apps.jobspec.work import Work


@pytest.mark.parametrize(
    ("options", "path", "message"),
    [
        ({"single_page": True, "page_ranges": "1"}, "output.page_ranges", "only one of `single_page`, `page_ranges`"),
        ({"single_page": True, "width": "8cm", "landscape": True}, "output.landscape", "one of `width`"),
        ({"single_page": True, "height": "8cm"}, "output.width", "both `width` and `height`"),
        ({"width": "8cm"}, "output.height", "With `single_page`, `width` is enough"),
        ({"format": "A6", "margin": "8cm"}, "output.margin", "leaves no room"),
        ({"type": "screenshot", "format": "jpeg", "omit_background": True}, "output.omit_background", "webp"),
        ({"type": "screenshot", "full_page": True, "selector": "p"}, "output.selector", "only one of"),
        ({"metadata": {"title": "a\0b"}}, "output.metadata.title", "control characters"),
        ({"metadata": {"keywords": ["a", "\x1b"]}}, "output.metadata.keywords", "control characters"),
        ({"outline": True, "tagged": False}, "output.tagged", "Cannot be false with `outline`"),
        ({"metadata": {"creator": "x"}}, "output.metadata.creator", ""),
        ({"metadata": {"title": "x" * 4097}}, "output.metadata.title", "4096"),
        ({"metadata": {"keywords": ["a", 1]}}, "output.metadata.keywords", "text"),
        ({"type": "content", "format": "md"}, "output.format", "markdown"),
    ],
)
def test_a_bad_option_is_refused_with_its_path(options, path, message):
    job = {"url": "https://shop.example/", "output": {"type": "pdf", **options}}
    with pytest.raises(ValidationError) as raised:
        Work.model_validate(job)
    (fault,) = list_faults(raised.value, job)
    assert ".".join(fault.place) == path
    assert message in fault.message
