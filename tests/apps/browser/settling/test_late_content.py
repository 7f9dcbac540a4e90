"""By default, a capture shows what a page gets from its requests, timers, workers and animations."""

import io

import pytest
from PIL import Image

from apps.browser.capture import screenshot_command
from apps.browser.execution import job_context
from apps.browser.settling import page_activity
from apps.egress.route_rules import RouteRules
from tests.apps.browser.settling.support import after, app, shown
from tests.apps.browser.support import (
    GREEN,
    RED,
    click,
    image_reply,
    output,
    pdf,
    picture,
    result,
    script_reply,
    warned,
)
from tests.support.servers.sites import Reply

FETCH = "get('/api').then(show)"


@pytest.fixture(autouse=True)
def api(site):
    site.add("/api", after(site, 0.3, "Data"))


async def test_every_kind_of_capture_has_the_fetched_data(job):
    assert shown(await job(app(FETCH), output="content")) == "Data"
    assert pdf(await job(app(FETCH), output="pdf")).pages[0].extract_text() == "Data"
    for options in ({}, {"full_page": True}, {"selector": "#a"}, {"clip": {"width": 200, "height": 200}}):
        outcome = await job(app(FETCH), output={"type": "screenshot", **options})
        assert (picture(outcome).getpixel((99, 99)), outcome.warnings) == (GREEN, [])


async def test_the_load_event_keeps_its_meaning(job, site):
    site.add("/api", after(site, 60, "Data"))
    outcome = await job(app(FETCH), output="screenshot", wait_until="load")
    assert (picture(outcome).getpixel((99, 99)), outcome.warnings) == (RED, [])


@pytest.mark.parametrize(
    "script",
    [
        "const x = new XMLHttpRequest(); x.onload = () => show(x.response); x.open('GET', '/api'); x.send()",
        "get('/slow').then(show)",
        "get('/no-store').then(show)",
        "onload = () => import('/module.js').then(module => show(module.default))",
        "onload = () => document.body.append(Object.assign(document.createElement('script'), {src: '/classic.js'}))",
        "(async () => { for (const n of [1, 2, 3, 4, 5]) await get(`/api?page=${n}`); show('Data') })()",
        "(async () => { for (const body of 'abcde') await get('/api', {method: 'POST', body}); show('Data') })()",
        "get('/api').then(() => sleep(300)).then(() => get('/api')).then(show)",
        """setInterval(() => 0, 50);
        (async () => { for (const n of [1, 2, 3, 4, 5, 6, 7]) await get(`/api?page=${n}`); show('Data') })()""",
        "(async () => { await sleep(1100); await sleep(1100); show('Data') })()",
        "fetch('/no-store').then(({body}) => body.pipeTo(new WritableStream())).then(() => show('Data'))",
        "onload = () => Object.assign(new Image(), {src: '/late.png', onload: () => get('/api').then(show)})",
        "setTimeout(show, 1800, 'Data')",
        "setTimeout('show(`Data`)', 300)",
        "sleep(300).then(() => sleep(300)).then(() => sleep(300)).then(() => show('Data'))",
        "const id = setInterval(() => { clearInterval(id); get('/api').then(show) }, 1000)",
        "requestIdleCallback(() => get('/api').then(show))",
        "scheduler.postTask(() => show('Data'), {delay: 300})",
        "new IntersectionObserver(() => get('/api').then(show)).observe(a)",
        "new Worker('/fetching.js').onmessage = event => show(event.data)",
        "const w = new Worker('/computing.js'); w.onmessage = event => show(event.data); w.postMessage(1500)",
        "indexedDB.open('x').onsuccess = () => get('/api').then(show)",
        """const {port1, port2} = new MessageChannel(), until = Date.now() + 300;
        port1.onmessage = () => Date.now() < until ? port2.postMessage(0) : show('Data'); port2.postMessage(0)""",
        "a.animate({opacity: [1, 0]}, 36e5).finished.then(() => get('/api')).then(show)",
        "let n = 0; const id = setInterval(() => ++n < 90 ? a.textContent = n : (clearInterval(id), show('Data')), 20)",
        "new EventSource('/events').onmessage = event => show(event.data)",
    ],
)
async def test_what_feeds_a_page_is_waited_for(job, site, script):
    def events(visit):
        visit.handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\n")
        site.closing.wait(0.3)
        visit.handler.wfile.write(b"data: Data\n\n")
        site.closing.wait()

    def late_body(visit):
        visit.handler.wfile.write(b"HTTP/1.1 200 OK\r\nCache-Control: no-store\r\nContent-Length: 4\r\n\r\nD")
        site.closing.wait(2)
        visit.handler.wfile.write(b"ata")

    computing = (
        "onmessage = ({data}) => { for (const end = Date.now() + data; Date.now() < end;); postMessage('Data') }"
    )
    site.pages |= {
        "/slow": after(site, 3, "Data"),
        "/no-store": late_body,
        "/events": events,
        "/late.png": after(site, 0.5, image_reply(RED)),
        "/module.js": after(site, 0.3, script_reply("export {default} from '/inner.js'")),
        "/inner.js": after(site, 0.3, script_reply("export default 'Data'")),
        "/classic.js": after(site, 0.3, script_reply("show('Data')")),
        "/fetching.js": script_reply("setTimeout(async () => postMessage(await (await fetch('/api')).text()), 300)"),
        "/computing.js": script_reply(computing),
    }
    outcome = await job(app(script), output="content")
    assert (shown(outcome), outcome.warnings) == ("Data", [])


