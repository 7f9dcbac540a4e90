"""A job whose host runs out of something fails as `infrastructure`, and never gives an incomplete capture."""

import contextlib
import os
import resource
import subprocess
import sys

import psutil
import pytest

from apps.browser.chromium import service_crashes
from apps.browser.chromium.launch import Chromium
from apps.browser.execution.attempt import run_attempt
from apps.browser.execution.context_pool import ContextPool
from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from apps.egress.route_rules import RouteRules
from tests.apps.browser.execution.job_process import job_process
from tests.apps.browser.support import (
    RED,
    build_lease,
    build_spec,
    cause,
    evaluate,
    eventually,
    image_reply,
    never,
    run_spec,
    warned,
)
from tests.faults import disk
from tests.support.machine import cgroups
from tests.support.machine.rlimits import leave_descriptors
from tests.support.servers.proxies import HttpProxy, SocksProxy
from tests.support.servers.sites import Reply
from tests.support.waiting import until

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="Only Linux lets a test lower another process's limits")

OUT_OF_SOCKETS = ("infrastructure", "out_of_sockets")
MB = 2**20
# Each script ends when its request has succeeded or failed, so the job would otherwise be a success.
REQUESTS = {
    "image": "add('img', {src: url})",
    "stylesheet": "add('link', {rel: 'stylesheet', href: url})",
    "frame": "add('iframe', {src: url})",
    "fetch": "fetch(url, {mode: 'no-cors'}).then(done, done)",
    "websocket": "new WebSocket(url.replace('http', 'ws')).onclose = done",
    "popup": "const popup = open(url); setInterval(() => { try { popup.origin } catch { done() } }, 20)",
}


def requesting(kind, url):
    return evaluate(
        f"""new Promise(resolve => {{
          const url = {url!r}, done = () => resolve(true);
          const add = (tag, fields) =>
            document.body.append(Object.assign(document.createElement(tag), {{onload: done, onerror: done}}, fields));
          {REQUESTS[kind]}
        }})"""
    )


def page_after(action):
    """Return a page whose server runs `action` before it responds."""

    def answer(_):
        action()
        return "<p>Here"

    return answer


def order_across(site, other_site, action, steps, proxy=""):
    route = RouteRules(allow_private=(site.address, other_site.address), proxy=proxy)
    return build_spec(site, url=site.add("/", page_after(action)), steps=steps, route=route, output="screenshot")


@pytest.fixture(scope="module")
def shared_worker(chromium_path):
    with job_process(chromium_path) as worker:
        yield worker


