"""Which browsers can be added as a candidate."""

import pytest

from apps.core.errors import Invalid
from apps.policies.models import Release
from apps.rollouts.releases import candidates
from tests.apps.machine.test_browser_builds import script
from tests.support.machine import browsers


def test_a_browser_that_lacks_methods_is_refused_by_their_names(admin, host, chromium_path):
    with (
        browsers.lacking(chromium_path, "Page.printToPDF", "Browser.getVersion") as wrapper,
        pytest.raises(Invalid, match=r"BROWSER_PATH: .* needs: Browser\.getVersion, Page\.printToPDF\.$"),
    ):
        candidates.add(admin, "next", str(wrapper))
    assert not Release.objects.filter(name="next").exists()


def test_a_browser_that_does_not_start_with_its_options_is_refused_with_the_cause(admin, host, chromium_path):
    body = f'case "$*" in *--use-gl=egl*) echo "No EGL" >&2; exit 1;; esac; exec "{chromium_path}" "$@"'
    with browsers.public_folder() as folder:
        wrapper = str(script(folder / "browser", body))
        with pytest.raises(Invalid, match="did not start: No EGL"):
            candidates.add(admin, "next", wrapper, ["--use-gl=egl"])
        assert candidates.add(admin, "next", wrapper).state == "candidate"


@pytest.mark.parametrize(("mode", "is_checked"), [("preferred", True), ("off", True), ("required", False)])
def test_a_browser_is_added_where_the_sandbox_cannot_start(
    admin, host, chromium_path, monkeypatch, caplog, mode, is_checked
):
    monkeypatch.setenv("LOADLINE_SANDBOX", mode)
    body = f'case "$*" in *--no-sandbox*|--version) exec "{chromium_path}" "$@";; esac; echo No usable sandbox >&2'
    with browsers.public_folder() as folder:
        assert candidates.add(admin, "next", str(script(folder / "browser", body))).state == "candidate"
    assert ("were not checked" not in caplog.text) == is_checked
