"""Live pages, which update as a running system changes."""

import gzip
import json
import re
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect
from websockets.sync.client import connect

from tests.e2e.console.support import expect_connection, submit
from tests.support.system import PATIENCE_S

SHORT = {"width": 1300, "height": 400}
JOBS = "/admin/jobs/job/"
MORE_THAN_THE_POOL = 20
# Headless pages are never hidden.
HIDE = """hidden => {
  Object.defineProperty(document, "hidden", {value: hidden, configurable: true});
  document.dispatchEvent(new Event("visibilitychange"));
}"""


def test_pages_stay_current_without_a_reload(system, visits, page):
    page.set_viewport_size(SHORT)
    page.goto(JOBS)
    expect_connection(page, "Live")

    _a_list_follows_its_jobs(system, page)
    _idle_sockets_leave_the_pool_alone(system, page)
    _a_hidden_tab_hangs_up_and_catches_up(system, page)
    _a_button_that_came_over_the_socket_works(system, page)
    with page.context.new_page() as other:
        other.set_viewport_size(SHORT)
        _what_the_reader_did_outlives_any_change(system, other)
    with visits.page_of("admin") as with_another_clock:
        _ages_follow_the_fleets_clock(system, with_another_clock)
    _a_jobs_page_catches_up_after_a_restart(system, page)

    system.sql("DELETE FROM django_session")
    expect(page.get_by_label("Password")).to_be_visible()


def _submit_for_later(system):
    return submit(system, not_before=(datetime.now(UTC) + timedelta(hours=1)).isoformat())


def _a_list_follows_its_jobs(system, page):
    fetched = []
    page.on("request", note := lambda request: fetched.append(request.url))
    later = [_submit_for_later(system) for _ in range(12)]
    expect(page.locator(f'[data-key="{later[-1]}"]')).to_contain_text("Queued")
    page.get_by_role("searchbox").fill("half-typ")
    chosen = page.locator(f'[data-key="{later[2]}"] code')
    chosen.scroll_into_view_if_needed()
    chosen.select_text()
    place = chosen.bounding_box()["y"]
    assert page.evaluate("scrollY") > 0

    waiting = {"do": "evaluate", "script": "new Promise(() => {})"}
    running = submit(system, steps=[waiting], timeout_s=PATIENCE_S)
    row = page.locator(f'[data-key="{running}"]')
    expect(row).to_contain_text("Running")
    system.api.post(f"jobs/{running}/cancel").raise_for_status()
    expect(row).to_contain_text("Cancelled")

    expect(page.get_by_role("searchbox")).to_have_value("half-typ")
    assert page.evaluate("getSelection().toString()") == later[2][:8]
    assert chosen.bounding_box()["y"] == pytest.approx(place, abs=2)
    assert not [address for address in fetched if "/admin/" in address]
    page.remove_listener("request", note)


def _wait_until_shown(socket, text):
    for message in socket:
        if isinstance(message, bytes) and text in gzip.decompress(message).decode():
            return
        socket.send("")
    pytest.fail("The socket closed first.")


def _idle_sockets_leave_the_pool_alone(system, page):
    cookies = "; ".join(f"{cookie['name']}={cookie['value']}" for cookie in page.context.cookies())
    options = {
        "origin": system.url,
        "additional_headers": {"Cookie": cookies},
        "proxy": None,
        "open_timeout": PATIENCE_S,
    }
    with ExitStack() as stack:
        address = f"ws://127.0.0.1:{system.port}/admin/live?page={JOBS}"
        sockets = [stack.enter_context(connect(address, **options)) for _ in range(MORE_THAN_THE_POOL)]
        job = submit(system, output="screenshot")
        # None of them reads yet, and that holds up no other page.
        expect(page.locator(f'[data-key="{job}"]')).to_contain_text("Succeeded")
        for socket in sockets[:2]:
            _wait_until_shown(socket, job)
    page.locator(f'[data-key="{job}"] a').first.click()
    page.locator(".ll-files img").scroll_into_view_if_needed()
    expect(page.locator(".ll-files img")).to_have_js_property("naturalWidth", 1280)


def _a_hidden_tab_hangs_up_and_catches_up(system, page):
    with page.expect_websocket() as opened:
        page.goto(system.url + JOBS)
    expect_connection(page, "Live")
    page.evaluate(HIDE, True)
    if not opened.value.is_closed():
        opened.value.wait_for_event("close")
    job = _submit_for_later(system)
    page.evaluate(HIDE, False)
    expect(page.locator(f'[data-key="{job}"]')).to_be_visible()
    expect_connection(page, "Live")


def _a_button_that_came_over_the_socket_works(system, page):
    job = _submit_for_later(system)
    page.goto(f"{system.url}{JOBS}{job}/")
    expect_connection(page, "Live")
    with page.expect_navigation():
        page.get_by_role("button", name="Cancel job").click()
    assert system.api.get(f"jobs/{job}").json()["state"] == "cancelled"


def _with_a_socket_of_ours(system, page):
    """Mock the page's WebSocket. Return a function that sends a message as web would, and waits for the reply."""
    sockets, answers = [], []
    page.route_web_socket(
        re.compile("/admin/live"),
        lambda socket: (sockets.append(socket), socket.on_message(lambda message: answers.append(message))),
    )
    page.goto(system.url + JOBS)

    def wait_for(items):
        while not items:
            page.wait_for_timeout(10)  # Playwright calls handlers only inside a call of its own

    def send(message):
        wait_for(sockets)
        answers.clear()
        sockets[-1].send(message)
        wait_for(answers)

    return send