@pytest.fixture
def worker(shared_worker):
    limits = resource.prlimit(shared_worker.pid, resource.RLIMIT_NOFILE)
    yield shared_worker
    resource.prlimit(shared_worker.pid, resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("kind", REQUESTS)
@pytest.mark.parametrize("free", [pytest.param(0, id="accept"), pytest.param(1, id="connect")])
def test_the_gate_has_no_descriptor_for_a_request(worker, site, other_site, kind, free):
    steps = [requesting(kind, other_site.add("/", image_reply(RED)))]

    outcome = worker.run(order_across(site, other_site, lambda: leave_descriptors(worker.pid, free), steps))

    assert cause(outcome) == OUT_OF_SOCKETS
    assert "EMFILE" in outcome.failure.message


def test_the_gate_has_no_descriptor_for_a_download(worker, site, other_site):
    steps = [{"do": "download", "url": other_site.add("/report.csv", Reply("a,b", content_type="text/csv"))}]

    outcome = worker.run(order_across(site, other_site, lambda: leave_descriptors(worker.pid, 1), steps))

    assert cause(outcome) == OUT_OF_SOCKETS


@pytest.mark.parametrize("make_proxy", [HttpProxy, SocksProxy])
def test_the_gate_has_no_descriptor_for_the_routes_proxy(worker, site, other_site, make_proxy):
    steps = [requesting("image", other_site.add("/", image_reply(RED)))]
    with make_proxy() as proxy:
        spec = order_across(site, other_site, lambda: leave_descriptors(worker.pid, 1), steps, proxy.url())
        outcome = worker.run(spec)

    assert cause(outcome) == OUT_OF_SOCKETS


def test_a_function_that_meets_the_limit_has_not_failed_by_itself(worker, site):
    url = site.add("/", page_after(lambda: leave_descriptors(worker.pid, 0)))

    outcome = worker.run(build_spec(site, function=f"{__package__}.job_process:open_a_file", params={"url": url}))

    assert cause(outcome) == OUT_OF_SOCKETS
    assert outcome.acted


def process_of(chromium, flag):
    def find():
        for child in psutil.Process(chromium.processes[-1].pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if flag in " ".join(child.cmdline()):
                    return child
        return None

    return until(find)


def kill(process):
    processes.kill([ProcessRef.of(process.pid)])


@pytest.fixture
async def own_chromium(chromium_path, folder):
    """A browser for a test that leaves it damaged."""
    launched = await Chromium.launch(chromium_path, folder / "group")
    yield launched
    await launched.close()


async def test_the_network_service_has_no_descriptor_for_an_image(own_chromium, site, other_site):
    def exhaust():
        service = process_of(own_chromium, "NetworkService")
        script = f"import resource; resource.prlimit({service.pid}, resource.RLIMIT_NOFILE, (3, 3))"
        if os.geteuid():
            subprocess.run([sys.executable, "-c", script], check=True)
        else:  # without CAP_SYS_RESOURCE, only the browser's own user may do it
            become = f"import os, resource; os.setgid({service.gids().real}); os.setuid({service.uids().real})"
            subprocess.run([sys.executable, "-c", f"{become}; {script}"], check=True)

    steps = [requesting("image", other_site.add("/", image_reply(RED)))]
    outcome = await run_spec(own_chromium, order_across(site, other_site, exhaust, steps))

    assert cause(outcome) == OUT_OF_SOCKETS
    assert "ERR_" in outcome.failure.message


@pytest.mark.parametrize(
    ("count", "options", "padding"), [(3000, "{}", 0), (400, "{keepalive: true}", 0), (30, "{keepalive: true}", 50_000)]
)
async def test_a_page_that_reaches_chromiums_limit_on_requests_is_no_host_fault(job, site, count, options, padding):
    site.add("/never", never)
    fetches = f"Array.from({{length: {count}}}, (_, n) => fetch(`/never?${{n}}` + 'x'.repeat({padding}), {options}))"

    outcome = await job("<p>", steps=[evaluate(f"Promise.race({fetches}).catch(() => 'refused')")], output="content")

    assert outcome.failure is None
    assert warned(outcome, "resource_failed")


async def test_the_network_service_crashes_while_an_image_loads(job, chromium, site):
    site.add("/image", lambda _: kill(process_of(chromium, "NetworkService")))
    cookie = Reply("<img src=/image>", headers={"Set-Cookie": "session=1"})

    outcome = await job(cookie, output="screenshot", session={})

    assert cause(outcome) == ("infrastructure", "browser_service_crashed")
    assert (outcome.session, outcome.session_uncertain) == (None, True)
    assert (await job("<p>", output="screenshot")).failure is None


async def test_a_crash_of_the_network_service_fails_the_loading_page_but_not_the_next_job(job, chromium, site):
    spec, pool = (
        build_spec(site, url=site.add("/next", "<p>Here"), output="content"),
        ContextPool(chromium, lambda: None),
    )
    pool.prepare_for(spec)
    await eventually(lambda: any(context.pages for context in chromium.browser.contexts))

    crashed = await job(lambda _: kill(process_of(chromium, "NetworkService")), output="content")
    following = await run_attempt(chromium, spec, build_lease(), pool)

    assert cause(crashed) == ("infrastructure", "browser_service_crashed")
    assert following.failure is None


async def test_the_gpu_process_crashes(job, chromium, monkeypatch):
    monkeypatch.setattr(service_crashes, "GPU_STARTUP_S", 0)
    monkeypatch.setattr(service_crashes, "LIST_INTERVAL_S", 0)

    outcome = await job(page_after(lambda: kill(process_of(chromium, "--type=gpu-process"))), output="screenshot")

    assert cause(outcome) == ("infrastructure", "browser_service_crashed")
    assert "GPU process" in outcome.failure.message


@pytest.mark.parametrize(
    "page",
    [
        pytest.param("<iframe src='http://localhost:{port}/frame'></iframe>", id="renderer"),
        pytest.param(
            "<script>started = new Promise(go => new Worker('data:,postMessage(1)').onmessage = () => go(1))</script>",
            id="thread",
        ),
    ],
)
def test_pids_max_keeps_a_part_of_the_page_from_starting(chromium_path, site, page):
    site.add("/frame", "<p>Frame")
    route = RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))
    with cgroups.pids_limited_or_skip(5000) as cgroup, job_process(chromium_path, cgroup) as worker:

        def answer(_):
            cgroup.set_pids_max(1)
            return page.replace("{port}", str(site.server_port))

        spec = build_spec(
            site,
            url=site.add("/", answer),
            steps=[evaluate("window.started ?? null")],
            route=route,
            output="screenshot",
        )
        outcome = worker.run(spec)
        cgroup.set_pids_max(5000)

    # The browser's own process may be the one that needs a thread, and then it exits.
    assert cause(outcome) in [("infrastructure", "out_of_processes"), ("infrastructure", "browser_lost")]


async def test_a_download_fills_the_disk(chromium_path, site):
    url = site.add("/archive.zip", Reply(bytes(60 * MB), content_type="application/zip"))
    try:
        with disk.small_disk(40 * MB) as folder:
            chromium = await Chromium.launch(chromium_path, folder / "group")
            try:
                spec = build_spec(site, url=site.add("/", "<p>"), steps=[{"do": "download", "url": url}])
                outcome = await run_spec(chromium, spec)
            finally:
                await chromium.close()
    except disk.CannotMount as error:
        pytest.skip(str(error))

    assert cause(outcome) == ("infrastructure", "disk_full")