async def test_a_request_that_is_tried_again_is_waited_for(job, site):
    site.add("/flaky", lambda _: Reply("", 503) if len(site.visits_to("/flaky")) < 3 else "Data")
    retry = "const load = wait => get('/flaky').then(text => text ? show(text) : setTimeout(load, wait, wait * 2))"
    assert shown(await job(app(f"{retry}; load(400)"), output="content")) == "Data"


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
async def test_a_frame_s_requests_and_timers_are_waited_for(job, site, host):
    frame_url = site.add("/frame", app(f"sleep(300).then(() => {FETCH})")).replace("127.0.0.1", host)
    route = RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))
    outcome = await job(f"<iframe src={frame_url}></iframe>", route=route, output="screenshot")
    assert (picture(outcome).getpixel((99, 99)), outcome.warnings) == (GREEN, [])


@pytest.mark.parametrize(
    "clock, duration_ms",
    [("time", 1000), ("Date.now()", 1000), ("+new Date()", 2500), ("performance.now()", 2500), ("ticks += 16", 800)],
)
@pytest.mark.parametrize("in_step", [False, True], ids=["output", "step"])
async def test_a_bar_that_a_script_grows_has_its_full_height(job, clock, duration_ms, in_step):
    page = f"""<body style=margin:0><canvas id=c width=200 height=200></canvas><script>
    let start, ticks = 0;
    requestAnimationFrame(function draw(time) {{
      const now = {clock}, share = Math.min(1, (now - (start ??= now)) / {duration_ms}), pen = c.getContext("2d");
      pen.fillStyle = "green"; pen.fillRect(0, 0, 200, 200 * share);
      if (share < 1) requestAnimationFrame(draw);
    }})</script>"""
    outcome = await (job(page, steps=[{"do": "screenshot"}]) if in_step else job(page, output="screenshot"))
    (capture,) = outcome.captures
    assert (Image.open(io.BytesIO(capture.data)).convert("RGB").getpixel((99, 199)), outcome.warnings) == (GREEN, [])


async def test_animation_frame_callbacks_behave_as_usual_while_the_clocks_are_moved(job):
    script = """const times = [], faults = [];
    function frame(time) {
      if (time < times.at(-1)) faults.push("time went back");
      if (times.push(time) === 30) return show(faults.join() || "As usual");
      let first, runs = 0;
      requestAnimationFrame(time => { first = time, runs++; cancelAnimationFrame(cancelled); throw Error("own") });
      const cancelled = requestAnimationFrame(() => faults.push("a cancelled callback ran"));
      requestAnimationFrame(time => { if (time !== first || runs !== 1) faults.push("not one frame"); frame(time) });
    }
    onload = () => requestAnimationFrame(frame)"""
    assert shown(await job(app(script), output="content")) == "As usual"


