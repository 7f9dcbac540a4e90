"""Pages that take memory beyond the JavaScript heap, and renderers that are killed."""

import asyncio
import contextlib
import dataclasses
from functools import partial

import psutil
import pytest

from apps.browser.chromium import memory_watchdog, renderer_crashes
from apps.core.units import MB
from tests.apps.browser.support import BLOBS, BUFFERS, cause, evaluate, eventually, hoarder, never, result

WASM = "new Uint8Array((kept[n] = new WebAssembly.Memory({initial: 1600})).buffer).set(block)"
TEXTURES = """const gl = globalThis.gl ??= document.createElement("canvas").getContext("webgl");
gl.bindTexture(gl.TEXTURE_2D, kept[n] = gl.createTexture());
gl.texImage2D(gl.TEXTURE_2D, 0, gl.RGBA, 5000, 5000, 0, gl.RGBA, gl.UNSIGNED_BYTE, block); gl.getError()"""
UNTIL_DONE = {"wait_for": {"script": "done"}, "output": "screenshot"}
CRASHED = ("application", "page_crashed")
KILLED = ("infrastructure", "renderer_killed")
POLLING = "async () => await (await fetch('/poll')).text() == 'yes'"


@pytest.fixture
def low_limits(monkeypatch):
    """Halve the limits, so that the tests need half the memory."""
    monkeypatch.setattr(memory_watchdog, "MAX_RENDERER_BYTES", 900 * MB)
    monkeypatch.setattr(memory_watchdog, "MAX_SHARED_BYTES", 800 * MB)
    monkeypatch.setattr(memory_watchdog, "SHARED_BYTES_PER_JOB", 0)


@contextlib.asynccontextmanager
async def neighbour(job, site):
    """Run another job for the whole block, and assert that it succeeds."""
    site.add("/poll", "no")
    url = site.add("/neighbour", "here")
    running = asyncio.create_task(job(url=url, wait_for={"script": POLLING}, steps=[evaluate("1")]))
    await eventually(lambda: site.visits_to("/poll"))
    yield
    site.add("/poll", "yes")
    assert result(await running) == {"value": 1}


def renderers(chromium):
    family = psutil.Process(chromium.processes[-1].pid).children(recursive=True)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            if "--type=renderer" in " ".join(process.cmdline()):
                yield process


async def test_a_renderer_killed_from_outside_is_not_the_pages_fault(job, site, chromium):
    site.add("/held", never)
    running = asyncio.create_task(job("<script>fetch('/held')</script>", wait_for="#never", output="screenshot"))
    await eventually(lambda: site.visits_to("/held"))
    large = site.add("/large", hoarder(BUFFERS, rounds=6))  # its renderer ends too, but as it should
    steps = [{"do": "wait_for", "script": "kept.length == 6"}, {"do": "wait_for", "ms": 300}]
    assert result(await job(url=large, steps=steps)) == {}
    for renderer in renderers(chromium):
        with contextlib.suppress(psutil.NoSuchProcess):
            renderer.kill()
    assert cause(await running) == KILLED


@pytest.mark.usefixtures("low_limits")
@pytest.mark.parametrize("taking", [BUFFERS, WASM, BLOBS, TEXTURES], ids=["buffers", "wasm", "blobs", "textures"])
async def test_a_page_that_hoards_memory_crashes_alone(job, site, taking):
    async with neighbour(job, site):
        assert cause(await job(hoarder(taking, rounds=15), **UNTIL_DONE)) == CRASHED


def lose_margin(monkeypatch, lack):
    host = memory_watchdog.read_resources()
    short = dataclasses.replace(host, memory_bytes=100_000 * MB, memory_available_bytes=10_000 * MB - lack)
    monkeypatch.setattr(memory_watchdog, "read_resources", lambda: short)


async def test_a_large_page_that_has_stopped_growing_may_run_again(job, site, monkeypatch):
    full = "if (n == 5) setTimeout(() => fetch('/full'), 3000)"
    running = asyncio.create_task(job(hoarder(f"{BUFFERS}; {full}", rounds=6), **UNTIL_DONE))
    await eventually(lambda: site.visits_to("/full"))
    lose_margin(monkeypatch, MB)
    assert cause(await running) == KILLED


@pytest.mark.parametrize(("lack", "expected"), [(MB, CRASHED), (3000 * MB, KILLED)])
async def test_a_growing_page_is_at_fault_if_it_took_the_margin(job, site, monkeypatch, lack, expected):
    async with neighbour(job, site):
        lose_margin(monkeypatch, lack)
        assert cause(await job(hoarder(BUFFERS, rounds=8), **UNTIL_DONE)) == expected


@pytest.mark.usefixtures("low_limits")
@pytest.mark.parametrize("ends_by_itself", [False, True])
async def test_a_page_that_is_wrongly_suspected_may_run_again(job, site, monkeypatch, ends_by_itself):
    """The hoarder allocates its blobs within the limit. Then the limit falls, and the newest renderer is suspected."""
    monkeypatch.setattr(memory_watchdog, "MAX_SHARED_BYTES", 4000 * MB)
    monkeypatch.setattr(memory_watchdog, "VERDICT_S", 60 if ends_by_itself else 2)
    monkeypatch.setattr(renderer_crashes, "HOLD_S", 0.1)
    monkeypatch.setattr(
        memory_watchdog,
        "_pick_suspect",
        lambda renderers: max(renderers, key=lambda renderer: renderer.process.create_time()),
    )
    site.add("/poll", "no")
    page = hoarder(f"{BLOBS}; if (n == 8) fetch('/full')", rounds=9)
    hoarding = asyncio.create_task(job(page, wait_for={"script": POLLING}, steps=[evaluate("1")]))
    await eventually(lambda: site.visits_to("/full"))
    url = site.add("/innocent", "<script>fetch('/here')</script>")
    innocent = asyncio.create_task(job(url=url, wait_for="#never", output="screenshot"))
    await eventually(lambda: site.visits_to("/here"))
    if ends_by_itself:
        monkeypatch.setattr(
            memory_watchdog,
            "_pick_suspect",
            partial(then, memory_watchdog._pick_suspect, lambda: site.add("/poll", "yes")),
        )
    monkeypatch.setattr(memory_watchdog, "MAX_SHARED_BYTES", 800 * MB)
    assert cause(await innocent) == KILLED
    outcome = await hoarding
    assert result(outcome) == {"value": 1} if ends_by_itself else cause(outcome) == CRASHED


def then(first, second, argument):
    found = first(argument)
    second()
    return found
