"""Replaying recordings in a real browser."""

import json

import pytest

from apps.egress.route_rules import RouteRules
from tests.apps.browser.support import BLUE, GREEN, cause, coloured, output, picture, result, warned
from tests.support.factories.recordings import change, down, export, navigate, on, up, viewport
from tests.support.servers.sites import Reply

NAVIGATES = {"assertedEvents": [{"type": "navigation", "url": "https://as-recorded.example/", "title": "Then"}]}
LOG = "<!doctype html><script>var seen = []</script>"


def holds(expression, **more):
    return {"type": "waitForExpression", "expression": expression, **more}


def equal(expression, value, **more):
    """Return a step that asserts an expression's value, and fails at once with the actual value."""
    actual, wanted = f"JSON.stringify({expression})", f"JSON.stringify({json.dumps(value)})"
    return holds(f"if ({actual} !== {wanted}) throw Error({actual}); true", **more)


@pytest.fixture
def replay(job, site):
    async def replay(page, *steps, **fields):
        return await job(recording=export(navigate(site.add("/", page)), *steps), **fields)

    return replay


async def test_every_kind_of_field_is_changed_and_the_form_is_sent(replay, site):
    site.add("/sent", "<h1>Thanks</h1>")
    page = """<form action=/sent><label>Name <input name=name value=old onkeyup="keys.value++"></label>
    <input name=keys value=0><input name=empty value=x><input name=pasted><textarea name=note></textarea>
    <select name=size><option value=s>Small<option value=l>Large</select><input type=number name=n value=1>
    <input type=date name=day><input type=color name=colour><input type=range name=level>
    <input type=checkbox name=a><input type=checkbox name=b checked>
    <label id=c><input type=checkbox name=c checked>C</label>
    <input type=radio name=r value=false><div contenteditable oninput="rich.value = this.textContent">was</div>
    <input name=rich id=rich><button>Send</button></form>"""
    outcome = await replay(
        page,
        change("Zo", "aria/Name"),
        down("Shift"),
        change("Zoe", "[name=name]"),
        up("Shift"),
        change("", "[name=empty]"),
        down("Control"),
        change("all", "[name=pasted]"),
        up("v"),
        up("Control"),
        down("Dead"),
        down("é"),
        up("é"),
        change("a\nb", "textarea"),
        on("click", "select"),
        change("l", "select"),
        on("click", "[name=n]"),
        change("12", "[name=n]"),
        on("click", "[name=day]"),
        change("2027-02-03", "[name=day]"),
        change("#ff8000", "[name=colour]"),
        change("7", "[name=level]"),
        change("on", "[name=a]"),
        change("false", "[name=b]"),
        on("click", "#c"),
        change("on", "[name=c]"),
        change("false", "[name=r]"),
        change("new ✓", "[contenteditable]"),
        on("click", "[name=rich]"),
        down("Enter"),
        up("Enter", **NAVIGATES),
        output="content",
    )
    assert b"Thanks" in output(outcome)
    assert (outcome.acted, outcome.warnings) == (True, [])
    assert site.visits_to("/sent")[0].target.partition("?")[2].split("&") == [
        *("name=Zoe", "keys=6", "empty=", "pasted=all%C3%A9", "note=a%0D%0Ab", "size=l", "n=12", "day=2027-02-03"),
        *("colour=%23ff8000", "level=7", "a=on", "r=false", "rich=new+%E2%9C%93"),
    ]