@pytest.mark.parametrize(
    "watch, move",
    [
        ("new IntersectionObserver(([seen]) => seen.isIntersecting || show('Seen')).observe(a)", "a.hidden = isAway"),
        ("a.style.height = '5000px'; onscroll = () => scrollY && show('Seen')", "scrollTo(0, isAway ? 2000 : 0)"),
    ],
    ids=["IntersectionObserver", "scroll"],
)
async def test_a_page_is_told_of_what_lasts_for_a_few_frames_of_an_animation(job, watch, move):
    script = f"""{watch}; let count = 0;
    const frame = () => {{
      const isAway = ++count > 7 && count < 11; {move};
      if (count < 20) requestAnimationFrame(frame);
    }};
    onload = () => requestAnimationFrame(frame)"""
    assert shown(await job(app(script), output="content")) == "Seen"


async def test_a_script_whose_element_has_gone_can_redraw_for_printing(job):
    page = """<style>@media print { #box { width: 100px } }</style><body><script>
    document.body.innerHTML = "<p id=box>Width <b id=width></b>";
    new ResizeObserver(() => requestAnimationFrame(() => width.textContent = box.offsetWidth)).observe(box)</script>"""
    assert pdf(await job(page, output="pdf")).pages[0].extract_text().split() == ["Width", "100"]


async def test_a_script_whose_element_has_gone_can_load_content_on_scrolling(job):
    page = """<body style=margin:0><script>
    document.body.innerHTML = "<div style=height:2000px></div><div id=far style=height:200px;background:red></div>";
    new IntersectionObserver(([seen]) => seen.isIntersecting && (far.style.background = "green")).observe(far)
    </script>"""
    assert picture(await job(page, output={"type": "screenshot", "full_page": True})).getpixel((9, 2100)) == GREEN


async def test_a_webgl_animation_that_never_clears_its_canvas_leaves_no_trail(job):
    page = """<body style=margin:0><canvas id=c width=200 height=20></canvas><script>
    const gl = c.getContext("webgl");
    gl.enable(gl.SCISSOR_TEST), gl.clearColor(1, 0, 0, 1);
    let start;
    const draw = time => {
      const share = Math.min(1, (time - (start ??= time)) / 1400);
      gl.scissor(180 * share, 0, 20, 20), gl.clear(gl.COLOR_BUFFER_BIT);
      if (share < 1) requestAnimationFrame(draw);
    };
    onload = () => requestAnimationFrame(draw)</script>"""
    image = picture(await job(page, output="screenshot"))
    assert [x for x in range(10, 200, 20) if image.getpixel((x, 10)) == RED] == [190]


async def test_text_that_a_script_types_is_complete(job):
    script = """a.textContent = ""; const id = setInterval(() => {
      a.textContent += "x"; if (a.textContent.length === 40) clearInterval(id) }, 50)"""
    outcome = await job(app(script), output="content")
    assert (shown(outcome), outcome.warnings) == ("x" * 40, [])


async def test_a_page_that_says_it_is_loading_is_polled_until_it_is_ready(job, site):
    site.add("/status", lambda _: "" if len(site.visits_to("/status")) < 7 else "Data")
    script = "const poll = () => get('/status').then(text => text ? show(text) : setTimeout(poll, 400)); poll()"
    outcome = await job(app(script, "Loading…"), output="content")
    assert (shown(outcome), outcome.warnings) == ("Data", [])


@pytest.mark.parametrize("text", ["Loading...", "Loading your report", "Fetching rows…", "<p aria-busy=true>x</p>"])
async def test_a_placeholder_is_waited_for_while_a_longer_timer_may_replace_it(job, text):
    assert shown(await job(app("setInterval(show, 2600, 'Data')", text), output="content")) == "Data"


async def test_a_notice_that_the_job_waited_for_is_captured_before_its_timer_removes_it(job, monkeypatch):
    script = page_activity.TRACKER_SCRIPT.replace(f", {page_activity.SHORT_TIMER_MS},", ", 20000,")
    monkeypatch.setattr(job_context, "TRACKER_SCRIPT", script)  # so that a slow machine is still in time
    page = app("a.onclick = () => { show('Saved'); setTimeout(show, 20000, 'Gone') }")
    steps = [click("#a"), {"do": "expect", "text": "Saved"}]
    outcome = await job(page, steps=steps, output="content")
    assert (shown(outcome), outcome.warnings) == ("Saved", [])


