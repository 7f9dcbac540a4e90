"""A capture of a whole page has the sections that are shown only while they are in view."""

import pytest

from apps.browser.capture.adjustments import scroll_reveal
from apps.egress.route_rules import RouteRules
from tests.apps.browser.capture.pictures import FULL_PAGE, area, render
from tests.apps.browser.support import BLUE, GREEN, RED, evaluate, result

VIEWPORT = {"width": 400, "height": 400}
SECTIONS = "<main>" + "<section><div>&nbsp;</div></section>" * 6 + "</main><footer style=height:200px></footer>"
ALL_SIX = pytest.approx(6 * 200 * 300, rel=0.02)
OBSERVER = """const observer = new IntersectionObserver(entries =>
  entries.forEach(entry => show(entry.target, entry.isIntersecting)), {threshold: 0.9});
sections.forEach(section => observer.observe(section))"""
THROTTLED = """let timer; const update = () => sections.forEach(section =>
  show(section, section.offsetTop < scrollY + innerHeight - 120));
onscroll = () => timer ||= setTimeout(() => (timer = 0, update()), 99); update()"""
DEBOUNCED = """let timer; const update = () => sections.forEach(section =>
  show(section, Math.abs(section.offsetTop + 150 - scrollY - 200) < 200));
onscroll = () => (clearTimeout(timer), timer = setTimeout(update, 100)); update()"""
TOGGLE = "section.classList.toggle('in', isIn)"
FADE = "section{opacity:0;transform:translateY(90px);transition:3600s} .in{opacity:1;transform:none}"
FADE_BY_SCRIPT = """(function step() { requestAnimationFrame(step); %s for (const {style, goal = 0} of sections)
  if (style.opacity !== `${goal}`) style.opacity = goal && Math.min(1, +style.opacity + 0.125) })()"""


def build_page(css=FADE, trigger=OBSERVER, show=TOGGLE, more=""):
    return f"""<!doctype html><style>body{{margin:0}} section,section div{{width:200px;height:300px}}
    section div{{background:green}} {css}</style>{SECTIONS}{more}<script>
    const sections = document.querySelectorAll("section"), show = (section, isIn) => {show}; {trigger}</script>"""


@pytest.mark.parametrize("capture", [FULL_PAGE, {"type": "screenshot", "selector": "main"}, "pdf"])
async def test_each_kind_of_capture_has_all_sections(job, capture):
    outcome = await job(build_page(trigger=THROTTLED), output=capture, viewport=VIEWPORT)
    assert (area(GREEN, *render(outcome)), outcome.warnings) == (ALL_SIX, [])


@pytest.mark.parametrize(
    "page",
    [
        build_page(trigger=DEBOUNCED),
        build_page("section:not(.in) div{visibility:hidden}"),
        build_page("section:not(.in) div{display:none}"),
        build_page("section:not(.in) div{transform:translateX(-100%)}"),
        build_page("section:not(.in) div{clip-path:inset(0 100% 0 0)} .in div{clip-path:inset(0)}"),
        build_page("", show="section.style.opacity = Number(isIn)"),
        build_page("", show="section.animate({opacity: Number(isIn)}, {duration: 500, fill: 'forwards'})"),
        build_page("", show="section.goal = Number(isIn)", trigger=f"{OBSERVER}; {FADE_BY_SCRIPT % ''}"),
    ],
    ids=["debounced", "visibility", "display", "transform", "clip-path", "inline", "web animation", "script animation"],
)
async def test_each_way_of_showing_a_section(job, page, monkeypatch):
    monkeypatch.setattr(scroll_reveal, "MAX_REVEAL_S", 60)  # for a busy machine
    outcome = await job(page, output=FULL_PAGE, viewport=VIEWPORT)
    assert area(GREEN, *render(outcome)) == ALL_SIX, outcome.warnings


