"""A plain CSS selector finds the same elements over CDP as through Playwright."""

import pytest

from tests.apps.browser.support import cause, picture, result

LIST = "<ul><li>One<li hidden>Two<li style=visibility:hidden>Three<li>Four   and\nfive</ul>"
SHADOW = "<div><template shadowrootmode=open><li>Inside</template></div>"


def extract_all(selector, name):
    return {"do": "extract", "selector": selector, "all": True, "property": "html", "as": name}


@pytest.mark.parametrize("page", [LIST, LIST + SHADOW, LIST + "<img name=createTreeWalker>"])
async def test_the_matches_are_those_of_playwright(job, page):
    selectors = ["li", "ul > li:last-child, li:first-child", "div:has(li)", "table", "li:is(:visible)"]
    plain = [extract_all(selector, f"plain{number}") for number, selector in enumerate(selectors)]
    named = [extract_all(f"css={selector}", f"named{number}") for number, selector in enumerate(selectors)]
    values = result(await job(page, steps=plain + named))
    assert [values[step["as"]] for step in plain] == [values[step["as"]] for step in named]
    assert ("Inside" in values["plain0"]) == (SHADOW in page)


async def test_a_pseudo_element_is_an_error(job):
    assert cause(await job(LIST, steps=[extract_all("li::before", "markers")])) == ("application", "step_failed")


@pytest.mark.parametrize("page", [LIST, LIST + SHADOW])
async def test_a_visible_match_meets_a_condition(job, page):
    steps = [{"do": "wait_for", "selector": "li"}, {"do": "expect", "selector": "li", "text": "and  five"}]
    assert (await job(page, steps=steps)).failure is None


@pytest.mark.parametrize(
    "fields",
    [
        {"text": "Two"},
        {"text": "Three"},
        {"selector": "[hidden]"},
        {"state": "hidden"},
        {"count": 0},
        {"text": "One", "title": "Other"},
        {"text": "One", "url": "/other"},
    ],
)
async def test_a_visible_match_meets_no_other_expectation(job, fields):
    steps = [{"do": "wait_for", "selector": "ul"}, {"do": "expect", "selector": "li", "timeout_s": 0.3, **fields}]
    outcome = await job(LIST, steps=steps)
    assert (cause(outcome), outcome.failure.step) == (("application", "expectation_failed"), 2)


@pytest.mark.parametrize(
    "page",
    [
        "<p style=margin-top:3000px>Far <b class=it style='border: 3px solid; padding: 4px'>down<br>here</b>",
        "<div class=it style='rotate: 10deg; zoom: 1.5; width: 100.5px; margin: 40px'>Turned</div>",
        "<svg width=200 height=200><circle class=it cx=90 cy=90 r=40 stroke=red stroke-width=20 /></svg>",
        "<div><template shadowrootmode=open><p class=it>Inside</template></div>",
        "<body><script>setTimeout(() => document.body.innerHTML = '<p class=it>Late', 300)</script>",
        "<div style='content-visibility: auto'><p style=height:900px>Above</div>" * 9 + "<h1 class=it>Below</h1>",
    ],
    ids=["inline", "transformed", "svg", "shadow root", "late", "content-visibility"],
)
async def test_an_element_s_screenshot_is_that_through_playwright(job, page):
    outcomes = [await job(page, output={"type": "screenshot", "selector": selector}) for selector in (".it", "css=.it")]
    plain, named = map(picture, outcomes)
    assert (plain.size, plain.tobytes()) == (named.size, named.tobytes())
    assert len(plain.getcolors(100_000)) > 1
