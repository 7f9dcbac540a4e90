"""The probe for the CDP methods that Loadline needs, against real browsers."""

import psutil
import pytest

from apps.browser.chromium import required_methods
from apps.browser.chromium.required_methods import ProbeFailed, find_missing
from tests.apps.machine.test_browser_builds import script
from tests.support.machine import browsers


async def test_each_build_lacks_nothing_and_no_process_is_left(each_build):
    before = set(psutil.Process().children(recursive=True))
    assert await find_missing(each_build) == []
    assert set(psutil.Process().children(recursive=True)) <= before


async def test_a_method_that_chromium_does_not_know_is_reported(each_build, monkeypatch):
    monkeypatch.setattr(required_methods, "BROWSER_METHODS", frozenset({"Browser.getVersion", "Browser.unknown"}))
    monkeypatch.setattr(required_methods, "PAGE_METHODS", frozenset({"DOM.getBoxModel", "DOM.unknown"}))
    assert await find_missing(each_build) == ["Browser.unknown", "DOM.unknown"]


@pytest.mark.parametrize(
    "names",
    [
        ["Input.insertText", "Page.printToPDF", "Storage.setCookies"],
        ["Browser.getVersion", "SystemInfo.getProcessInfo", "Target.setAutoAttach", "Target.setDiscoverTargets"],
        ["Target.createTarget"],
        ["Page.navigate"],
        ["Page.frameStartedNavigating"],
    ],
    ids=["in jobs", "at launch", "to open a page", "to navigate", "event"],
)
async def test_what_is_missing_is_named(chromium_path, names):
    with browsers.lacking(chromium_path, *names) as wrapper:
        assert await find_missing(wrapper) == names


async def test_a_browser_that_exits_or_hangs_fails_with_the_cause(folder, monkeypatch):
    with pytest.raises(ProbeFailed, match="did not start: libnss3 is missing"):
        await find_missing(script(folder / "exits", "echo libnss3 is missing >&2; exit 1"))
    monkeypatch.setattr(required_methods, "PROBE_S", 0.2)
    with pytest.raises(ProbeFailed, match="did not respond within"):
        await find_missing(script(folder / "hangs", "sleep 600"))
