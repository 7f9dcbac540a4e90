"""What the relay refuses, whatever ids a command has."""

import asyncio
import tempfile
from pathlib import Path

import httpx
import pytest

from apps.browser.chromium.launch import Chromium
from apps.browser.relay import allowed_methods
from tests.apps.browser.support import eventually
from tests.support.servers.sites import Reply

ALLOWED = (
    allowed_methods.TARGET_METHODS
    | allowed_methods.CONTEXT_METHODS
    | allowed_methods.BROWSER_METHODS
    | allowed_methods.SESSION_METHODS
)
ANSWERED_BY_THE_RELAY = {
    "Browser.close",
    "Browser.setDownloadBehavior",
    "Target.createBrowserContext",
    "Target.disposeBrowserContext",
    "Target.getBrowserContexts",
}
NOT_AVAILABLE = "is not available through Loadline's relay"
NO_FILES = "files of the browser's host are not available"


@pytest.fixture(scope="module")
async def protocol(chromium_path):
    """Return the methods of the browser's protocol, which it describes only over HTTP."""
    with tempfile.TemporaryDirectory(prefix="ll-test-") as folder:
        chromium = await Chromium.launch(chromium_path, Path(folder), ["--remote-debugging-port=0"])
        try:
            port_file = Path(folder, "profile/DevToolsActivePort")
            port, *_ = await eventually(lambda: port_file.exists() and port_file.read_text().split())
            url = f"http://127.0.0.1:{port}/json/protocol"
            domains = (await asyncio.to_thread(httpx.get, url, trust_env=False, timeout=30)).json()["domains"]
        finally:
            await chromium.close()
    return {f"{domain['domain']}.{command['name']}" for domain in domains for command in domain.get("commands", ())}


def test_the_allowed_methods_exist(protocol):
    assert (ALLOWED | ANSWERED_BY_THE_RELAY) - protocol == set()


async def test_every_other_method_is_refused(client, protocol):
    others = {"Future.method", *(protocol - ALLOWED - ANSWERED_BY_THE_RELAY)}
    for session in await client.open_each_kind_of_session():
        # A browser session would run these for every context.
        for method in others if session == client.page else others | allowed_methods.TARGET_METHODS:
            assert NOT_AVAILABLE in await client.refusal(method, session), method
            client.received.clear()


def test_no_method_with_a_known_risk_is_allowed():
    risks = (
        *("Extensions.", "PWA.", "DOM.getFileInfo", "Page.setDownloadBehavior", "Browser.setDownloadBehavior"),
        *("Target.createBrowserContext", "Target.setRemoteLocations", "Tethering.", "Security."),
        *("Target.exposeDevToolsProtocol", "Target.sendMessageToTarget", "Target.setDiscoverTargets"),
        *("Browser.close", "Browser.crash", "Tracing.", "SystemInfo.", "Memory.", "Page.addCompilationCache"),
        "Network.getCertificate",
    )
    assert [method for method in ALLOWED if method.startswith(risks)] == []


async def test_an_allowed_method_is_refused_for_its_parameters(client, folder):
    (file := folder / "private.txt").write_text("private")
    cases = [
        ("DOM.setFileInputFiles", {"files": [str(file)], "nodeId": 1}, NO_FILES),
        ("Input.dispatchDragEvent", {"type": "drop", "x": 1, "y": 1, "data": {"files": [str(file)]}}, NO_FILES),
        ("Target.attachToTarget", {"targetId": client.target_id}, "flatten"),
        ("Target.setAutoAttach", {"autoAttach": True, "waitForDebuggerOnStart": False}, "flatten"),
        ("Target.createTarget", {"url": "about:blank", "hidden": True}, "hidden"),
        ("Target.createTarget", {"url": "about:blank", "forTab": True}, "forTab"),
        ("Browser.close", {}, "closed by Loadline"),
        ("Target.disposeBrowserContext", {"browserContextId": client.context.id}, "closed by Loadline"),
    ]
    for method in ("Page.navigate", "Target.createTarget", "Fetch.continueRequest", "Network.loadNetworkResource"):
        cases += [(method, {"url": url}, NO_FILES) for url in (file.as_uri(), f" FI\tLE:{file}")]
        cases += [(method, {"url": str(file)}, "invalid URL")]
        internal = (f"view-source:{file.as_uri()}", "chrome://version", "about:version", "devtools://devtools")
        cases += [(method, {"url": url}, "cannot be opened") for url in internal]
    for session in await client.open_each_kind_of_session():
        for method, params, words in cases:
            assert words in await client.refusal(method, session, **params), (method, params)


async def test_a_trusted_client_may_read_files(connect, folder):
    (file := folder / "report.html").write_text("<title>Report</title>")
    client = await connect(may_read_host_files=True)
    await client.goto(file.as_uri())
    assert await client.evaluate("document.title") == "Report"


async def test_a_client_chooses_neither_its_proxy_nor_the_folder_for_downloads(client, site, other_site, folder):
    created = await client.call("Target.createBrowserContext", proxyServer=other_site.url(""))
    assert created == {"browserContextId": client.context.id}
    assert "cannot open another" in await client.refusal("Target.createBrowserContext")

    folder.chmod(0o777)
    await client.call("Browser.setDownloadBehavior", behavior="allow", downloadPath=str(folder), eventsEnabled=True)
    url = site.add("/file", Reply("data", headers={"Content-Disposition": "attachment"}))
    await client.call("Page.navigate", client.page, url=url)
    await client.wait_for(lambda message: message.get("params", {}).get("state") == "completed")
    (download,) = client.context.downloads.values()
    assert (download.path.read_text(), list(folder.iterdir()), other_site.connections) == ("data", [], 0)
