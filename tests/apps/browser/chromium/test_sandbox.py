"""A real browser whose sandbox cannot start: how Loadline keeps the sandbox, and what jobs may open without it."""

import asyncio
import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from apps.browser.chromium.launch import Chromium, LaunchFailed
from apps.core.system import executable_copies
from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import HtmlBundle
from apps.machine import browser_builds, sandbox
from tests.apps.browser.support import (
    RED,
    build_spec,
    cause,
    evaluate,
    image_reply,
    open_page,
    output,
    redirect,
    run_spec,
)
from tests.apps.machine.test_browser_builds import script
from tests.support.machine import browsers, namespaces
from tests.support.servers.proxies import HttpProxy

pytestmark = pytest.mark.skipif(not namespaces.available(), reason="needs a user namespace")
REFUSED = ("policy", "sandbox_unavailable")
OPEN_INTERNET = ("*.com", "0.0.0.0/0")


@contextlib.asynccontextmanager
async def launched(executable, folder, *, mode="", forbid="user,pid", allowed_path=""):
    """Launch a browser that cannot create these namespaces, unless it runs at `allowed_path`, as under AppArmor."""
    spawn = asyncio.create_subprocess_exec

    def spawn_confined(*command, **options):
        if str(allowed_path) in command:
            return spawn(*command, **options)
        user, group, _ = (options.pop(name, None) for name in ("user", "group", "extra_groups"))
        as_user = ("setpriv", f"--reuid={user}", f"--regid={group}", "--clear-groups") if user else ()
        return spawn(*namespaces.forbidding(forbid), *as_user, *command, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(asyncio, "create_subprocess_exec", spawn_confined)
        patch.setenv("LOADLINE_SANDBOX", mode)
        chromium = await Chromium.launch(executable, folder / "group")
    try:
        yield chromium
    finally:
        await chromium.close()


async def renderers_are_sandboxed(chromium):
    """Ask the kernel: the sandbox puts renderers in a PID namespace below the browser's."""
    await open_page(chromium)
    browser = chromium.processes[-1].find()
    renderer = next(child for child in browser.children(recursive=True) if "=renderer" in " ".join(child.cmdline()))

    def depth(process):
        return len(Path(f"/proc/{process.pid}/status").read_text().partition("NSpid:")[2].split("\n")[0].split())

    return depth(renderer) > depth(browser)


@pytest.fixture(scope="module")
async def chromium(each_build):
    """A browser without the sandbox, with the default LOADLINE_SANDBOX."""
    with browsers.public_folder() as folder:
        async with launched(each_build, folder) as started:
            yield started


@pytest.fixture
def internet():
    """A proxy that stands for the open internet: it resolves these names to loopback."""
    with HttpProxy(names=["trusted.com", "unlisted.com"]) as proxy:
        yield proxy


def route_through(proxy, *listed):
    return RouteRules("outside", allow=(*OPEN_INTERNET, *listed), proxy=proxy.url(), proxy_resolves=True)


def hosts_asked(proxy):
    return {target.partition(":")[0] for _, target in proxy.asked}


async def test_submitted_html_and_listed_destinations_run_without_the_sandbox(chromium, job, site, internet):
    assert (chromium.sandbox.is_on, await renderers_are_sandboxed(chromium)) == (False, False)
    assert "LOADLINE_SANDBOX=off" in chromium.sandbox.note
    assert output(await job(bundle=HtmlBundle(b"<h1>Invoice</h1><form><input name=email></form>"), output="screenshot"))
    assert output(await job("<p>Private", output="screenshot"))
    url = f"http://trusted.com:{site.server_port}/"
    assert output(await job(url=url, route=route_through(internet, "trusted.com"), output="screenshot"))


async def test_an_unlisted_page_fails_with_every_fix_in_the_message(job, site, internet):
    target = f"unlisted.com:{site.server_port}"
    outcome = await job(url=f"http://{target}/", route=route_through(internet), output="screenshot")
    assert (cause(outcome), outcome.failure.permanent, internet.asked) == (REFUSED, True, [])
    for fix in ("`loadline doctor`", "LOADLINE_SANDBOX=off", f"`loadline allow {target} --route outside`"):
        assert fix in outcome.failure.message


@pytest.mark.parametrize(
    "html",
    [
        "<img src=http://HOST/image>",
        "<img src=http://TRUSTED/redirect>",
        "<iframe src=http://HOST/></iframe>",
        "<script>open('http://HOST/')</script>",
        "<script>new WebSocket('ws://HOST/')</script>",
        """<script>new Worker(URL.createObjectURL(new Blob(["fetch('http://HOST/')"])))</script>""",
    ],
    ids=["image", "redirect", "frame", "popup", "websocket", "worker"],
)
async def test_submitted_html_that_needs_an_unlisted_destination_fails(job, site, internet, html):
    unlisted, trusted = (f"{name}.com:{site.server_port}" for name in ("unlisted", "trusted"))
    site.pages |= {"/image": image_reply(RED), "/redirect": redirect(f"http://{unlisted}/image")}
    bundle = HtmlBundle(html.replace("HOST", unlisted).replace("TRUSTED", trusted).encode())
    # A capture waits for images and frames by itself.
    steps = [] if html.startswith("<i") else [evaluate("new Promise(() => {})")]
    outcome = await job(bundle=bundle, route=route_through(internet, "trusted.com"), steps=steps, output="screenshot")
    assert cause(outcome) == REFUSED
    assert "unlisted.com" not in hosts_asked(internet)


async def test_a_function_that_opens_an_unlisted_destination_fails(job, site, internet):
    params = {"url": f"http://unlisted.com:{site.server_port}/"}
    outcome = await job(function="tests.support.functions:read", params=params, route=route_through(internet))
    assert (cause(outcome), internet.asked) == (REFUSED, [])


async def test_a_destination_that_the_route_denies_is_still_only_a_warning(job, internet):
    route = RouteRules(allow=OPEN_INTERNET, deny=("unlisted.com",), proxy=internet.url(), proxy_resolves=True)
    outcome = await job(bundle=HtmlBundle(b"<img src=http://unlisted.com/>"), route=route, output="screenshot")
    assert (outcome.failure, [notice.code for notice in outcome.warnings]) == (None, ["denied"])


async def test_off_opens_any_site_without_the_sandbox(chromium_path, folder, site, internet):
    site.add("/", "Anything")
    spec = build_spec(
        site, url=f"http://unlisted.com:{site.server_port}/", route=route_through(internet), output="screenshot"
    )
    async with launched(chromium_path, folder, mode="off") as chromium:
        assert not chromium.sandbox.is_on
        assert output(await run_spec(chromium, spec))


async def test_off_keeps_a_sandbox_that_works(chromium_path, folder):
    async with launched(chromium_path, folder, mode="off", allowed_path=chromium_path) as chromium:
        assert (chromium.sandbox.is_on, await renderers_are_sandboxed(chromium)) == (True, True)


@pytest.mark.parametrize(
    ("mode", "message"), [("required", "requires its sandbox.*To enable it"), ("false", "preferred, required or off")]
)
async def test_required_and_a_wrong_value_start_no_browser(chromium_path, folder, mode, message):
    with pytest.raises(LaunchFailed, match=message):
        async with launched(chromium_path, folder, mode=mode):
            pass


@pytest.mark.parametrize(
    "written",
    [
        "libnss3.so: cannot open shared object file",
        "FATAL:sandbox/linux/services/credentials.cc:131] Check failed: Resource temporarily unavailable (11)",
        "FATAL:content/browser/zygote_host/zygote_host_impl_linux.cc:201] Failed to launch zygote process",
    ],
    ids=["library", "processes", "zygote"],
)
async def test_another_launch_failure_does_not_turn_the_sandbox_off(chromium_path, folder, written):
    body = f'case "$*" in *--no-sandbox*) exec "{chromium_path}" "$@";; esac; echo "{written}" >&2; exit 1'
    with pytest.raises(LaunchFailed, match=written[-20:-5]):
        await Chromium.launch(script(folder / "browser", body), folder / "group")


async def test_a_wrapper_that_turns_the_sandbox_off_is_noticed(chromium_path, folder, monkeypatch):
    wrapper = script(folder / "browser", f'exec "{chromium_path}" --no-sandbox "$@"')
    async with launched(wrapper, folder, allowed_path=wrapper) as chromium:
        assert (chromium.sandbox.is_on, chromium.sandbox.listed_only) == (False, True)
        assert "adds --no-sandbox" in chromium.sandbox.note
    monkeypatch.setenv("LOADLINE_SANDBOX", "required")
    with pytest.raises(LaunchFailed, match="adds --no-sandbox"):
        await Chromium.launch(wrapper, folder / "required")


@pytest.fixture(scope="module")
def installed(chromium_path):
    """An installed browser and Loadline's copy of it. As with Google Chrome, the copy's helper is not setuid."""
    with browsers.public_folder() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(executable_copies, "get_root", lambda: folder / "programs")
        patch.setattr(sandbox, "_HELPER_FOLDERS", ())
        unused = {"libVkLayer_khronos_validation.so", *browsers.BUILDS.values()} - {chromium_path.name}
        shutil.copytree(chromium_path.parent, folder / "opt", ignore=lambda _, names: unused)
        script(folder / "opt" / "chrome-sandbox", "exit 1")
        original = folder / "opt" / chromium_path.name
        yield original, browser_builds.store_build(original).path


async def test_the_installed_browser_keeps_the_sandbox_until_it_is_upgraded(installed, folder):
    original, copy = installed
    async with launched(copy, folder, mode="required", allowed_path=original) as chromium:
        assert await renderers_are_sandboxed(chromium)
        assert chromium.processes[-1].find().exe() == str(original)
    (original.parent / "added-by-an-upgrade").touch()
    async with launched(copy, folder, allowed_path=original) as chromium:
        assert (chromium.sandbox.is_on, chromium.processes[-1].find().exe()) == (False, str(copy))


@pytest.mark.skipif(os.geteuid() != 0 or not browsers.is_debian(), reason="needs root, and Debian's chromium-sandbox")
async def test_a_setuid_helper_keeps_the_sandbox_for_a_copy(installed, folder, site, monkeypatch):
    _, copy = installed
    monkeypatch.setenv("CHROME_DEVEL_SANDBOX", str(await asyncio.to_thread(browsers.setuid_helper, folder)))
    async with launched(copy, folder, mode="required", forbid="user") as chromium:
        assert output(await run_spec(chromium, build_spec(site, url=site.add("/", "Hello"), output="screenshot")))
        assert await renderers_are_sandboxed(chromium)
        assert Path(chromium.processes[-1].find().exe()).samefile(copy)


async def test_under_apparmor_the_fix_installs_a_profile_for_the_copies(installed, folder, monkeypatch):
    _, copy = installed
    (folder / "sys" / "kernel").mkdir(parents=True)
    (folder / "sys" / "kernel" / "apparmor_restrict_unprivileged_userns").write_text("1\n")
    monkeypatch.setattr(sandbox, "_PROC", folder)
    async with launched(copy, folder) as chromium:
        command = chromium.sandbox.problem.fix.partition("restart Loadline: ")[2]
    # This sudo only prints its command, and the input that `tee` would have written.
    script(folder / "bin" / "sudo", 'echo "$*"; [ "$1" != tee ] || /bin/cat')
    tee, profile, load = subprocess.check_output(
        ["/bin/sh", "-c", command], env={"PATH": str(folder / "bin")}, text=True
    ).splitlines()
    assert profile.endswith(f'"{executable_copies.get_root()}/*/{copy.name}" flags=(unconfined) {{ userns, }}')
    assert tee.startswith("tee /etc/apparmor.d/loadline-")
    assert load == tee.replace("tee", "apparmor_parser -r", 1)

    (folder / "self" / "attr").mkdir(parents=True)
    (folder / "self" / "attr" / "current").write_text("docker-default (enforce)\n")
    async with launched(copy, folder) as chromium:
        assert "seccomp" in chromium.sandbox.problem.fix
