"""A plain CSS selector finds the same elements over CDP as through Playwright."""

import pytest

from tests.apps.browser.support import cause, result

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
