"""Static files stay in a warm context's cache, and nothing else is served from it."""

import itertools

import pytest

from apps.jobspec.attempt import HtmlBundle
from tests.apps.browser.support import BLUE, RED, image_reply, output, picture, png
from tests.support.servers.sites import Reply

FOR_A_DAY = {"Cache-Control": "max-age=86400"}
CACHEABLE = [
    FOR_A_DAY,
    {"Last-Modified": "Mon, 01 Jan 2001 00:00:00 GMT"},
    {"Cache-Control": "max-age=0, stale-while-revalidate=600"},
]


def counting(template, headers):
    """Return a page whose `{}` is the number of times that it has been requested."""
    numbers = itertools.count(1)
    return lambda _: Reply(template.replace("{}", str(next(numbers))), headers=headers)


@pytest.mark.parametrize("headers", CACHEABLE, ids=str)
async def test_documents_and_data_are_fetched_again_and_static_files_are_not(warm_job, site, headers):
    site.add(
        "/app.js",
        Reply(
            "fetch('/data?a=*').then(r => r.text()).then(text => document.body.append(text))",
            content_type="text/javascript",
            headers=FOR_A_DAY,
        ),
    )
    site.add("/data", counting("data {}", headers))
    site.add("/frame", counting("frame {}", headers))
    url = site.add("/", counting("<body>page {}<iframe src=/frame></iframe><script src=/app.js></script>", headers))
    for number in (1, 2, 3):
        outcome = await warm_job(url=url, output="content")
        assert outcome.is_warm == (number > 1)
        assert all(f"{name} {number}".encode() in output(outcome) for name in ("page", "data"))
    assert [len(site.visits_to(path)) for path in ("/frame", "/app.js")] == [3, 1]


async def test_a_permanent_redirect_is_requested_again(warm_job, site):
    for name in ("first", "second"):
        url = site.add("/", Reply(status=301, headers={"Location": site.add(f"/{name}", f"<p>{name}")}))
        assert name.encode() in output(await warm_job(url=url, output="content"))


async def test_another_origin_s_data_is_fetched_again_without_a_preflight(warm_job, site):
    site.add("/data", counting("data {}", FOR_A_DAY | {"Access-Control-Allow-Origin": "*"}))
    script = f"fetch('http://localhost:{site.server_port}/data').then(r => r.text()).then(t => document.body.append(t))"
    for number in (1, 2):
        outcome = await warm_job(f"<body><script>{script}</script>", output="content")
        assert (outcome.is_warm, f"data {number}".encode() in output(outcome)) == (number > 1, True)


async def test_a_private_image_is_fetched_again(warm_job, site):
    for colour in (RED, BLUE):
        reply = image_reply(colour)
        reply.headers["Cache-Control"] = "private, max-age=86400"
        site.add("/avatar.png", reply)
        outcome = await warm_job("<img src=/avatar.png width=100>", output="screenshot")
        assert (outcome.is_warm, picture(outcome).getpixel((50, 50))) == (colour == BLUE, colour)


async def test_a_prefetched_page_is_fetched_again(warm_job, site):
    url = site.add("/next", counting("next {}", {"Cache-Control": "no-cache"}))
    page = "<link rel=prefetch href=/next onload='window.done = true'>"
    output(await warm_job(page, wait_for={"script": "window.done"}, output="content"))
    assert b"next 2" in output(await warm_job(url=url, output="content"))


async def test_a_submitted_asset_is_never_served_to_another_job(warm_job):
    html = b"<link rel=stylesheet href=style.css><img src=logo.png width=100><script src=app.js></script>"
    for colour in (RED, BLUE):
        css, script = f"html {{ background: rgb{colour} }}", f"document.title = '{colour}'"
        bundle = HtmlBundle(html, {"logo.png": png(colour), "style.css": css.encode(), "app.js": script.encode()})
        outcome = await warm_job(
            bundle=bundle, output="screenshot", wait_for={"script": f"document.title == '{colour}'"}
        )
        assert {picture(outcome).getpixel(point) for point in ((50, 50), (500, 500))} == {colour}
    without = await warm_job(bundle=HtmlBundle(b"<img src=logo.png>"), output="screenshot")
    assert (outcome.is_warm, without.is_warm, without.failure.code) == (True, True, "asset_missing")