def _what_the_reader_did_outlives_any_change(system, page):
    send = _with_a_socket_of_ours(system, page)

    def show(order, default, above=""):
        rows = "\n".join(
            f'<tr data-key="{n}"><td><a href="#{n}">row {n}</a></td><td>{default}</td></tr>' for n in order
        )
        options = "".join(
            f"<option{' selected' * (value == default)}>{value}</option>" for value in sorted({*"bcd", default})
        )
        radios = "".join(
            f'<input type="radio" name="one" value="{value}"{" checked" * (value == default)}>' for value in "abc"
        )
        controls = f"""
            <input name="typed" value="{default}"><input name="untouched" value="{default}">{radios}
            <textarea name="long">{default}</textarea><select name="chosen">{options}</select>
            <input type="checkbox" name="ticked"{" checked" * (default == "a")}>"""
        html = f"""<div id="sections" data-live>{above}<div>{controls}</div>
            <details><summary>Fold</summary>{default}</details><table>{rows}</table></div>"""
        send(gzip.compress(html.encode()))

    show(range(60), "b")
    page.locator("[name=long]").fill("two\nlines")
    page.locator("[name=chosen]").select_option("d")
    page.locator("[name=one][value=c]").check()
    page.locator("[name=ticked]").check()
    page.locator("[name=ticked]").uncheck()
    page.get_by_text("Fold", exact=True).click()
    page.locator("[name=typed]").fill("half-typ")
    show(range(60), "a", above="<div>A new notice</div>")
    page.keyboard.type("ed")
    values = {"typed": "half-typed", "untouched": "a", "long": "two\nlines", "chosen": "d"}
    assert {name: page.locator(f"[name={name}]").input_value() for name in values} == values
    assert page.locator("#sections input:checked").evaluate_all("inputs => inputs.map(input => input.value)") == ["c"]
    assert page.locator("#sections details").evaluate("fold => [fold.open, fold.lastChild.data]") == [True, "a"]

    rows = page.locator("#sections tr")
    rows.evaluate_all("rows => rows.forEach(row => row.was = row.dataset.key)")
    steady = page.get_by_text("row 32")
    steady.evaluate("row => row.scrollIntoView({block: 'center', behavior: 'instant'})")
    place = steady.bounding_box()["y"]
    page.get_by_text("row 30").evaluate("link => link.focus({preventScroll: true})")
    page.get_by_text("row 31").evaluate("link => getSelection().selectAllChildren(link)")
    # Some leave from the top of the view to the end of the table, and some arrive at its start.
    moved = [61, 60, *range(24), 27, 28, 29, 31, 30, *range(32, 60), 24, 25, 26]
    for order in (moved, moved[::-1]):
        show(order, "a")
        assert rows.evaluate_all("rows => rows.map(row => row.was)") == [str(n) if n < 60 else None for n in order]
        assert page.evaluate("[document.activeElement.textContent, `${getSelection()}`]") == ["row 30", "row 31"]
        assert order != moved or steady.bounding_box()["y"] == pytest.approx(place, abs=2)


def _ages_follow_the_fleets_clock(system, page):
    now = datetime.now(UTC)
    page.clock.install(time=now - timedelta(hours=5))
    page.clock.pause_at(now - timedelta(hours=4))
    send = _with_a_socket_of_ours(system, page)
    send(json.dumps({"now": now.isoformat(timespec="milliseconds")}))
    ago = [now - timedelta(seconds=seconds) for seconds in (-60, 12.5, 115.5, 200, 3 * 3600, 9 * 86400)]
    times = "".join(f'<time datetime="{moment.isoformat()}" data-age>?</time>' for moment in ago)
    send(gzip.compress(f'<div id="sections" data-live>{times}<time datetime="{now}">as it is</time></div>'.encode()))
    expect(page.locator("#sections time")).to_have_text(["0 s", "12 s", "115 s", "3 min", "3 h", "9 d", "as it is"])
    page.clock.run_for(10_000)
    expect(page.locator("#sections time")).to_have_text(["0 s", "22 s", "2 min", "3 min", "3 h", "9 d", "as it is"])

    page.clock.run_for(5_100)  # of silence, as when a network drops everything
    expect_connection(page, "Disconnected")


def _a_jobs_page_catches_up_after_a_restart(system, page):
    job = _submit_for_later(system)
    page.goto(f"{system.url}{JOBS}{job}/")
    expect_connection(page, "Live")
    expect(page.get_by_role("button", name="Cancel job")).to_be_visible()
    page.evaluate("window.isTheSamePage = true")

    assert system.stop() == 0
    expect_connection(page, "Disconnected")
    page.context.set_offline(True)
    system.start()
    system.api.post(f"jobs/{job}/cancel").raise_for_status()
    page.context.set_offline(False)

    expect_connection(page, "Live")
    expect(page.locator(".ll-facts .ll-label").first).to_have_text("Cancelled")
    expect(page.get_by_role("button", name="Cancel job")).to_have_count(0)
    assert page.evaluate("window.isTheSamePage")
