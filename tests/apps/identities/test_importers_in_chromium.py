"""Tests that the importers keep exactly the cookies that a real Chromium accepts."""

import json

import pytest
from playwright.async_api import Error

from apps.identities.importers import parse_session
from tests.support.factories.sessions import FORMATS, PLAIN, UNUSABLE
from tests.support.gates import gate_for


@pytest.mark.parametrize("saved", FORMATS)
async def test_a_site_gets_the_same_cookies_from_every_format(playwright_browser, site, saved):
    site.add("/", "")
    site.add("/account", "")
    state = parse_session(saved().encode()).state
    async with (
        gate_for(site.address) as gate,
        await playwright_browser.new_context(storage_state=state, proxy={"server": gate.proxy_url}) as context,
    ):
        page = await context.new_page()

        async def sent_to(host, path):
            await page.goto(f"http://{host}:{site.server_port}{path}")
            return set(site.visits_to(path)[-1].headers["Cookie"].encode("latin-1").decode().split("; "))

        everywhere = {"sid=a=b/c+d%20", 'wide="x y"', "visit=café", "empty="}
        assert await sent_to("shop.localhost", "/account") == everywhere | {"deep=1"}
        assert await sent_to("shop.localhost", "/") == everywhere
        assert "sid=" not in await page.evaluate("document.cookie")
        assert await sent_to("eu.shop.localhost", "/") == {'wide="x y"'}


async def test_chromium_holds_none_of_the_cookies_that_are_reported(playwright_browser):
    async with await playwright_browser.new_context() as context:
        for change, _ in UNUSABLE:
            try:
                await context.add_cookies([PLAIN | change])
            except Error:
                continue
            assert (PLAIN | change)["domain"] not in [cookie["domain"] for cookie in await context.cookies()], change


async def test_chromium_holds_every_cookie_that_is_kept(playwright_browser):
    changes = [
        {"name": ""},
        {"name": " a b ", "value": ' "é, ☃"\\ '},
        {"name": "x", "value": "x" * 4095},
        {"path": "/" + "é" * 170},
        {"expires": 2**63},
        {"domain": "::1"},
        {"domain": ".127.0.0.1"},
        {"domain": ".faß.test."},
        {"domain": "github.io"},
        {"name": "__Host-Http-n", "secure": True, "httpOnly": True},
        {"sameSite": "no_restriction", "secure": True, "partitionKey": {"topLevelSite": "https://example.org"}},
        *({"name": f"c{number}", "domain": "full.test"} for number in range(180)),
    ]
    session = parse_session(json.dumps([PLAIN | change for change in changes]).encode())
    async with await playwright_browser.new_context(storage_state=session.state) as context:
        held = await context.cookies()
    assert (session.dropped, len(held)) == ([], len(changes))
