"""The browser as a process: how it starts, what it may do, and how a job ends when it dies."""

import asyncio
import os
import pwd
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from apps.browser.chromium import launch as chromium_module
from apps.browser.chromium.launch import Chromium, LaunchFailed
from apps.core.system import processes
from tests.apps.browser.support import build_spec, cause, eventually, never, open_page, run_spec, start_driver

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
async def own(chromium_path, folder, monkeypatch):
    monkeypatch.setenv("LOADLINE_SECRET_KEY", "s3cret")
    launched = await Chromium.launch(chromium_path, folder / "group")
    yield launched
    await launched.close()


def script(folder, text):
    path = folder / "browser"
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def processes_in(folder):
    return [
        process
        for process in psutil.process_iter(["environ"])
        if str(folder) in (process.info["environ"] or {}).get("HOME", "")
    ]


@linux_only
async def test_the_browser_has_no_privilege_and_none_of_our_secrets(own, folder, site):
    await start_driver(own, site)
    await open_page(own)
    driver, browser = (ref.find() for ref in own.processes)
    family = [browser, *browser.children(recursive=True)]
    user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else os.geteuid()
    assert {tuple(process.uids()) for process in family} == {(user,) * 3}
    assert "s3cret" not in repr([driver.environ(), browser.environ()])
    assert Path(driver.environ()["TMPDIR"]) == folder / "group"

    arguments = " ".join(browser.cmdline()).split()
    assert {"--site-per-process", "--force-webrtc-ip-handling-policy=disable_non_proxied_udp"} <= set(arguments)
    (features,) = (argument for argument in arguments if argument.startswith("--disable-features="))
    assert "HttpsUpgrades" in features
    assert "RenderDocument" in features

    kernel_allows = subprocess.run(["unshare", "-Upnf", "true"], user=user, capture_output=True).returncode == 0
    assert (own.sandbox.is_on, bool(own.sandbox.note)) == (kernel_allows, not kernel_allows)
    renderer = next(process for process in family if "--type=renderer" in " ".join(process.cmdline()))
    ours, renderers = (
        Path(f"/proc/{pid}/status").read_text().partition("NSpid:")[2].split("\n")[0] for pid in ("self", renderer.pid)
    )
    assert (len(renderers.split()) > len(ours.split())) == own.sandbox.is_on


async def test_a_launch_that_fails_or_stalls_leaves_no_process(folder, monkeypatch):
    with pytest.raises(LaunchFailed, match="No such file"):
        await Chromium.launch(folder / "absent", folder / "first")
    monkeypatch.setattr(chromium_module, "LAUNCH_S", 2)
    with pytest.raises(LaunchFailed, match="did not start within 2 s"):
        await Chromium.launch(script(folder, "sleep 600"), folder / "second")
    assert processes_in(folder) == []


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.parametrize("steps", [[], [{"do": "scroll", "y": 1}]], ids=["direct", "with Playwright"])
async def test_a_dead_or_frozen_browser_is_not_the_pages_fault(own, site, steps, harm, monkeypatch):
    await start_driver(own, site)
    spec = build_spec(site, url=site.add("/", never), output="screenshot", session={}, steps=steps, timeout_s=4)
    running = asyncio.create_task(run_spec(own, spec))
    await eventually(lambda: site.visits)
    family = processes.get_process_tree(own.processes)
    monkeypatch.setattr(chromium_module, "PING_S", 1)
    monkeypatch.setattr(chromium_module, "CLOSE_S", 1)
    os.kill(own.process.pid, harm)

    outcome = await running
    assert cause(outcome) == ("infrastructure", "browser_lost")
    assert (outcome.session, outcome.session_uncertain) == (None, True)
    assert not outcome.closed or own.dead
    next_job = await run_spec(own, build_spec(site, url=site.url(), timeout_s=0.5))
    assert cause(next_job) == ("infrastructure", "browser_lost")
    assert not await own.ping()
    await own.close()
    assert [ref for ref in family if ref.find()] == []
