"""A `text/` selector finds what Chrome's own replayer finds."""

import pytest

from tests.apps.browser.recorder.test_replay import equal
from tests.apps.browser.support import result
from tests.support.factories.recordings import export, on

PAGE = """<!doctype html><title>In the title</title><style>/* In a style */</style>
<button id=checkout>Checkout</button> <button id=checkin>Check in</button> <button id=lower>checkers</button>
<p id=sentence>Read the <b id=bold>full terms</b> first</p>
<p id=wrapped>Two
   lines</p>
<button id=first>Add one</button> <button id=second>Add two</button>
<input id=field value="Typed before"> <input id=send type=submit value="Send it"> <input type=radio value="A radio">
<textarea id=notes>Some notes</textarea>
<select size=2><option id=option value=b>Deep blue</option><option>Green</option></select>
<div><template shadowrootmode=open><button id=shadowed>In a shadow root</button></template></div>
<script>seen = []; onclick = event => seen.push(event.composedPath()[0].id); // In a script</script>"""
FOUND = {
    "Check": "checkout",
    "eckou": "checkout",
    "Check ": "checkin",
    "check": "lower",
    "terms": "bold",
    "the full": "sentence",
    "Two\n   li": "wrapped",
    "Add": "first",
    "before": "field",
    "Send": "send",
    "notes": "notes",
    "blue": "option",
    "shadow": "shadowed",
}
NOT_FOUND = ["CHECKOUT", "In the title", "In a style", "In a script", "A radio"]


async def test_part_of_a_text_finds_the_first_innermost_element_that_has_it(job, monkeypatch):
    monkeypatch.setattr("apps.browser.recorder.element_search.CATCH_UP_S", 0)
    clicks = [on("click", f"text/{text}", offsetX=5, offsetY=5) for text in FOUND]
    absent = [on("waitForElement", f"text/{text}", operator="==", count=0) for text in NOT_FOUND]
    counted = on("waitForElement", "text/Check", operator="==", count=2)
    outcome = await job(PAGE, recording=export(*clicks, equal("seen", list(FOUND.values())), *absent, counted))
    assert (outcome.failure, outcome.warnings) == (None, [])


async def test_other_whitespace_matches_if_nothing_has_the_exact_text(job):
    result(await job(PAGE, recording=export(on("click", "text/Two lines"), equal("seen", ["wrapped"]))))


@pytest.mark.parametrize("selectors", [["text/Delete"], ["#gone", "text/Delete"]])
async def test_an_element_with_the_whole_text_is_waited_for_before_one_that_contains_it(job, monkeypatch, selectors):
    monkeypatch.setattr("apps.browser.recorder.element_search.CATCH_UP_S", 60)
    page = """<button>Delete account</button><script>seen = []; onclick = event => seen.push(event.target.textContent);
    // The other button comes once the first has been found, however late a busy machine gets to that.
    const button = document.querySelector("button");
    button.checkVisibility = () => {
      window.due ??= setTimeout(() => button.insertAdjacentHTML("afterend", "<button id=gone>Delete</button>"), 200);
      return true;
    }</script>"""
    result(await job(page, recording=export(on("click", *selectors), equal("seen", ["Delete"]))))
