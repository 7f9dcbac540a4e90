import os
import shutil
import socket
import subprocess

import pytest

from apps.browser import builds
from apps.core import programs


def script(path, body="echo Chromium 150.0.1.2"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """A machine with no browser, whose PATH is the folder returned."""
    monkeypatch.setattr(programs, "home", lambda: tmp_path / "programs")
    monkeypatch.setattr(builds, "_MAC_APPS", ())
    monkeypatch.delenv("LOADLINE_BROWSER", raising=False)
    monkeypatch.setenv("PLAYWRIGHT_BROWSERS_PATH", str(tmp_path / "downloads"))
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "env").symlink_to(shutil.which("env"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    return tmp_path / "bin"


def test_the_order_is_setting_shell_full_browser_newest_download(bare, tmp_path, monkeypatch):
    for revision in ("999", "1200", "1300"):
        script(tmp_path / "downloads" / f"chromium_headless_shell-{revision}" / "linux" / "chrome-headless-shell")
    for finished in ("999", "1200"):
        (tmp_path / "downloads" / f"chromium_headless_shell-{finished}" / "INSTALLATION_COMPLETE").touch()
    assert builds.find_browser().parents[1].name == "chromium_headless_shell-1200"
    assert script(bare / "google-chrome") == builds.find_browser()
    assert script(bare / "chromium-headless-shell") == builds.find_browser()
    monkeypatch.setenv("LOADLINE_BROWSER", str(script(tmp_path / "my browser")))
    assert builds.find_browser() == tmp_path / "my browser"


def test_a_placeholder_on_the_path_is_passed_over(bare):
    script(bare / "chromium-browser", "echo install the snap >&2; exit 1")
    assert script(bare / "google-chrome") == builds.find_browser()


@pytest.mark.parametrize("wrong", ["missing", "bin", "not-a-browser"])
def test_a_wrong_setting_is_an_error_though_there_is_another_browser(bare, tmp_path, monkeypatch, wrong):
    script(bare / "chromium")
    script(tmp_path / "not-a-browser", "echo hello")
    monkeypatch.setenv("LOADLINE_BROWSER", str(tmp_path / wrong))
    with pytest.raises(builds.BrowserMissing, match=wrong):
        builds.get_browser()


@pytest.fixture
def offline(monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.lower().endswith(("_proxy", "_download_host"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PLAYWRIGHT_DOWNLOAD_HOST", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        yield


def test_with_no_way_to_get_one_a_line_says_what_to_install(bare, offline):
    with pytest.raises(builds.BrowserMissing, match=r"\A.*chromium-headless-shell.*LOADLINE_BROWSER.*\Z"):
        builds.get_browser()


def test_debians_package_is_installed_when_the_download_fails(bare, offline, tmp_path):
    package = script(tmp_path / "package")
    script(bare / "sudo", 'shift; exec "$@"')
    unpack = f"/bin/cp {package} {bare}/chromium-headless-shell"
    script(bare / "apt-get", f'echo "$*" >> {tmp_path}/calls; case "$*" in *install*) {unpack}; esac')
    assert builds.get_browser() == bare / "chromium-headless-shell"
    *_, update, install = (tmp_path / "calls").read_text().splitlines()
    assert update.endswith(" update")
    assert {"fonts-noto-cjk", "fonts-noto-core", "fonts-noto-color-emoji"} < set(install.split())


def test_a_wrapper_runs_in_place_and_is_lost_when_what_it_runs_changes(bare):
    script(bare / "real")
    build = builds.keep(script(bare / "wrapper", "exec real"))
    assert (build.path, build.version, builds.kept(build.digest)) == (bare / "wrapper", "150.0.1.2", bare / "wrapper")
    script(bare / "real", "echo Chromium 151.0.0.0")
    assert builds.kept(build.digest) is None
    assert builds.kept("never seen") is None


def test_a_real_build_is_kept_where_the_browsers_user_can_run_it(chromium_path):
    build = builds.keep(chromium_path)
    assert builds.kept(build.digest) == build.path == chromium_path
    user = "nobody" if os.geteuid() == 0 else None
    assert build.version in subprocess.check_output([build.path, "--version"], user=user, cwd="/", text=True)