async def test_the_mouse_does_as_it_was_recorded(replay):
    page = f"""{LOG}<body style="margin:0;width:4000px;height:4000px">
    <div id=pad style="width:100px;height:60px;border:10px solid"></div>
    <div id=list style="height:50px;overflow:auto"><p style="height:500px"></div><script>
    let pressed, held;
    pad.onmousedown = event => pressed = performance.now();
    pad.onmouseup = event => {{ held = performance.now() - pressed, seen.push([event.button, event.x, event.y]); }};
    pad.ondblclick = () => seen.push("double"), list.onmouseenter = () => seen.push("over");</script>"""
    outcome = await replay(
        page,
        on("click", "#pad", offsetX=4, offsetY=15, duration=400),
        equal("held > 200", True),
        on("click", "#pad", offsetX=500, offsetY=15, button="secondary"),
        on("click", "#pad", button="forward"),
        on("doubleClick", "#pad", offsetX=20, offsetY=20),
        on("hover", "#list"),
        equal("seen", [[0, 4, 15], [2, 60, 40], [4, 60, 40], [0, 20, 20], [0, 20, 20], "double", "over"]),
        on("scroll", "#list", y=120),
        {"type": "scroll", "x": 30, "y": 900},
        equal("[list.scrollTop, scrollX, scrollY]", [120, 30, 900]),
    )
    assert (outcome.failure, outcome.captures) == (None, [])


async def test_an_offset_waits_to_be_uncovered_and_gives_way_where_the_element_is_not(replay):
    page = f"""{LOG}<body style="margin:0"><div id=map style="width:100px;height:100px;border-radius:50%"></div>
    <p id=toast style="position:fixed;inset:0;margin:0;width:40px"></p>
    <script>map.onclick = event => seen.push([event.x, event.y])</script>"""
    outcome = await replay(
        page,
        holds("setTimeout(() => toast.remove(), 500)"),
        on("click", "#map", offsetX=20, offsetY=50),
        on("click", "#map", offsetX=2, offsetY=2),
        equal("seen", [[20, 50], [50, 50]]),
    )
    assert outcome.failure is None


async def test_a_click_that_lands_on_an_overlay_is_blocked_and_repeated(replay):
    # The overlay opens as the mouse arrives, and closes once the blocked click has taken the mouse's button up again.
    page = f"""{LOG}<button id=pay>Pay</button><p id=overlay hidden style="position:fixed;inset:0;margin:0"></p><script>
    pay.addEventListener("mousemove", () => overlay.hidden = false, {{once: true}});
    addEventListener("pointerup", () => overlay.hidden = true, true);
    document.onpointerdown = document.onclick = event => seen.push(`${{event.type}} ${{event.target.id}}`)</script>"""
    outcome = await replay(page, on("click", "#pay"), equal("seen", ["pointerdown pay", "click pay"]))
    assert outcome.failure is None


async def test_a_button_is_clicked_although_the_mouse_replaces_its_icon(replay):
    page = f"""{LOG}<button onclick="seen.push(event.target.id)">
    <b id=icon onmousemove="this.outerHTML = `<b id=lit>+`">+"""
    assert (await replay(page, on("click", "#icon"), equal("seen", ["lit"]))).failure is None


@pytest.mark.parametrize("attribute", ["disabled", "aria-disabled"])
async def test_a_click_and_a_change_wait_until_their_element_is_enabled(replay, attribute):
    page = f"""{LOG}<fieldset id=one {attribute}=true><button>Pay</button></fieldset>
    <fieldset id=two {attribute}=true><input></fieldset><script>
    onclick = oninput = event => seen.push(event.target.parentElement.hasAttribute("{attribute}"));
    const enable = fields => setTimeout(() => fields.removeAttribute("{attribute}"), 300)</script>"""
    steps = [holds("enable(one)"), on("click", "button"), holds("enable(two)"), change("a", "input")]
    assert (await replay(page, *steps, equal("seen", [False, False]))).failure is None


async def test_a_field_that_is_replaced_when_it_gets_the_focus_is_typed_into(replay):
    page = f"""{LOG}<p><input onfocus="this.onfocus = null, this.outerHTML = `<input onkeyup=seen.push(event.key)>`">"""
    assert (await replay(page, change("ab", "input"), equal("seen", ["a", "b"]))).failure is None


async def test_a_form_is_filled_in_and_sent_without_javascript(replay, site):
    site.add("/sent", "Thanks")
    steps = change("Zoe", "input"), on("click", "button", **NAVIGATES)
    outcome = await replay("<form action=/sent><input name=name value=old><button>Send", *steps, javascript=False)
    assert (outcome.failure, [visit.target for visit in site.visits_to("/sent")]) == (None, ["/sent?name=Zoe"])