async def test_a_capture_after_steps_waits_too(job):
    page = app(f"a.onclick = () => sleep(200).then(() => {FETCH})")
    assert shown(await job(page, steps=[click("#a")], output="content")) == "Data"


async def test_a_capture_after_the_job_s_wait_for_waits_too(job):
    assert shown(await job(app("setTimeout(show, 1900, 'Data')"), wait_for="#a", output="content")) == "Data"


async def test_an_extract_step_on_a_new_page_waits_too(job, site):
    extract = {"do": "extract", "selector": "#a"}
    steps = [extract | {"as": "first"}, {"do": "goto", "url": site.url()}, extract | {"as": "second"}]
    assert result(await job(app(FETCH), steps=steps)) == {"first": "Data", "second": "Data"}


@pytest.mark.parametrize("options", [{"full_page": True}, {"selector": "#a"}])
async def test_the_size_is_read_once_the_page_has_settled(job, options):
    page = app("get('/api').then(text => { show(text); a.style.height = '1500px' })")
    assert picture(await job(page, output={"type": "screenshot", **options})).size == (1280, 1500)


@pytest.mark.parametrize("options", [{"full_page": True}, {"selector": "#a"}])
@pytest.mark.parametrize("times, height, warnings", [(1, 1100, 0), (9, 1200, 1)])
async def test_what_grows_while_it_is_captured_is_captured_again(job, monkeypatch, options, times, height, warnings):
    capture, growths = screenshot_command.capture, iter(range(times))

    async def capture_and_grow(tab, parameters):
        data = await capture(tab, parameters)
        if next(growths, None) is not None:
            await tab.call("() => a.style.height = `${a.offsetHeight + 100}px`")
        return data

    monkeypatch.setattr(screenshot_command, "capture", capture_and_grow)
    outcome = await job(app("a.style.height = '1000px'"), output={"type": "screenshot", **options})
    assert (picture(outcome).height, len(warned(outcome, "not_settled"))) == (height, warnings)


async def test_an_animation_that_scrolling_starts_is_waited_for_beside_an_endless_one(job):
    page = """<body style=margin:0><div style=height:1500px></div><div style=height:200px></div><script>
    const started = new Map();
    for (const div of document.querySelectorAll("div"))
      new IntersectionObserver(([seen]) => seen.isIntersecting && !started.has(div) && started.set(div, Date.now()))
        .observe(div);
    (function draw() {
      for (const [div, at] of started) div.style.background = `rgb(0 ${Math.min(128, (Date.now() - at) / 10)} 0)`;
      requestAnimationFrame(draw);
    })()</script>"""
    assert picture(await job(page, output={"type": "screenshot", "full_page": True})).getpixel((9, 1600)) == GREEN


async def test_a_redirect_on_a_short_timer_is_followed(job, site):
    site.add("/next", app(FETCH))
    assert shown(await job(app("setTimeout(() => location = '/next', 500)"), output="content")) == "Data"


async def test_a_page_cannot_break_the_wait_by_replacing_globals(job):
    script = """
    get('/api').then(() => later(show, 300, 'Data'));
    const later = setTimeout, fail = () => { throw new Error("replaced") };
    Object.prototype.toJSON = Object.prototype.get = fail;
    EventTarget.prototype.dispatchEvent = EventTarget.prototype.addEventListener = Function.prototype.call = fail;
    Function.prototype.apply = Function.prototype.toString = Array.prototype[Symbol.iterator] = fail;
    JSON.stringify = Reflect.apply = Math.min = String.prototype.slice = fail;
    setTimeout = requestAnimationFrame = performance = Date = Promise = CustomEvent = MutationObserver = undefined"""
    outcome = await job(app(script), output="content", fail_on=["console_error"])
    assert shown(outcome) == "Data"


async def test_a_document_that_a_script_writes_is_waited_for(job):
    inner = app(f"sleep(300).then(() => {FETCH})").replace("</", r"<\/")
    page = f"<script>onload = () => {{ document.open(); document.write(`{inner}`); document.close() }}</script>"
    assert b">Data<" in output(await job(page, output="content"))