async def test_one_long_frame_does_not_leave_a_section_half_faded_in(job, monkeypatch):
    monkeypatch.setattr(scroll_reveal, "MAX_REVEAL_S", 60)
    stall = """if (sections[2].style.opacity === "0.5" && !window.until)
      for (window.until = Date.now() + 2600; Date.now() < until; );"""
    page = build_page("", show="section.goal = Number(isIn)", trigger=f"{OBSERVER}; {FADE_BY_SCRIPT % stall}")
    outcome = await job(page, output=FULL_PAGE, viewport=VIEWPORT)
    assert area(GREEN, *render(outcome)) == ALL_SIX, outcome.warnings


async def test_the_header_is_as_at_the_top_and_what_scrolling_does_not_show_stays_hidden(job):
    more = """<header style='position:fixed;top:0;right:0;width:100px;height:50px;background:blue'>
    <p id=logo style='opacity:0;height:20px;margin:0;background:red'></p></header>
    <p style='opacity:0;background:red'>Never</p><script>addEventListener("scroll", () => {
      logo.style.opacity = Number(scrollY > 0);
      logo.parentNode.style.background = scrollY ? "red" : "blue" })</script>"""
    state = "[scrollY, document.querySelectorAll('[data-loadline-style]').length]"
    steps = [{"do": "scroll", "y": 700}, {"do": "screenshot", "full_page": True}, evaluate(state)]
    outcome = await job(build_page(more=more), steps=steps, output=FULL_PAGE, viewport=VIEWPORT)
    (image,) = render(outcome)
    assert (area(GREEN, image), area(RED, image), area(BLUE, image.crop((300, 0, 400, 50)))) == (ALL_SIX, 0, 5000)
    assert result(outcome) == {"value": [700, 0]}


@pytest.mark.parametrize("condition", ["true", "scrollY > 1000"], ids=["always", "only near the viewport"])
@pytest.mark.parametrize("change", ["transform = `rotate(${count}deg)`", "opacity = 0.5 + 0.4 * Math.sin(count / 4)"])
async def test_an_element_that_a_script_animates_endlessly_is_not_waited_for(job, change, condition):
    page = f"""<!doctype html><p style=height:2000px></p><div id=icon style=width:60px;height:60px>Icon</div>
    <p style=height:2000px></p><script>var count = 0, framesInView = 0; (function step() {{
      requestAnimationFrame(step); count++; if ({condition}) icon.style.{change};
      framesInView += scrollY > 1600 && scrollY < 2100 }})()</script>"""
    steps = [{"do": "screenshot", "full_page": True}, evaluate("framesInView")]
    assert result(await job(page, steps=steps, viewport=VIEWPORT))["value"] < 100


@pytest.mark.parametrize("capture", [FULL_PAGE, "pdf"], ids=["full page", "pdf"])
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"], ids=["same origin", "other site"])
async def test_the_sections_of_an_iframe_are_shown(job, site, host, capture):
    url = site.add("/frame", build_page()).replace("127.0.0.1", host)
    page = f"<!doctype html><iframe src={url} style='display:block;border:0;width:300px;height:2000px'></iframe>"
    route = RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))
    outcome = await job(page, output=capture, viewport=VIEWPORT, route=route)
    assert (area(GREEN, *render(outcome)), outcome.warnings) == (ALL_SIX, [])


async def test_what_an_iframe_never_shows_stays_hidden_and_the_page_is_scrolled_back(job, site):
    url = site.add("/frame", "<p style='margin-top:900px;opacity:0;background:red'>Never</p><script></script>")
    steps = [{"do": "screenshot", "full_page": True}, evaluate("scrollY")]
    page = f"<!doctype html><iframe src={url} height=2000></iframe>"
    outcome = await job(page, steps=steps, output=FULL_PAGE, viewport=VIEWPORT)
    assert (area(RED, *render(outcome)), result(outcome), outcome.warnings) == (0, {"value": 0}, [])