async def test_each_kind_of_selector_finds_its_element(replay):
    page = f"""{LOG}<title>Pay</title><h1 id=heading>Pay</h1><button id=pay>Pay</button>
    <div id=cup aria-label=Mocha>.</div>
    <button aria-label=Cart><b id=badge style="display:block" role=img>2</b></button><p id=longer>Save as</p>
    <p><i id=save>Save</i></p><input id=field value="Typed before now"><button hidden class=twice>x</button>
    <button id=shown class=twice>x</button><button id=add1>Add</button><button id=add2>Add</button>
    <div id=host><template shadowrootmode=open><button id=outer>Outer</button>
    <div><template shadowrootmode=open><button id=deep>Deep</button></template></div></template></div>
    <script>onclick = event => seen.push(event.composedPath()[0].id)</script>"""
    found = [
        ("pay", 'aria/Pay[role="button"]'),
        ("heading", "aria/Pay"),
        ("cup", "aria/Mocha"),
        ("badge", ["aria/Cart", 'aria/[role="image"]']),
        ("field", ["#field", 'aria/[role="generic"]'], "#field"),
        ("save", "text/Save"),
        ("field", "text/Typed before"),
        ("deep", "text/Deep"),
        ("cup", 'xpath///*[@id="cup"]'),
        ("shown", ".twice"),
        ("add2", "aria/Add", "#add2"),
        ("deep", "pierce/#deep"),
        ("deep", ["#host", "div", "button"]),
        ("deep", ["#host", "aria/Deep"]),
        ("outer", ["#host", "xpath/../button"]),
    ]
    clicks = [on("click", *selectors) for _, *selectors in found]
    outcome = await replay(page, *clicks, equal("seen", [name for name, *_ in found]))
    assert (outcome.failure, [warning.message.partition(":")[0] for warning in outcome.warnings]) == (
        None,
        ["Step 6 (click)"],
    )


async def test_a_slower_alternative_is_waited_for_and_a_dead_one_is_passed_over(replay):
    page = f"""{LOG}<button id=cancel>Cancel</button><script>onclick = event => seen.push(event.target.id);
    // The delay begins at the first look, however late a loaded machine gets to that.
    const all = document.querySelectorAll.bind(document);
    document.querySelectorAll = query => {{
      window.due ??= setTimeout(() => cancel.insertAdjacentHTML("afterend", "<button id=confirmed>Confirm"), 300);
      return all(query);
    }};</script>"""
    outcome = await replay(
        page,
        on("click", "aria/Confirm", "button:nth-of-type(1)"),
        on("click", "aria/Gone", "#1[", "#cancel"),
        equal("seen", ["confirmed", "cancel"]),
    )
    assert outcome.failure is None
    assert warned(outcome, "selector_outdated") == [
        "Step 3 (click): Nothing matched `aria/Gone` or `#1[`, so `#cancel` was used."
    ]


async def test_elements_are_waited_for_by_count_visibility_properties_and_attributes(replay):
    page = """<ul><li>1</ul><p id=spinner>…</p><p id=done hidden>Done</p><input id=total><script>
    const changes = [
      () => document.querySelector("ul").innerHTML += "<li>2<li>3", () => done.hidden = false,
      () => spinner.hidden = true,
      () => total.value = "9", () => total.dataset.state = "paid", () => document.querySelector("li").remove()];
    let made = 0;
    const later = () => setTimeout(() => { changes[made++](); }, 150);</script>"""
    waits = [
        on("waitForElement", ".dead", 'aria/[role="listitem"]', count=2),
        on("waitForElement", "#done", visible=True),
        on("waitForElement", "#spinner", visible=False),
        on("waitForElement", "input", properties={"value": "9", "validity": {"valid": True}}),
        on("waitForElement", "input", attributes={"data-state": "paid"}),
        on("waitForElement", "li", count=2, operator="<="),
    ]
    steps = [step for made, wait in enumerate(waits, 1) for step in (holds("later()"), wait, equal("made", made))]
    outcome = await replay(
        page, on("waitForElement", "#done"), *steps, on("waitForElement", "b", count=0, operator="==")
    )
    assert (outcome.failure, outcome.acted) == (None, False)


