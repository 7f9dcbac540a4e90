"""A client of the relay can neither see nor reach another client's context."""

import json

import pytest

from tests.support.servers.sites import Reply

AUTO_ATTACH = {"autoAttach": True, "waitForDebuggerOnStart": True, "flatten": True}


@pytest.fixture
async def other(connect):
    return await connect()


async def download(client, site):
    url = site.add("/file", Reply("data", headers={"Content-Disposition": "attachment"}))
    await client.call("Browser.setDownloadBehavior", behavior="allowAndName", eventsEnabled=True)
    await client.call("Page.navigate", client.page, url=url)
    return (await client.event("Browser.downloadWillBegin"))["guid"]


async def test_another_clients_ids_are_refused_like_unknown_ones(client, other, site):
    window = (await other.call("Browser.getWindowForTarget", other.page))["windowId"]
    stream = (await other.call("Page.printToPDF", other.page, transferMode="ReturnAsStream"))["stream"]
    methods_by_id = {
        ("targetId", other.target_id): "Target.attachToTarget Target.activateTarget Target.closeTarget "
        "Target.getTargetInfo Target.detachFromTarget Browser.getWindowForTarget",
        ("browserContextId", other.context.id): "Target.createTarget Target.disposeBrowserContext Storage.getCookies "
        "Storage.setCookies Storage.clearCookies Browser.grantPermissions Browser.resetPermissions "
        "Browser.setPermission Browser.setDownloadBehavior",
        ("sessionId", other.page): "Target.detachFromTarget",
        ("sessionId", other.context.pages[0].session.id): "Target.detachFromTarget",
        ("sessionId", client.context.pages[0].session.id): "Target.detachFromTarget",  # the worker's own
        ("windowId", window): "Browser.getWindowBounds Browser.setWindowBounds",
        ("handle", stream): "IO.read IO.close",
        ("guid", await download(other, site)): "Browser.cancelDownload",
    }
    for session in await client.open_each_kind_of_session():
        for (name, value), methods in methods_by_id.items():
            for method in methods.split():
                refusal = await client.refusal(method, session, **{name: value})
                assert refusal.endswith("with the given id was found."), method
                assert refusal == await client.refusal(method, session, **{name: "unknown"})
    for session in (other.page, other.context.pages[0].session.id):
        assert "not found" in await client.refusal("Runtime.evaluate", session, expression="1")

    assert (await other.call("IO.read", other.page, handle=stream))["data"]
    assert (await other.call("Browser.getWindowBounds", windowId=window))["bounds"]


async def test_lists_and_cookies_are_those_of_its_own_context(client, other, site):
    for owner, name in ((client, "mine"), (other, "theirs")):
        await owner.call("Storage.setCookies", cookies=[{"name": name, "value": "1", "url": site.url()}])
    sessions = await client.open_each_kind_of_session()
    for session in sessions:
        targets = (await client.call("Target.getTargets", session, filter=[{}]))["targetInfos"]
        assert [target["targetId"] for target in targets] == [client.target_id]
        assert (await client.call("Target.getBrowserContexts", session))["browserContextIds"] == [client.context.id]
        assert [cookie["name"] for cookie in (await client.call("Storage.getCookies", session))["cookies"]] == ["mine"]
    (cookie,) = (await client.call("Network.getAllCookies", client.page))["cookies"]
    assert cookie["name"] == "mine"

    for session in sessions:
        await client.call("Storage.clearCookies", session)
        assert (await client.call("Target.createTarget", session, url=""))["targetId"] in client.context.targets
    await client.call("Network.clearBrowserCookies", client.page)
    await client.call("Storage.clearDataForOrigin", client.page, origin=site.url(""), storageTypes="all")
    assert [cookie["name"] for cookie in (await other.call("Storage.getCookies"))["cookies"]] == ["theirs"]


async def test_it_gets_no_events_of_another_context_and_holds_none_of_its_targets(client, other, site):
    site.add("/worker.js", Reply("onconnect = event => event.ports[0].postMessage(1)", content_type="text/javascript"))
    await client.goto(site.add("/", "<p>"))
    for session in await client.open_each_kind_of_session():
        await client.response(await client.post("Target.setAutoAttach", session, **AUTO_ATTACH))
        await client.response(await client.post("Target.setDiscoverTargets", session, discover=True))
        await client.call("Browser.setDownloadBehavior", session, behavior="allow", eventsEnabled=True)
    await client.call("Network.enable", client.page)

    await other.goto(site.add("/theirs", "<p>"))
    await other.evaluate("""Promise.all([
      new Promise(resolve => open("/theirs").onload = resolve),
      new Promise(resolve => new SharedWorker("/worker.js").port.onmessage = resolve),
      navigator.serviceWorker.register("/worker.js").then(() => navigator.serviceWorker.ready),
    ]).then(() => {})""")
    guid = await download(other, site)
    assert len(other.context.targets) == 4

    await client.evaluate("1")
    seen = json.dumps(client.received)
    assert [word for word in (*other.context.targets, other.context.id, guid, "theirs") if word in seen] == []