async def test_a_file_that_varies_by_cookie_is_not_served_to_a_job_with_other_cookies(warm_job, site):
    headers = FOR_A_DAY | {"Vary": "Accept-Encoding, Cookie"}
    script = "document.body.append('cookie: {}')"
    site.add("/user.js", lambda visit: Reply(script.format(visit.headers["Cookie"]), 200, "text/javascript", headers))
    for user in ("ada", "bob"):
        page = Reply("<body><script src=/user.js></script>", headers={"Set-Cookie": f"user={user}"})
        outcome = await warm_job(page, output="content")
        assert (outcome.is_warm, f"cookie: user={user}".encode() in output(outcome)) == (user == "bob", True)


async def test_a_file_that_varies_by_referrer_is_not_served_to_another_page(warm_job, site):
    headers, script = FOR_A_DAY | {"Vary": "Referer"}, "document.body.append('for {}')"
    site.add("/app.js", lambda visit: Reply(script.format(visit.headers["Referer"]), 200, "text/javascript", headers))
    for path in ("/first", "/second"):
        outcome = await warm_job(url=(url := site.add(path, "<body><script src=/app.js></script>")), output="content")
        assert (outcome.is_warm, f"for {url}".encode() in output(outcome)) == (path == "/second", True)


async def test_block_applies_to_cached_files(warm_job, site):
    site.add("/app.js", Reply("document.body.bgColor = 'red'", content_type="text/javascript", headers=FOR_A_DAY))
    site.add("/app.css", Reply("html { background: red }", content_type="text/css", headers=FOR_A_DAY))
    site.add("/logo.png", Reply(png(RED), content_type="image/png", headers=FOR_A_DAY))
    page = "<link rel=stylesheet href=/app.css><img src=/logo.png width=100><script src=/app.js></script>"
    for _ in range(2):
        assert picture(await warm_job(page, output="screenshot")).getpixel((50, 50)) == RED
    outcome = await warm_job(page, output="screenshot", block=["script", "stylesheet", "image"])
    assert outcome.is_warm
    assert {picture(outcome).getpixel(point) for point in ((50, 50), (500, 500))} == {(255, 255, 255)}


async def test_a_file_that_failed_is_requested_again(warm_job, site):
    for reply in (Reply("Not deployed yet", 404, headers=FOR_A_DAY), image_reply(BLUE)):
        site.add("/logo.png", reply)
        outcome = await warm_job("<img src=/logo.png width=100>", output="screenshot")
    assert (outcome.is_warm, outcome.warnings, picture(outcome).getpixel((50, 50))) == (True, [], BLUE)


async def test_a_document_is_fetched_although_an_earlier_job_loaded_its_url_as_an_image(warm_job, site):
    svg = "<svg xmlns='http://www.w3.org/2000/svg'><text>chart {}</text></svg>"
    url = site.add("/chart.svg", Reply(svg.format(1), content_type="image/svg+xml", headers=FOR_A_DAY))
    output(await warm_job("<img src=/chart.svg>", output="content"))
    site.add("/chart.svg", Reply(svg.format(2), content_type="image/svg+xml", headers=FOR_A_DAY))
    outcome = await warm_job(url=f"{url}#top", output="content")
    assert (outcome.is_warm, b"chart 2" in output(outcome)) == (True, True)


@pytest.mark.parametrize("headers", [FOR_A_DAY | {"Pragma": "no-cache"}, {"Expires": "-1"}], ids=str)
async def test_an_icon_or_data_that_has_expired_does_not_empty_the_cache(warm_job, site, headers):
    site.add("/icon.png", Reply(png(RED), content_type="image/png", headers=FOR_A_DAY))
    site.add("/data", counting("data {}", headers | {"Access-Control-Allow-Origin": "*"}))
    script = f"fetch('http://localhost:{site.server_port}/data').then(r => r.text()).then(t => document.body.append(t))"
    site.add("/app.js", Reply(script, content_type="text/javascript", headers=FOR_A_DAY))
    for number in (1, 2):
        outcome = await warm_job("<link rel=icon href=/icon.png><body><script src=/app.js></script>", output="content")
        assert f"data {number}".encode() in output(outcome)
    assert len(site.visits_to("/app.js")) == 1