async def test_steps_reach_nested_frames_and_frames_of_other_sites(replay, site):
    def field(name):
        return f"<form action=/paid><input aria-label=Card name={name}><button>Pay</button></form>"

    elsewhere = f"http://localhost:{site.server_port}"
    site.add("/paid", "Paid")
    site.add("/inner", field("inner"))
    site.add("/outer", "<iframe src=/inner></iframe>")
    site.add("/pay", f"{field('other')}<iframe src=/inner></iframe>")
    page = f"""{field("top")}<iframe srcdoc=first></iframe><iframe src=/outer></iframe>
    <p style="height:3000px"></p><iframe height=400 src="{elsewhere}/pay?token=new"></iframe>"""
    other = f"{elsewhere}/pay?token=recorded"
    places = [{"frame": [1, 0]}, {"target": other, "frame": [0]}, {"target": other}]
    steps = [
        step
        for number, place in enumerate(places)
        for step in (change(str(number), "aria/Card", **place), on("click", "aria/Pay", **place, **NAVIGATES))
    ]
    route = RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))
    result(await replay(page, *steps, on("waitForElement", "text/Paid", target=other), route=route, timeout_s=30))
    assert [visit.target for visit in site.visits_to("/paid")] == ["/paid?inner=0", "/paid?inner=1", "/paid?other=2"]


async def test_steps_go_between_windows_and_the_output_is_of_the_last(replay, site):
    login = site.add(
        "/login", "<input onkeydown=\"if (event.key === 'Enter') opener.seen.push(value), window.close()\">"
    )
    terms = site.add("/terms", coloured(BLUE, "<p>Terms"))
    page = LOG + coloured(
        GREEN,
        "<button onclick=\"popup = window.open('/login?state=1')\">In</button><a href=/terms target=_blank>T</a>",
    )
    opening = [viewport(500, 400), on("click", "a"), on("hover", "aria/[role=paragraph]", target=terms)]
    outcome = await replay(
        page,
        *opening,
        on("click", "aria/In"),
        change("alice", "input", target=f"{login}?state=0"),
        down("Enter", target=f"{login}?state=0"),
        holds("popup.closed"),
        up("Enter", target=f"{login}?state=0"),
        {"type": "close", "target": f"{login}?state=0"},
        {"type": "close", "target": terms},
        equal("seen", ["alice"]),
        {"type": "close"},
        output="screenshot",
        session={},
    )
    assert (picture(outcome).getpixel((200, 200)), outcome.session_uncertain) == (GREEN, False)
    last = picture(await replay(page, *opening, output="screenshot"))
    assert (last.size, last.getpixel((200, 200))) == ((500, 400), BLUE)


async def test_the_device_and_the_network_are_as_they_were_recorded(job, site):
    url = site.add("/", "<meta name=viewport content='width=device-width'>")
    phone = viewport(300, 500, deviceScaleFactor=2, isMobile=True, hasTouch=True)
    slow = {"type": "emulateNetworkConditions", "download": 1e6, "upload": 1e6, "latency": 400}
    waited = "(async (began = performance.now()) => (await fetch('/'), window.took = performance.now() - began))()"
    steps = [navigate("chrome://new-tab-page/"), phone, navigate(url)]
    device = equal("[innerWidth, innerHeight, devicePixelRatio, navigator.maxTouchPoints]", [300, 500, 2, 1])
    outcome = await job(
        recording=export(*steps, device, slow, holds(waited), equal("took > 350", True)), output="screenshot"
    )
    assert picture(outcome).size == (600, 1000)
    own = await job(recording=export(*steps), viewport={"width": 200, "height": 100}, scale=1, output="screenshot")
    assert picture(own).size == (200, 100)


