"""Detecting and installing missing fonts."""

import shutil

import pytest

from apps.core.system import executable_copies
from apps.machine import fonts
from tests.apps.machine.test_browser_builds import script


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Simulate a machine whose PATH is this folder, and which has fonts once a file `fonts` is there."""
    monkeypatch.setattr(executable_copies, "get_root", lambda: tmp_path / "programs")
    monkeypatch.setattr(fonts.sys, "platform", "linux")
    (tmp_path / "env").symlink_to(shutil.which("env"))
    script(tmp_path / "sudo", 'shift; exec "$@"')
    script(tmp_path / "fc-list", f'case "$2" in *=3042) test -e {tmp_path}/fonts; esac')
    monkeypatch.setenv("PATH", str(tmp_path))
    return tmp_path


def test_what_is_missing_is_installed(machine):
    script(machine / "apt-get", f'case "$*" in *install*) echo "$*" > {machine}/fonts; esac')
    assert fonts.install_missing() is None
    assert (machine / "fonts").read_text().endswith(" fontconfig fonts-noto-cjk\n")


def test_a_failed_installation_is_one_line_of_advice_and_is_not_tried_again(machine):
    script(machine / "apt-get", f'echo "$*" >> {machine}/calls; case "$*" in *--version) ;; *) exit 100; esac')
    advice, calls = fonts.install_missing(), (machine / "calls").read_text()
    assert ("for Japanese, so" in advice, advice.endswith("fonts-noto-cjk"), "\n" in advice) == (True, True, False)
    assert (fonts.install_missing(), (machine / "calls").read_text()) == (advice, calls)


def test_a_machine_without_apt_or_fontconfig_gets_advice(machine):
    (machine / "fc-list").unlink()
    assert "fontconfig" in fonts.install_missing()
