"""`loadline doctor`, run as a process."""

import json
import os
import subprocess

import pytest

from tests.apps.machine.test_browser_builds import script
from tests.support.machine import browsers, cgroups, namespaces
from tests.support.system import LOADLINE, PATIENCE_S


def doctor(*flags, prefix=(), **environment):
    command = [*prefix, *LOADLINE, "doctor", *flags]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=PATIENCE_S)


def test_a_fit_machine_passes_and_gets_no_data_folder(tmp_path):
    done = doctor(LOADLINE_DATA=str(tmp_path / "data"))
    assert done.returncode == 0, done.stdout + done.stderr
    names = [line.split()[1] for line in done.stdout.splitlines() if not line.startswith(" ")]
    assert names == ["python", "browser", "sandbox", "fonts", "memory", "processes", "disk", "data"]
    assert not list(tmp_path.iterdir())


def test_a_driver_that_cannot_start_is_named(tmp_path):
    done = doctor("--json", LOADLINE_DATA=str(tmp_path), PLAYWRIGHT_NODEJS_PATH=str(tmp_path / "absent"))
    failed = [check["name"] for check in json.loads(done.stdout)["checks"] if check["state"] == "failed"]
    assert (done.returncode, failed) == (1, ["playwright"])


def test_each_fault_is_named_with_its_fix(tmp_path):
    script(tmp_path / "fc-list", 'case "$2" in *=3042|*=1f9e0) exit 1; esac')
    (tmp_path / "format").write_text("99")
    done = doctor(
        "--json",
        PATH=f"{tmp_path}:{os.environ['PATH']}",
        LOADLINE_BROWSER=str(tmp_path / "absent"),
        LOADLINE_DATA=str(tmp_path),
        LOADLINE_EMERGENCY_MEMORY="0.9999",
    )
    report = json.loads(done.stdout)
    failed = {check["name"]: check for check in report["checks"] if check["state"] == "failed"}
    assert (done.returncode, report["ok"], set(failed)) == (1, False, {"browser", "fonts", "memory", "data folder"})
    assert "for Japanese, emoji, so" in failed["fonts"]["found"]
    assert failed["fonts"]["fix"].endswith("fonts-noto-cjk fonts-noto-color-emoji")
    assert all(check["fix"] for check in failed.values())


def test_missing_cdp_methods_are_named(tmp_path, chromium_path):
    with browsers.lacking(chromium_path, "Page.printToPDF", "Target.setAutoAttach") as wrapper:
        done = doctor("--json", LOADLINE_BROWSER=str(wrapper), LOADLINE_DATA=str(tmp_path))
    (check,) = (check for check in json.loads(done.stdout)["checks"] if check["name"] == "browser")
    assert (done.returncode, check["state"]) == (1, "failed")
    assert check["found"].endswith("Loadline needs: Page.printToPDF, Target.setAutoAttach.")


@pytest.mark.skipif(not namespaces.available(), reason="needs a user namespace")
@pytest.mark.parametrize(
    ("mode", "forbid", "state", "found", "fix"),
    [
        ("", "user,pid", "warning", "only submitted HTML", "sysctl user.max_user_namespaces="),
        ("off", "net", "warning", "open any site", "sysctl user.max_net_namespaces="),
        ("required", "user,pid", "failed", "no browser runs", "sysctl user.max_user_namespaces="),
        ("no", "user,pid", "failed", "preferred, required or off", "unset it"),
    ],
)
def test_a_missing_sandbox_is_named_with_its_consequence_and_fix(tmp_path, mode, forbid, state, found, fix):
    done = doctor("--json", prefix=namespaces.forbidding(forbid), LOADLINE_DATA=str(tmp_path), LOADLINE_SANDBOX=mode)
    check = next((check for check in json.loads(done.stdout)["checks"] if check["name"] == "sandbox"), None)
    assert check, done.stdout + done.stderr
    assert check["state"] == state
    assert found in check["found"]
    assert fix in check["fix"]


def test_a_low_pids_max_is_named_with_its_fix(tmp_path):
    environment = os.environ | {"LOADLINE_DATA": str(tmp_path), "LOADLINE_BROWSER": str(tmp_path / "absent")}
    with cgroups.pids_limited_or_skip(60) as cgroup:
        done = subprocess.run(cgroup.around([*LOADLINE, "doctor", "--json"]), env=environment, capture_output=True)
    [check] = [check for check in json.loads(done.stdout)["checks"] if check["name"] == "processes"]
    assert check["state"] == "failed"
    assert "pids.max of 60" in check["found"]
    assert "--pids-limit" in check["fix"]
