import contextlib
import hashlib
import json
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.fleet import Fleet
from tests.support.shop import Shop
from tests.support.system import LOADLINE, PATIENCE_S, System
from tests.support.waiting import until


def run(api, **job):
    done = api.post("jobs", json=job, headers={"Prefer": "wait=60"}).json()
    assert done["state"] == "succeeded", done
    return done


@contextlib.contextmanager
def busy(api, done):
    stop = threading.Event()

    def produce():
        while not stop.is_set():
            done.append(run(api, html=f"<h1>{len(done)}</h1>", output="screenshot"))

    with ThreadPoolExecutor(1) as pool:
        producing = pool.submit(produce)
        try:
            until(lambda: done or producing.done(), PATIENCE_S)
            yield
        finally:
            stop.set()
        producing.result()


def files_of(api, jobs):
    artifacts = (it for job in jobs for it in api.get(f"jobs/{job['id']}").json()["artifacts"])
    return [api.get(api.base_url.join(it["url"])).raise_for_status().content for it in artifacts]


def contents(folder):
    return {
        path: (stat.st_mode, stat.st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).digest())
        for path in (folder, *folder.rglob("*"))
        if (stat := path.stat())
    }


def test_a_busy_system_is_backed_up_and_restored_with_its_keys():
    done = []
    with System() as old, System(up=False) as new:
        with busy(old.api, done):
            earlier = list(done)
            old.cli("backup", file := old.root / "nightly.backup", "--without-browsers")
        refused = new.cli("restore", file, "--json", check=False)
        assert (refused.returncode, json.loads(refused.stdout)["error"]["code"]) == (1, "keys_missing")
        new.cli("restore", file, "--keys", old.data)
        assert {path.read_bytes() for path in (new.data / "artifacts").glob("*/*")} >= set(files_of(old.api, earlier))


@pytest.mark.acceptance
@pytest.mark.timeout(480)
def test_a_busy_system_moves_to_a_fleet_beside_it_and_back(site):
    shop, done = Shop(site), []
    with System() as old, Fleet(web=False, env={"LOADLINE_SECRET_KEY": ""}) as fleet, System(up=False) as back:
        policy = {
            "routes": [{"name": "default", "allow_private": [site.address]}],
            "identities": [{"name": "shop", "class": "default"}],
        }
        old.cli("apply", "-", input=json.dumps(policy))
        old.api.put("identities/shop/session", json=shop.session(is_live=True)).raise_for_status()
        old.cli("rotate-key")
        file = old.root / "nightly backup"
        with busy(old.api, done):
            earlier = list(done)
            told = old.cli("backup", file).stdout
        assert f"{old.data}/secret-key\n  {old.data}/encryption-keys" in told
        groups = old.sql("SELECT id, processes, folder FROM fleet_group WHERE state = 'active'")

        refused = fleet.cli("restore", file, "--json", check=False)
        assert (refused.returncode, json.loads(refused.stdout)["error"]["code"]) == (1, "keys_missing")
        assert not fleet.front.data.exists()
        assert json.loads(fleet.cli("restore", file, "--keys", old.data, "--json").stdout)["restored"]

        fleet.start_web()
        # The same name on the same machine, where the old host still runs.
        fleet.front.start_worker("local")
        with fleet.front.client(old.api.headers["Authorization"].split()[1]) as api:
            assert files_of(api, earlier) == files_of(old.api, earlier) != []
            until(lambda: api.get("hosts/local").json()["state"] == "ready", PATIENCE_S)
            visit = run(api, identity="shop", url=site.url("/account"), output="content")
            assert b"Your account" in files_of(api, [visit])[0]
        assert not old.sql("SELECT FROM fleet_group WHERE reason IN ('worker_died', 'browser_died')")
        assert groups and all(Path(folder).is_dir() for *_, folder in groups)
        run(old.api, html="<h1>Still here</h1>")
        assert old.sql("SELECT actor FROM core_event WHERE kind = 'system.backed_up'") == [("admin",)]
        assert old.stop() == 0

        arguments = [*LOADLINE, "backup", "-", "--without-browsers"]
        with subprocess.Popen(arguments, env=fleet.front.env, stdout=subprocess.PIPE) as backing_up:
            arguments = [*LOADLINE, "restore", "-", "--keys", fleet.front.data, "--take-over"]
            subprocess.run(arguments, env=back.env, stdin=backing_up.stdout, check=True, timeout=2 * PATIENCE_S)
        assert backing_up.returncode == 0
        kept = {path.read_bytes() for path in (back.data / "artifacts").glob("*/*")}
        assert any(b"Your account" in it for it in kept)
        assert len(kept) > len(earlier)


def test_neither_creates_a_system_nor_touches_a_newer_data_folder():
    with System(up=False) as system:
        assert "There is no system" in system.cli("backup", "file", check=False).stderr
        assert not system.data.exists()
        (system.data / "postgres").mkdir(parents=True)
        (system.data / "format").write_text("2\n")
        before = contents(system.data)
        for command in (["backup", "file"], ["restore", "-"], ["up"], ["migrate"]):
            refused = system.cli(*command, check=False)
            assert (refused.returncode, "has format '2'" in refused.stderr) == (1, True)
        assert contents(system.data) == before
        assert not (system.root / "file").exists()