async def test_a_page_that_a_phone_shrinks_is_captured_to_its_end(replay):
    page = coloured(GREEN, f"<p>{'word ' * 1000}</p><div style='height:20px;background:rgb{BLUE}'></div>")
    steps = [viewport(300, 500, isMobile=True), equal("document.body.clientWidth", 980)]
    full_page = picture(await replay(page, *steps, output={"type": "screenshot", "full_page": True}))
    assert (full_page.width, full_page.getpixel((150, full_page.height - 5))) == (300, BLUE)


async def test_a_navigation_that_comes_late_is_waited_for(replay, site):
    site.add("/next", "<h1>Next</h1>")
    page = """<p onclick="setTimeout(() => history.pushState(0, '', '/app'), 300)">In the page</p>
    <b onclick="setTimeout(() => location = '/next', 300)">Away</b>"""
    steps = [on("click", "p", **NAVIGATES), equal("location.pathname", "/app"), on("click", "b", **NAVIGATES)]
    assert b"Next" in output(await replay(page, *steps, output="content"))


@pytest.mark.parametrize(
    ("step", "why", "words"),
    [
        (on("click", "a", **NAVIGATES), ("application", "http_error"), "/lost answered 404"),
        (change("C:\\fakepath\\cv.pdf", "input"), ("application", "step_failed"), "It chooses a file"),
        (change("text", "a"), ("application", "step_failed"), "not a field"),
        (holds("nothing.here"), ("application", "step_failed"), "nothing is not defined"),
        (on("hover", "#no", "text/No", timeout=300), ("timeout", "step_timeout"), "match `#no` or `text/No`"),
        (on("hover", "a", frame=[2], timeout=300), ("timeout", "step_timeout"), "the frame [2] of the page"),
    ],
)
async def test_a_failure_names_the_step(replay, step, why, words):
    outcome = await replay("<a href=/lost>Lost</a><input type=file>", step, output="screenshot")
    assert (cause(outcome), outcome.failure.step) == (why, 2)
    assert outcome.failure.message.startswith(f"Step 2 ({step['type']}): ")
    assert words in outcome.failure.message


async def test_a_steps_timeout_stands_over_the_recordings(job):
    steps = [holds("new Promise(done => setTimeout(done, 400, true))", timeout=60_000), holds("false")]
    outcome = await job("<p>", recording=export(*steps, timeout=200))
    assert outcome.failure.message.startswith("Step 2 (waitForExpression): The step took more than 0.2 s")


async def test_a_window_that_the_route_denies_fails_the_step_that_needs_it(replay, other_site):
    page = f"<a target=_blank href={other_site.url()}>Out</a>"
    outcome = await replay(page, on("click", "a"), on("click", "b", target=other_site.url()))
    assert (cause(outcome), other_site.connections) == (("policy", "destination_denied"), 0)


async def test_what_was_typed_is_in_no_warning_or_error(replay, site):
    site.add("/as/hunter2%20zebra", Reply(status=403))
    page = """<input onchange="alert('Wrong: ' + value); location = '/as/' + value">"""
    outcome = await replay(page, change("hunter2 zebra", "text/hunter2 z", "input"), down("Tab", **NAVIGATES))
    assert (cause(outcome), len(warned(outcome, "dialog"))) == (("application", "http_error"), 1)
    assert "hunter2" not in str([outcome.failure, outcome.warnings])


async def test_a_secret_is_typed_and_masked(replay, site):
    page = """<body style="font:40px monospace"><input style="font:inherit;caret-color:transparent"
    oninput="value = value.toUpperCase()">"""

    async def typing(secret, *more):
        return await replay(
            page, on("change", "input", secret="pin"), *more, secrets={"pin": secret}, output="screenshot"
        )

    one, other = (
        await typing("abcdefgh", equal("[...document.querySelector('input').value]", list("ABCDEFGH"))),
        await typing("stuvwxyz"),
    )
    assert picture(one).tobytes() == picture(other).tobytes()
    assert warned(one, "secret_redacted")
