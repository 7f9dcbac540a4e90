"""The CDP methods that Loadline needs, and a probe that finds those that a browser lacks.

The probe starts the browser without `Chromium.launch`, which would stop at the first missing method, and which imports
Playwright. The agent and the web process import this module.
"""

import asyncio
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from apps.browser.cdp.connection import CdpSession, Message, Params, list_methods
from apps.browser.chromium import switches
from apps.browser.chromium.process import BrowserProcess, prepare_folder
from apps.browser.failures import BrowserError
from apps.machine import sandbox

PROBE_S = 45

BROWSER_METHODS = list_methods(
    Browser="cancelDownload getVersion grantPermissions resetPermissions setDownloadBehavior",
    Storage="clearCookies getCookies setCookies",
    SystemInfo="getProcessInfo",
    Target="attachToBrowserTarget attachToTarget closeTarget createBrowserContext createTarget detachFromTarget "
    "disposeBrowserContext getBrowserContexts getTargetInfo setAutoAttach setDiscoverTargets",
)
"""What Loadline, or Playwright for a job's steps, sends to the browser's session.

`Browser.close` is left out: it cannot be probed without effect, and a browser that ignores it is killed.
"""

PAGE_METHODS = list_methods(
    Accessibility="queryAXTree",
    DOM="describeNode getBoxModel getContentQuads getFrameOwner resolveNode scrollIntoViewIfNeeded setFileInputFiles",
    Emulation="setDefaultBackgroundColorOverride setDeviceMetricsOverride setEmulatedMedia setFocusEmulationEnabled "
    "setGeolocationOverride setLocaleOverride setPageScaleFactor setScriptExecutionDisabled setTimezoneOverride "
    "setTouchEmulationEnabled setUserAgentOverride",
    Fetch="continueRequest continueResponse continueWithAuth disable enable failRequest fulfillRequest",
    IO="close read",
    Input="dispatchDragEvent dispatchKeyEvent dispatchMouseEvent dispatchTouchEvent insertText setInterceptDrags",
    Log="enable",
    Network="clearBrowserCache emulateNetworkConditions enable setBypassServiceWorker setCacheDisabled",
    Page="addScriptToEvaluateOnNewDocument bringToFront captureScreenshot createIsolatedWorld enable getFrameTree "
    "getLayoutMetrics getNavigationHistory handleJavaScriptDialog navigate navigateToHistoryEntry printToPDF reload "
    "removeScriptToEvaluateOnNewDocument resetNavigationHistory setFontFamilies setLifecycleEventsEnabled",
    Runtime="addBinding callFunctionOn disable enable evaluate getHeapUsage getProperties releaseObject "
    "releaseObjectGroup runIfWaitingForDebugger",
    ServiceWorker="enable stopAllWorkers",
    Storage="clearDataForOrigin",
    Target="detachFromTarget setAutoAttach",
)
"""What Loadline, or Playwright for a job's steps, sends to a page's session."""

NAVIGATION_EVENT = "Page.frameStartedNavigating"
"""The newest event that Loadline depends on. It tells a job that its page has begun to navigate."""

_METHOD_NOT_FOUND = -32601
_NEEDED_FOR_A_PAGE = {"Target.createBrowserContext", "Target.createTarget", "Target.attachToTarget"}
_NEEDED_FOR_THE_EVENT = {"Page.enable", "Page.navigate"}
# Chromium looks a method up before it validates the parameters, so a command with invalid ones has no effect. Most
# methods either require a parameter or are harmless. These would run without one, so they get one of the wrong type.
_INVALID_PARAMS: dict[str, Params] = {
    "Fetch.enable": {"patterns": 0},
    "Page.captureScreenshot": {"format": 0},
    "Page.printToPDF": {"pageRanges": 0},
    "Page.reload": {"scriptToEvaluateOnLoad": 0},
    "Storage.clearCookies": {"browserContextId": 0},
    "Storage.getCookies": {"browserContextId": 0},
    "Target.createBrowserContext": {"proxyServer": 0},
}


class ProbeFailed(Exception):
    """The browser did not start or stopped responding, so its methods are not known."""


def describe_missing(version: str, missing: Sequence[str]) -> str:
    return f"The browser {version} lacks parts of the DevTools Protocol that Loadline needs: {', '.join(missing)}."


async def find_missing(executable: Path, options: Sequence[str] = ()) -> list[str]:
    """Start the browser with a temporary profile, and return the names of the methods and events that it lacks.

    Raises `ProbeFailed`, or `sandbox.SandboxRequired` where LOADLINE_SANDBOX forbids starting it.
    """
    mode = sandbox.SandboxMode.from_environment()
    try:
        # Not in TMPDIR, which the browser's own user may be unable to enter.
        with tempfile.TemporaryDirectory(prefix="loadline-probe-", dir="/tmp", ignore_cleanup_errors=True) as folder:
            prepare_folder(Path(folder))
            async with asyncio.timeout(PROBE_S):
                missing, _ = await sandbox.start(mode, executable, partial(_start_and_probe, Path(folder), options))
    except TimeoutError as error:
        raise ProbeFailed(f"{executable} did not respond within {PROBE_S} s.") from error
    except (sandbox.LaunchError, OSError) as error:
        raise ProbeFailed(f"{executable} did not start: {error}") from error
    except BrowserError as error:
        cause = f"{error.refused_method}: {error}" if error.refused_method else error
        raise ProbeFailed(f"{executable} started, but could not open a page: {cause}") from error
    return sorted(missing)


async def _start_and_probe(folder: Path, options: Sequence[str], executable: Path, with_sandbox: bool) -> set[str]:
    arguments = switches.build_command_line(options, folder / "profile", with_sandbox)
    process = await BrowserProcess.start(executable, folder, arguments)
    browser = process.connection.root
    try:
        try:
            missing = await _find_unknown_methods(browser, BROWSER_METHODS)
        except BrowserError as error:
            raise await process.build_launch_error(error) from error
        return missing if missing & _NEEDED_FOR_A_PAGE else missing | await _probe_page(browser)
    finally:
        await process.kill()


async def _probe_page(browser: CdpSession) -> set[str]:
    context = await browser.send("Target.createBrowserContext")
    target = await browser.send("Target.createTarget", {"url": "about:blank", **context})
    attached = await browser.send("Target.attachToTarget", {"flatten": True, **target})
    page = browser.children[attached["sessionId"]]
    page.on("Inspector.targetCrashed", lambda _: page.mark_crashed())
    missing = await _find_unknown_methods(page, PAGE_METHODS)
    if missing & _NEEDED_FOR_THE_EVENT or await _emits_navigation_event(page):
        return missing
    return missing | {NAVIGATION_EVENT}


async def _find_unknown_methods(session: CdpSession, methods: frozenset[str]) -> set[str]:
    responses: dict[str, asyncio.Future[Message]] = {}
    for method in sorted(methods):
        responses[method] = asyncio.get_running_loop().create_future()
        session.post(method, _INVALID_PARAMS.get(method), responses[method].set_result)
    await asyncio.wait(responses.values())
    if session.unavailable_reason:  # the errors are then the connection's, and not the browser's
        raise BrowserError(session.unavailable_reason)
    errors = {method: response.result().get("error", {}) for method, response in responses.items()}
    return {method for method, error in errors.items() if error.get("code") == _METHOD_NOT_FOUND}


async def _emits_navigation_event(page: CdpSession) -> bool:
    events: list[Params] = []
    page.on(NAVIGATION_EVENT, events.append)
    await page.send("Page.enable")
    await page.send("Page.navigate", {"url": "data:text/html,"})  # the event precedes the response
    return bool(events)
