"""Which jobs share a context, and when it is closed."""

import asyncio

import pytest

from apps.browser.execution import job_context
from apps.core.failures import ErrorKind, Failure
from apps.jobspec.attempt import ContextReuse, DeviceProfile, ReuseLimits
from tests.apps.browser.support import build_lease, click, evaluate, eventually, output, result

AUTH = {"username": "ada", "password": "one"}
USUAL = {"output": "content", "headers": {"X-Team": "a"}, "auth": AUTH}


def limited(**limits):
    return {"reuse": ContextReuse((1,), ReuseLimits(**limits)), "output": "content"}


async def test_a_context_serves_only_jobs_with_the_same_owner_profile_and_credentials(warm_job, site):
    assert not (await warm_job("<p>Page", **USUAL)).is_warm
    for difference in (
        {"reuse": None},
        {"reuse": ContextReuse((2,))},
        {"device": DeviceProfile(locale="de-DE")},
        {"headers": {"X-Team": "b"}},
        {"auth": AUTH | {"password": "two"}},
        {"auth": None},
        {"url": site.url().replace("//", "//bob:three@")},
    ):
        outcome = await warm_job(**USUAL | {"url": site.url()} | difference)
        assert (outcome.failure, outcome.is_warm) == (None, False), difference
    for same in ({"steps": [evaluate("1")]}, {"diagnostics": ["console"]}, {"output": "pdf"}):
        outcome = await warm_job("<p>Page", **USUAL | same)
        assert (outcome.failure, outcome.is_warm) == (None, True), same


async def test_a_context_is_closed_after_max_jobs(warm_job):
    assert [(await warm_job("<p>Page", **limited(max_jobs=2))).is_warm for _ in range(4)] == [False, True] * 2


async def test_an_idle_context_is_closed_at_its_maximum_age(warm_job, pool, chromium):
    output(await warm_job("<p>Page", **limited(max_age_s=600)))
    pool.clear_unless_allowed()
    (idle,) = pool.warm._idle
    idle.job_context.opened_at -= 601
    pool.clear_unless_allowed()
    await eventually(lambda: not chromium.gates)


async def test_a_context_that_holds_too_much_memory_is_not_reused(warm_job):
    assert [(await warm_job("<p>Page", **limited(max_memory_mb=0))).is_warm for _ in range(2)] == [False, False]


async def test_idle_contexts_are_closed_when_the_host_is_short_of_memory(warm_job, pool, chromium, monkeypatch):
    output(await warm_job("<p>Page", output="content"))
    assert len(pool.warm) == 1
    monkeypatch.setattr(pool, "_is_allowed", lambda: False)
    pool.clear_unless_allowed()
    await eventually(lambda: not chromium.gates)


@pytest.mark.parametrize(
    "fields",
    [{"steps": [evaluate("throw new Error")]}, {"steps": [click("#missing", timeout_s=0.2)]}],
    ids=["failure", "timeout"],
)
async def test_a_context_is_closed_after_a_failure(warm_job, chromium, fields):
    output(await warm_job("<p>Page", output="content"))
    outcome = await warm_job("<p>Page", **fields)
    assert (outcome.is_warm, outcome.failure is None, await chromium.list_context_ids()) == (True, False, set())


async def test_a_page_that_cannot_be_cleaned_costs_the_next_job_only_its_warm_start(warm_job, pool, monkeypatch):
    monkeypatch.setattr(job_context, "CLEAN_S", 0.5)
    clean = job_context.ContextCleaner.clean

    async def hang_and_clean(cleaner, **options):
        cleaner._page.session.post("Runtime.evaluate", {"expression": "for (;;);"})
        return await clean(cleaner, **options)

    monkeypatch.setattr(job_context.ContextCleaner, "clean", hang_and_clean)
    output(await warm_job("<p>Page", output="content"))
    outcome = await warm_job("<p>Page", output="content")
    assert (outcome.failure, outcome.is_warm) == (None, False)


async def test_between_jobs_nothing_runs_and_the_gate_is_closed(warm_job, pool, site):
    page = "<script>onpagehide = () => navigator.sendBeacon('/left'); setInterval(() => fetch('/tick'), 5)</script>"
    result(await warm_job(page, wait_until="load", output="content"))
    (idle,) = pool.warm._idle
    context = await idle.job_context.wait_until_open()
    assert [target.page.main_frame.url for target in context.targets.values()] == ["about:blank"]
    response = await context.pages[0].session.send("Page.navigate", {"url": site.url("/between")})
    assert response["errorText"]
    assert not site.visits_to("/left") + site.visits_to("/between")


@pytest.mark.parametrize("how", ["lease", "task"])
async def test_a_job_can_be_stopped_while_it_waits_for_cleaning(warm_job, pool, chromium, monkeypatch, how):
    monkeypatch.setattr(job_context, "CLEAN_S", 3600)
    monkeypatch.setattr(job_context.ContextCleaner, "clean", lambda *_, **__: asyncio.Event().wait())
    output(await warm_job("<p>Page", output="content"))
    lease, reason = build_lease(), Failure(ErrorKind.INFRASTRUCTURE, "stopped", "The job was stopped.")
    waiting = asyncio.create_task(warm_job("<p>Page", lease=lease, output="content"))
    await eventually(lambda: not pool.warm)
    if how == "lease":
        lease.stop(reason)
        assert (await waiting).failure == reason
    else:
        waiting.cancel()
    await eventually(lambda: not chromium.gates)
