"""Which changes to the DOM count as those of a counter or a growing bar."""

import pytest

from apps.browser.settling.page_activity import read_activity
from tests.apps.browser.support import open_page


@pytest.mark.parametrize(
    "change, is_counter",
    [
        ("a.textContent = `${n * 1000} tonnes`", True),
        ("a.style.width = `${n}%`", True),
        ("a.style.rotate = `${n}deg`", False),
        ("a.textContent = '12 s'", False),
        ("a.textContent = `10:15:0${n}`", False),
        ("a.textContent = Date.now() + n", False),
    ],
)
async def test_only_a_changing_number_or_length_is_a_counter(chromium, change, is_counter):
    frame = (await open_page(chromium)).main_frame
    await frame.evaluate("() => { document.body.innerHTML = '<p id=a style=width:9px>' }")
    await read_activity(frame)
    for n in range(5):
        await frame.evaluate(f"n => {{ {change} }}", n)
    activity = await read_activity(frame)
    assert (activity.mutations, activity.value_changes > 1) == (5, is_counter)
