"""Finds elements by name and role. Recorder takes both from Chromium's accessibility tree, so that tree is asked.

Playwright works names out by itself, with other results, and has none for an element without a role.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from playwright.async_api import CDPSession, Frame
from playwright.async_api import Error as PlaywrightError

from apps.browser.page.tab import Tab
from apps.browser.recorder import scripts

PREFIX = "aria/"

_GROUP = {"objectGroup": "recording"}
_ATTRIBUTE = re.compile(r"""\[\s*(name|role)\s*=\s*(?:"([^"]*)"|'([^']*)'|(\w+))\s*\]""")
_TEXT_ROLES = ("StaticText", "InlineTextBox", "RootWebArea")


def parse_name_and_role(part: str) -> tuple[str, str | None]:
    """The name and the role that a selector asks for."""
    given = {match[1]: match[2] or match[3] or match[4] for match in _ATTRIBUTE.finditer(part)}
    return given.get("name") or _ATTRIBUTE.sub("", part.removeprefix(PREFIX)), given.get("role")


async def store_matches(tab: Tab, frame: Frame, chains: Mapping[int, list[str]]) -> None:
    """Leaves what each chain finds in the frame's window, since Playwright takes no handle from another session."""
    async with _open_session(tab, frame) as (session, is_its_root):
        for document in await _get_documents(session, frame, is_its_root):
            for at, chain in chains.items():
                found = [document]
                for part in chain:
                    found = [it for root in found for it in await _find_matches(session, root, part)]
                await _call(
                    session, document, scripts.STORE_MATCHES, {"value": at}, *({"objectId": it} for it in found)
                )
        await session.send("Runtime.releaseObjectGroup", _GROUP)


@contextlib.asynccontextmanager
async def _open_session(tab: Tab, frame: Frame) -> AsyncIterator[tuple[CDPSession, bool]]:
    """A frame of another site has a session of its own. Any other is in that of its parent."""
    root = frame
    while root.parent_frame:
        try:
            session = await tab.page.context.new_cdp_session(root)
        except PlaywrightError:
            root = root.parent_frame
            continue
        try:
            yield session, root is frame
        finally:
            tab.watch.spawn(session.detach())
        return
    yield tab.session, root is frame


async def _get_documents(session: CDPSession, frame: Frame, is_its_root: bool) -> list[str]:
    """Playwright does not tell a frame's id, so each one with its URL is searched."""
    if is_its_root:
        return [(await session.send("Runtime.evaluate", {"expression": "document", **_GROUP}))["result"]["objectId"]]
    inner = list(_iter_frames((await session.send("Page.getFrameTree"))["frameTree"]))
    documents = []
    for it in [it for it in inner if it["url"] == frame.url.partition("#")[0]] or inner:
        owner = await session.send("DOM.getFrameOwner", {"frameId": it["id"]})
        element = (await session.send("DOM.describeNode", {"backendNodeId": owner["backendNodeId"]}))["node"]
        if "contentDocument" in element:
            documents.append(await _resolve_node(session, element["contentDocument"]["backendNodeId"]))
    return documents


def _iter_frames(tree: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for child in tree.get("childFrames", ()):
        yield child["frame"]
        yield from _iter_frames(child)


async def _find_matches(session: CDPSession, root: str, part: str) -> list[str]:
    if not part.startswith(PREFIX):
        found = await _call(session, root, scripts.QUERY_THIS, {"value": part})
        items = await session.send("Runtime.getProperties", {"objectId": found["objectId"], "ownProperties": True})
        return [it["value"]["objectId"] for it in items["result"] if it["name"].isdecimal()]
    name, role = parse_name_and_role(part)
    # A name may really begin or end with a space, which an icon has left.
    for spelling in dict.fromkeys((name, name.strip())):
        query = {key: it for key, it in (("accessibleName", spelling), ("role", role)) if it}
        nodes = (await session.send("Accessibility.queryAXTree", {"objectId": root, **query}))["nodes"] if query else []
        if ids := [it["backendDOMNodeId"] for it in nodes if _is_element(it)]:
            return await asyncio.gather(*(_resolve_node(session, it) for it in ids))
    return []


def _is_element(node: dict[str, Any]) -> bool:
    return "backendDOMNodeId" in node and not node["ignored"] and node["role"]["value"] not in _TEXT_ROLES


async def _resolve_node(session: CDPSession, node_id: int) -> str:
    return str((await session.send("DOM.resolveNode", {"backendNodeId": node_id, **_GROUP}))["object"]["objectId"])


async def _call(session: CDPSession, this: str, function: str, *arguments: dict[str, Any]) -> Any:
    call = {"objectId": this, "functionDeclaration": function, "arguments": arguments, **_GROUP}
    return (await session.send("Runtime.callFunctionOn", call))["result"]
