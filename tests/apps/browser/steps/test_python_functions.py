"""A class's Python function, run on a real page."""

import pytest

from apps.core.job_limits import JobLimits
from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import DeviceProfile
from tests.apps.browser.support import RED, cause, output, picture, result, script_reply
from tests.support.servers.sites import Reply


@pytest.fixture
def call(job):
    return lambda name, params=None, **fields: job(
        function=f"tests.support.functions:{name}", params=params or {}, **fields
    )


async def test_a_script_gets_a_page_saves_artifacts_and_may_close_its_context(call, site):
    outcome = await call("read", {"url": site.add("/", "<title>Orders</title>")}, output="content", session={})
    assert result(outcome) == {"title": "Orders"}
    assert [(capture.name, capture.content_type) for capture in outcome.captures[:2]] == [
        ("page.png", "image/png"),
        ("rows.csv", "text/csv"),
    ]
    assert b"Orders" in output(outcome)
    assert outcome.acted
    assert outcome.session is not None


async def test_its_context_is_really_closed(call, site, chromium, tmp_path):
    await call("read", {"url": site.add("/", "<p>")})
    outcome = await call("ignores_its_end", {"until": str(tmp_path / "end")}, timeout_s=3)
    (tmp_path / "end").touch()
    assert (outcome.left_running, await chromium.list_context_ids()) == (True, set())


@pytest.mark.parametrize(("value", "expected"), [(None, {}), ([1], {"value": [1]}), ({"a": 1}, {"a": 1})])
async def test_what_it_returns_is_the_result(call, value, expected):
    assert result(await call("echo", {"value": value})) == expected


async def test_it_reaches_only_what_the_route_allows(call, other_site):
    outcome = await call("read", {"url": other_site.add("/", "<p>")})
    assert cause(outcome) == ("application", "function_failed")
    assert [warning.code for warning in outcome.warnings] == ["denied"]
    assert other_site.connections == 0


async def test_a_secret_is_there_for_it_and_not_for_the_submitter(call):
    secrets = {"password": "tr0ub4dor-and-3"}
    assert result(await call("reveal", {"name": "password"}, secrets=secrets)) == {"password": "[secret]"}
    assert cause(await call("reveal", {"name": "pin"}, secrets=secrets)) == ("application", "unknown_secret")


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("raises", "function_failed", "KeyError at line"),
        ("exits", "function_failed", "SystemExit(3)"),
        ("wrong_arguments", "function_failed", "TypeError"),
        ("returns_a_date", "result_invalid", "date"),
        ("not_async", "function_missing", "async def"),
        ("absent", "function_missing", "AttributeError"),
    ],
)
async def test_a_fault_of_the_function_fails_its_own_job(call, name, code, words):
    outcome = await call(name)
    assert outcome.failure.code == code
    assert words in outcome.failure.message


@pytest.mark.parametrize(("at_once", "pages", "most"), [(2, 10, 3), (50, 4, 4)])
async def test_fan_out_keeps_the_order_and_the_limit_on_pages(call, site, at_once, pages, most):
    urls = [site.add(f"/{number}", f"<title>{number}</title>") for number in range(7)]
    found = result(await call("crawl", {"urls": urls, "at_once": at_once}, limits=JobLimits(pages=pages)))
    assert found["titles"] == list("0123456")
    assert 2 <= found["most"] <= most


async def test_a_sub_task_that_raises_fails_the_job(call, site):
    outcome = await call("crawl", {"urls": [site.add("/", "<p>"), "no address"], "at_once": 2})
    assert cause(outcome) == ("application", "function_failed")


@pytest.fixture
def call_on_two_sites(call, site):
    """Return a function like `call`, whose job may also reach `site` under the name localhost."""
    address = f"localhost:{site.server_port}"
    params = {"url": site.url(), "cross_site_url": f"http://{address}/other"}
    return lambda name, **fields: call(name, params, route=RouteRules(allow_private=(site.address, address)), **fields)


async def test_screenshots_have_the_profiles_scale_and_the_output_follows_the_function(call_on_two_sites, site):
    site.add("/", "<!doctype html><body style='margin:0;height:900px'><div style='width:50px;height:40px'>")
    site.add("/other", "<style>@media print and (prefers-color-scheme: dark) { html { background: red } }</style>Text")
    device = DeviceProfile(width=400, height=300, scale=2, color_scheme="dark")
    outcome = await call_on_two_sites("resizes_and_emulates", device=device, output="screenshot")
    sizes = [[800, 600], [800, 1800], [60, 40], [100, 80]]
    assert result(outcome) == {"viewport": {"width": 400, "height": 300}, "sizes": sizes}
    assert (picture(outcome).size, picture(outcome).getpixel((300, 150))) == ((400, 200), RED)


async def test_the_profile_and_the_media_type_apply_to_pages_popups_frames_and_workers(call_on_two_sites, site):
    site.add("/", f"<iframe src='http://localhost:{site.server_port}/other'></iframe>")
    site.add("/other", "<p>")
    site.add("/worker.js", script_reply(""))
    device = DeviceProfile("de-DE", "Asia/Tokyo", color_scheme="dark", user_agent="Agent/1", latitude=1.5, longitude=2)
    assert result(await call_on_two_sites("reads_the_profile", device=device, media="print")) == {
        "seen": [["Agent/1", "de-DE", -540]] * 6,
        "dark": [True] * 4,
        "print": [True] * 4,
        "latitudes": [1.5] * 3,
    }


async def test_routes_and_playwrights_own_requests_have_the_jobs_cookies_gate_and_block(call, site, other_site):
    site.add("/cookie", lambda visit: visit.headers["Cookie"])
    params = {"url": site.add("/", "<img src='/image'>"), "denied_url": other_site.url()}
    texts = ["mocked", "A=B", "denied", "mocked", "a=b", "failed", "b", "stored"]
    assert result(await call("routes_requests", params, block=["image"])) == {"texts": texts, "denied": True}
    assert (other_site.connections, site.visits_to("/image")) == (0, [])


async def test_it_downloads_uploads_prints_and_traces(call, site, folder):
    site.add("/file", Reply("a,b", headers={"Content-Disposition": "attachment"}))
    params = {"url": site.add("/", "<a href='/file'>File</a><input type='file'>"), "folder": str(folder)}
    assert result(await call("moves_files", params)) == {"uploads": ["a,b", "bytes"], "is_traced": True, "pdf": "%PDF"}


async def test_it_injects_scripts_answers_dialogs_and_has_one_context(call, site):
    found = result(await call("scripts_the_page", {"url": site.add("/", "<p>")}))
    assert found["values"] == [42, 5000, False, "typed", 40]
    assert "cannot open another" in found["error"]
