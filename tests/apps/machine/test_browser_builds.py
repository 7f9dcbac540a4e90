"""Finding, installing and storing Chromium builds."""

import json
import os
import shutil
import socket
import subprocess

import pytest

from apps.core.system import executable_copies
from apps.machine import browser_builds


def script(path, body="echo Chromium 150.0.1.2"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def bare(tmp_path, monkeypatch):
    """Simulate a machine with no browser. Return the folder that is its PATH."""
    monkeypatch.setattr(executable_copies, "get_root", lambda: tmp_path / "programs")
    monkeypatch.setattr(browser_builds, "_MAC_APPS", ())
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
    assert browser_builds.find_browser().parents[1].name == "chromium_headless_shell-1200"
    assert script(bare / "google-chrome") == browser_builds.find_browser()
    assert script(bare / "chromium-headless-shell") == browser_builds.find_browser()
    monkeypatch.setenv("LOADLINE_BROWSER", str(script(tmp_path / "my browser")))
    assert browser_builds.find_browser() == tmp_path / "my browser"


def test_a_placeholder_on_the_path_is_passed_over(bare):
    script(bare / "chromium-browser", "echo install the snap >&2; exit 1")
    assert script(bare / "google-chrome") == browser_builds.find_browser()


@pytest.mark.parametrize("wrong", ["missing", "bin", "not-a-browser"])
def test_a_wrong_setting_is_an_error_though_there_is_another_browser(bare, tmp_path, monkeypatch, wrong):
    script(bare / "chromium")
    script(tmp_path / "not-a-browser", "echo hello")
    monkeypatch.setenv("LOADLINE_BROWSER", str(tmp_path / wrong))
    with pytest.raises(browser_builds.BrowserMissing, match=wrong):
        browser_builds.find_or_install_browser()


@pytest.fixture
def offline(monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        for name in [name for name in os.environ if name.lower().endswith(("_proxy", "_download_host"))]:
            monkeypatch.delenv(name)
        monkeypatch.setenv("PLAYWRIGHT_DOWNLOAD_HOST", f"http://127.0.0.1:{refusing.getsockname()[1]}")
        yield


def test_with_no_way_to_get_one_a_line_says_what_to_install(bare, offline):
    with pytest.raises(browser_builds.BrowserMissing, match=r"\A.*chromium-headless-shell.*LOADLINE_BROWSER.*\Z"):
        browser_builds.find_or_install_browser()


def test_debians_package_is_installed_when_the_download_fails(bare, offline, tmp_path):
    package = script(tmp_path / "package")
    script(bare / "sudo", 'shift; exec "$@"')
    unpack = f"/bin/cp {package} {bare}/chromium-headless-shell"
    script(bare / "apt-get", f'echo "$*" >> {tmp_path}/calls; case "$*" in *install*) {unpack}; esac')
    assert browser_builds.find_or_install_browser() == bare / "chromium-headless-shell"
    *_, update, install = (tmp_path / "calls").read_text().splitlines()
    assert update.endswith(" update")
    assert {"fonts-noto-cjk", "fonts-noto-core", "fonts-noto-color-emoji"} < set(install.split())


def test_a_wrapper_runs_in_place_and_is_lost_when_what_it_runs_changes(bare):
    script(bare / "real")
    build = browser_builds.store_build(script(bare / "wrapper", "exec real"))
    assert (build.path, build.version, browser_builds.find_stored_build(build.digest)) == (
        bare / "wrapper",
        "150.0.1.2",
        bare / "wrapper",
    )
    script(bare / "real", "echo Chromium 151.0.0.0")
    assert browser_builds.find_stored_build(build.digest) is None
    assert browser_builds.find_stored_build("never seen") is None


def browser_in(folder, name="chrome"):
    """Put a file that is not a script in a browser's own folder. It runs only with `any_file_runs`."""
    folder.mkdir(parents=True)
    (folder / "icudtl.dat").touch()
    (folder / name).write_text("A browser")
    (folder / name).chmod(0o755)
    return folder / name


@pytest.fixture
def any_file_runs(monkeypatch):
    monkeypatch.setattr(browser_builds, "_read_version", lambda path: "150.0.1.2")


def download(tmp_path):
    folder = tmp_path / "downloads" / "chromium_headless_shell-1200"
    shell = browser_in(folder / "linux", "chrome-headless-shell")
    (folder / "INSTALLATION_COMPLETE").touch()
    return shell


def snap_link(bare):
    (bare / "chromium").symlink_to(browser_in(bare.parent / "snapd", "snap"))
    (bare.parent / "snapd" / "icudtl.dat").unlink()
    return bare / "chromium"


def snap_script(bare):
    return script(bare / "chromium-browser", 'exec /snap/bin/chromium "$@"')


def flatpak_script(bare):
    return script(bare / "chromium", 'exec /usr/bin/flatpak run --branch=stable org.chromium.Chromium "$@"')


def wrapper_script(bare):
    return script(bare / "chromium-headless-shell")


@pytest.mark.parametrize("install", [snap_link, snap_script, flatpak_script, wrapper_script])
def test_a_browser_that_can_be_copied_is_installed_and_preferred(bare, tmp_path, monkeypatch, any_file_runs, install):
    install(bare)
    monkeypatch.setattr(browser_builds, "_download", lambda: download(tmp_path))
    assert browser_builds.find_or_install_browser() == browser_builds.find_browser()
    assert browser_builds.find_browser().is_relative_to(tmp_path / "downloads")


@pytest.mark.parametrize("install", [snap_link, snap_script, flatpak_script])
def test_a_snap_is_refused_with_what_to_install(bare, monkeypatch, any_file_runs, install):
    path = install(bare)
    monkeypatch.setattr(browser_builds, "_download", lambda: None)
    with pytest.raises(browser_builds.BrowserMissing, match=f"{path} starts a snap.*playwright install"):
        browser_builds.find_or_install_browser()
    with pytest.raises(browser_builds.BrowserMissing, match=r"BROWSER_PATH is .* starts a snap.*playwright install"):
        browser_builds.resolve_browser(str(path), "BROWSER_PATH")


def test_a_wrapper_is_the_last_resort_and_comes_with_a_warning(bare, monkeypatch, caplog):
    wrapper = wrapper_script(bare)
    monkeypatch.setattr(browser_builds, "_download", lambda: None)
    assert browser_builds.store_build(browser_builds.find_or_install_browser()).path == wrapper
    assert f"{wrapper} is a wrapper script" in caplog.text


MAC_PROGRAM = "Contents/MacOS/Google Chrome"


@pytest.fixture
def mac_app(bare, tmp_path, any_file_runs):
    return browser_in(tmp_path / "Google Chrome.app" / "Contents" / "MacOS", "Google Chrome")


def test_a_copy_of_a_macos_bundle_keeps_its_suffix_and_the_digest_that_it_had(mac_app):
    build = browser_builds.store_build(mac_app)
    assert build.path.match(f"*.app/{MAC_PROGRAM}")
    assert browser_builds.find_stored_build(build.digest) == build.path
    assert build.digest == "ce2deb75f751ddfcb517e04a85e17898b3bd2804823af2a73f25b7addf9642e2"  # as 0.1.0 gave it


def test_a_macos_bundle_that_was_copied_without_its_suffix_gets_one(mac_app):
    build = browser_builds.store_build(mac_app)
    bundle = executable_copies.find_containing_copy(build.path)
    old = bundle.rename(bundle.with_suffix(""))
    executable_copies.write_note(build.digest, json.dumps(str(old / MAC_PROGRAM)))
    shutil.rmtree(mac_app.parents[2])
    assert (
        browser_builds.find_stored_build(build.digest) == browser_builds.find_stored_build(build.digest) == build.path
    )
    assert (build.path.exists(), old.exists()) == (True, False)


def test_a_real_build_is_kept_where_the_browsers_user_can_run_it(chromium_path):
    build = browser_builds.store_build(chromium_path)
    assert browser_builds.find_stored_build(build.digest) == build.path == chromium_path
    user = "nobody" if os.geteuid() == 0 else None
    assert build.version in subprocess.check_output([build.path, "--version"], user=user, cwd="/", text=True)
