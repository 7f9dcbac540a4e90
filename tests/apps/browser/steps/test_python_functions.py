"""A class's Python function, run on a real page."""

import pytest

from apps.jobspec.attempt import JobLimits
from tests.apps.browser.support import cause, output, result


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
