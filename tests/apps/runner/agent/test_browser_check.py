"""What an agent does with a newly installed browser that lacks a CDP method."""

import pytest

from apps.core.errors import Unavailable
from apps.machine import browser_builds
from apps.policies.models import Release
from apps.runner.agent import inventory, registration
from tests.apps.machine.test_browser_builds import script
from tests.support.machine import browsers


@pytest.fixture
def without_pdf(chromium_path):
    with browsers.lacking(chromium_path, "Page.printToPDF") as wrapper:
        yield wrapper


def upgrade(host, monkeypatch, browser):
    watching = inventory.Inventory(host)
    monkeypatch.setenv("LOADLINE_BROWSER", str(browser))
    watching.refresh()
    watching.refresh()


def test_an_upgrade_that_lacks_a_method_is_logged_and_is_no_candidate(host, without_pdf, monkeypatch, caplog):
    upgrade(host, monkeypatch, without_pdf)
    assert not Release.objects.filter(state="candidate").exists()
    assert caplog.text.count("Loadline needs: Page.printToPDF.") == 1


def test_an_upgrade_that_could_not_be_checked_is_a_candidate(host, monkeypatch, caplog):
    with browsers.public_folder() as folder:
        upgrade(host, monkeypatch, script(folder / "browser", "echo Chromium 150.0.1.2"))
    assert Release.objects.get(state="candidate").version == "150.0.1.2"
    assert "were not checked" in caplog.text


def test_a_starting_host_needs_a_copy_of_another_browser(host, chromium_path, without_pdf, monkeypatch, caplog):
    monkeypatch.setenv("LOADLINE_BROWSER", str(without_pdf))
    with pytest.raises(Unavailable, match=r"Page\.printToPDF\. This machine has no other browser"):
        registration._get_build_to_register()
    Release.objects.update(digest=browser_builds.store_build(chromium_path).digest)
    assert registration._get_build_to_register() is None
    assert "Loadline needs: Page.printToPDF." in caplog.text
