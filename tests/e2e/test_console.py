"""The console of a running system, in a real browser."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import pytest
from playwright.sync_api import expect, sync_playwright
from websockets.sync.client import connect

from tests.support.system import PATIENCE_S, System

PASSWORD = "a long and rare password"
MORE_THAN_THE_POOL = 20


def test_pages_stay_current_without_a_reload(chromium_path):
    with System(env={"LOADLINE_ADMIN_PASSWORD": PASSWORD}) as system, ThreadPoolExecutor(1) as thread:
        # In a thread of its own, because Playwright's event loop would break the ORM in this one.
        thread.submit(_in_a_browser, system, chromium_path).result()


def _in_a_browser(system, chromium_path):
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium_path).new_page(
            viewport={"width": 1300, "height": 400}
        )
        page.set_default_timeout(PATIENCE_S * 1000)
        addresses, faults = [], []
        page.on("request", lambda request: addresses.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        # Without the slow refresh, so that only the socket can explain a change.
        page.add_init_script("window.setInterval = () => 0")

        page.goto(system.url)
        page.get_by_label("Username").fill("admin")
        page.get_by_label("Password").fill(PASSWORD)
        page.keyboard.press("Enter")
        page.get_by_role("link", name="All jobs").click()
        expect(page.get_by_role("status")).to_have_text("Live")

        _a_list_follows_its_jobs(system, page)
        _idle_sockets_leave_the_pool_alone(system, page)
        _a_jobs_page_catches_up_after_a_restart(system, page)

        system.sql("DELETE FROM django_session")
        expect(page.get_by_label("Password")).to_be_visible()

        assert not faults
        assert all(address.startswith(f"{system.url}/") for address in addresses)


def _submit(system, **job):
    return system.api.post("jobs", json={"html": "<h1>Hello</h1>", **job}).raise_for_status().json()["id"]


def _a_list_follows_its_jobs(system, page):
    later = [_submit(system, not_before=_in_an_hour()) for _ in range(12)]
    expect(page.locator(f'[data-key="{later[-1]}"]')).to_contain_text("Queued")
    page.get_by_role("searchbox").fill("half-typ")
    chosen = page.locator(f'[data-key="{later[2]}"] code')
    chosen.scroll_into_view_if_needed()
    chosen.select_text()
    place = chosen.bounding_box()["y"]
    assert page.evaluate("scrollY") > 0

    waiting = {"do": "evaluate", "script": "new Promise(() => {})"}
    running = _submit(system, steps=[waiting], timeout_s=PATIENCE_S)
    row = page.locator(f'[data-key="{running}"]')
    expect(row).to_contain_text("Running")
    system.api.post(f"jobs/{running}/cancel").raise_for_status()
    expect(row).to_contain_text("Cancelled")

    expect(page.get_by_role("searchbox")).to_have_value("half-typ")
    assert page.evaluate("getSelection().toString()") == later[2][:8]
    assert chosen.bounding_box()["y"] == pytest.approx(place, abs=2)


def _in_an_hour():
    return (datetime.now(UTC) + timedelta(hours=1)).isoformat()


def _idle_sockets_leave_the_pool_alone(system, page):
    cookies = "; ".join(f"{it['name']}={it['value']}" for it in page.context.cookies())
    options = {
        "origin": system.url,
        "additional_headers": {"Cookie": cookies},
        "proxy": None,
        "open_timeout": PATIENCE_S,
    }
    with ExitStack() as stack:
        address = f"ws://127.0.0.1:{system.port}/admin/live"
        sockets = [stack.enter_context(connect(address, **options)) for _ in range(MORE_THAN_THE_POOL)]
        job = _submit(system, output="screenshot")
        for socket in sockets:
            assert any(job in message for message in socket)
        expect(page.locator(f'[data-key="{job}"]')).to_contain_text("Succeeded")
    page.locator(f'[data-key="{job}"] a').first.click()
    page.locator(".ll-files img").scroll_into_view_if_needed()
    expect(page.locator(".ll-files img")).to_have_js_property("naturalWidth", 1280)


def _a_jobs_page_catches_up_after_a_restart(system, page):
    job = _submit(system, not_before=_in_an_hour())
    page.goto(f"{system.url}/admin/jobs/job/{job}/")
    expect(page.get_by_role("status")).to_have_text("Live")
    expect(page.get_by_role("button", name="Cancel job")).to_be_visible()
    page.evaluate("window.isTheSamePage = true")

    assert system.stop() == 0
    expect(page.get_by_role("status")).to_contain_text("Disconnected")
    page.context.set_offline(True)
    system.start()
    system.api.post(f"jobs/{job}/cancel").raise_for_status()
    page.context.set_offline(False)

    expect(page.get_by_role("status")).to_have_text("Live")
    expect(page.locator(".ll-facts .ll-label")).to_have_text("Cancelled")
    expect(page.get_by_role("button", name="Cancel job")).to_have_count(0)
    assert page.evaluate("window.isTheSamePage")
