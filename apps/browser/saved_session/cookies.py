"""Converts cookies between CDP's format and that of Playwright's storage state, in which sessions are saved."""

from typing import Any

from apps.browser.cdp.context import BrowserContext

Cookie = dict[str, Any]

_FIELDS = ("name", "value", "domain", "path", "expires", "httpOnly", "secure", "sameSite")
_CROSS_SITE = "_crHasCrossSiteAncestor"


async def write_cookies(context: BrowserContext, cookies: list[Cookie]) -> None:
    if cookies:
        params = {"cookies": [_to_cdp(cookie) for cookie in cookies], "browserContextId": context.id}
        await context.browser.send("Storage.setCookies", params)


async def read_cookies(context: BrowserContext) -> list[Cookie]:
    response = await context.browser.send("Storage.getCookies", {"browserContextId": context.id})
    return [_from_cdp(cookie) for cookie in response["cookies"]]


def _to_cdp(cookie: Cookie) -> Cookie:
    converted = {name: cookie[name] for name in (*_FIELDS, "url") if name in cookie}
    if site := cookie.get("partitionKey"):
        converted["partitionKey"] = {"topLevelSite": site, "hasCrossSiteAncestor": cookie.get(_CROSS_SITE, True)}
    return converted


def _from_cdp(cookie: Cookie) -> Cookie:
    converted = {name: cookie.get(name, "Lax") for name in _FIELDS}  # only `sameSite` can be missing
    if key := cookie.get("partitionKey"):
        converted |= {"partitionKey": key["topLevelSite"], _CROSS_SITE: key["hasCrossSiteAncestor"]}
    return converted
