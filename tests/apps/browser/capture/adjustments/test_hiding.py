"""`hide` leaves elements out of every capture."""

import pytest

from apps.browser.executors.selection import needs_playwright
from tests.apps.browser.capture.pictures import FULL_PAGE, area, open_picture, render
from tests.apps.browser.support import GREEN, RED, build_spec, cause, click, evaluate, output, result
from tests.support.servers.sites import Reply

AD = "<p class=ad style='height:40px;background:red'>Buy now</p>"
KEPT = "<p style='width:100px;height:40px;background:green'></p>"


@pytest.mark.parametrize("selector", [".ad", "text=Buy now"])
@pytest.mark.parametrize("capture", ["screenshot", FULL_PAGE, {"type": "screenshot", "selector": "main"}, "pdf"])
async def test_matches_are_hidden_in_shadow_roots_and_frames(job, other_site, capture, selector):
    add, route = other_site
    page = f"""<main>{AD}{AD.replace("height", "display:block!important;height")}{KEPT}
    <div><template shadowrootmode=open>{AD}</template></div>
    <iframe srcdoc="{AD}"></iframe><iframe src={add("/ad", AD)}></iframe></main>"""
    outcome = await job(page, route=route, hide=[selector, "#nothing"], output=capture)
    pictures = render(outcome)
    assert (area(RED, *pictures), outcome.warnings) == (0, [])
    assert area(GREEN, *pictures) == pytest.approx(4000, rel=0.05)


async def test_a_match_that_appears_during_the_capture_is_hidden(job):
    page = f"""{KEPT}<div id=host></div><div style=height:3000px></div><script>onscroll = () => {{
      onscroll = null; host.attachShadow({{mode: "open"}}).innerHTML = `{AD}`;
      document.body.insertAdjacentHTML("beforeend", `{AD}`) }}</script>"""
    assert area(RED, *render(await job(page, output=FULL_PAGE))) > 0
    assert area(RED, *render(await job(page, hide=[".ad"], output=FULL_PAGE))) == 0


@pytest.mark.parametrize("selectors", [[".ad", "b"], ["xpath=//div[@class='ad']"]])
async def test_content_lacks_the_matches(job, selectors):
    page = "<p>One</p><div class=ad>Buy <b>now</b>!</div><noscript><i>Two</i></noscript>"
    html = output(await job(page, hide=selectors, output="content")).decode()
    assert html == "<html><head></head><body><p>One</p><noscript><i>Two</i></noscript></body></html>"


async def test_later_steps_have_the_page_as_it_was(job):
    page = f"{AD}<button style='display: block !important;' onclick='document.title = 1'>Go</button>"
    state = "[document.body.innerHTML, document.adoptedStyleSheets.length]"
    steps = [evaluate(state, "before"), {"do": "screenshot"}, {"do": "pdf"}, evaluate(state, "after"), click(".ad")]
    outcome = await job(page, hide=["text=Buy", "button"], steps=steps)
    assert result(outcome)["after"] == result(outcome)["before"]
    assert area(RED, open_picture(outcome.captures[0].data)) == 0


async def test_a_strict_security_policy_does_not_prevent_it(job, site):
    site.add("/style.css", Reply("p{height:40px;background:red}", content_type="text/css"))
    policy = {"Content-Security-Policy": "default-src 'none'; style-src 'self'; require-trusted-types-for 'script'"}
    page = Reply("<link rel=stylesheet href=/style.css><p class=ad></p><p></p>", headers=policy)
    outcome = await job(page, hide=[".ad"], output="screenshot", viewport={"width": 116, "height": 300})
    assert area(RED, *render(outcome)) == 4000


@pytest.mark.parametrize("selector", ["p[", "p{} body{background:red} a", "nonsense=p", "xpath=//p["])
async def test_an_invalid_selector_is_named(job, selector):
    outcome = await job(KEPT, hide=[".ad", selector.replace("p[", "p[[")], output="screenshot")
    assert cause(outcome) == ("application", "capture_failed")
    assert f"`{selector.replace('p[', 'p[[')}` in `hide`" in outcome.failure.message


async def test_an_unclosed_selector_does_not_affect_the_next(job):
    pictures = render(await job(AD + KEPT, hide=['a[title="', "b /*", ".ad"], output="screenshot"))
    assert (area(RED, *pictures), area(GREEN, *pictures)) == (0, 4000)


@pytest.mark.parametrize(
    ("selector", "is_css"),
    [
        *((css, True) for css in ("#a > .b, p:has(i)", "a[href='//x>>y']", "[role=dialog]", r".md\:visible")),
        *((other, False) for other in ("text=Buy", "//p", "'Buy'", "role=dialog", "p >> nth=0", "p:has-text('a')")),
    ],
)
def test_plain_css_needs_no_playwright(site, selector, is_css):
    assert needs_playwright(build_spec(site, url=site.url(), output="pdf", hide=[selector])) is not is_css
