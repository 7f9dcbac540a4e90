"""`loadline backup` and `loadline restore`, on running systems and fleets."""

import contextlib
import hashlib
import json
import os
import pty
import select
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from tests.support import database_template
from tests.support.fleet import Fleet
from tests.support.servers.s3 import BUCKET
from tests.support.servers.shop import Shop
from tests.support.system import LOADLINE, PATIENCE_S, System
from tests.support.waiting import until

PASSPHRASE = "correct horse battery staple"
WITH_PASSPHRASE = {"LOADLINE_BACKUP_PASSPHRASE": PASSPHRASE}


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
    artifacts = (artifact for job in jobs for artifact in api.get(f"jobs/{job['id']}").json()["artifacts"])
    return [api.get(api.base_url.join(artifact["url"])).raise_for_status().content for artifact in artifacts]


def contents(folder):
    return {
        path: (stat.st_mode, stat.st_mtime_ns, path.is_file() and hashlib.sha256(path.read_bytes()).digest())
        for path in (folder, *folder.rglob("*"))
        if (stat := path.stat())
    }


def test_a_busy_system_is_backed_up_and_restored_with_the_passphrase_alone():
    done = []
    with System(env=WITH_PASSPHRASE) as old, System(up=False) as new:
        old.cli("rotate-key")
        with busy(old.api, done):
            earlier = list(done)
            made = old.cli("backup", file := new.root / "nightly.backup", "--without-browsers", "--json")
        assert (json.loads(made.stdout)["success"], json.loads(made.stdout)["keep_also"]) == (True, [])
        assert "\nloadline_backup_age_seconds " in old.api.get(f"{old.url}/metrics").text
        assert PASSPHRASE not in f"{made.stdout} {made.stderr} {old.sql('SELECT data FROM core_event')}"
        assert not any(map(has_passphrase, psutil.Process(old.launcher.pid).children(recursive=True)))

        for passphrase, code in ((None, "keys_missing"), ("", "invalid"), ("another passphrase", "wrong_passphrase")):
            if passphrase is not None:
                new.env["LOADLINE_BACKUP_PASSPHRASE"] = passphrase
            refused = new.cli("restore", file, "--json", check=False)
            assert (refused.returncode, json.loads(refused.stdout)["error"]["code"]) == (1, code)
        new.env |= WITH_PASSPHRASE | {"LOADLINE_SECRET_KEY": "a key made for the new machine"}
        assert "LOADLINE_SECRET_KEY does not match" in new.cli("restore", file, check=False).stderr
        secret, [encryption] = old.database.stored_keys()
        printed = new.cli("restore", file, "--print-keys").stdout
        assert printed == f"LOADLINE_SECRET_KEY={secret}\nLOADLINE_ENCRYPTION_KEYS={encryption}\n"
        assert not new.data.exists()

        del new.env["LOADLINE_SECRET_KEY"]
        new.cli("restore", file)
        assert new.database.stored_keys() == (secret, [encryption])
        assert {path.read_bytes() for path in (new.data / "artifacts").glob("*/*")} >= set(files_of(old.api, earlier))


def has_passphrase(process):
    with contextlib.suppress(psutil.Error):
        return any(PASSPHRASE in value for value in process.environ().values())


def at_a_terminal(system, arguments, answers, **streams):
    """Run a command with a controlling terminal, and answer its prompts. Return its status and what it showed."""
    ours, theirs = pty.openpty()
    attach = "import fcntl, os, sys, termios; fcntl.ioctl(2, termios.TIOCSCTTY, 0); os.execv(sys.argv[1], sys.argv[1:])"
    command = [sys.executable, "-c", attach, *LOADLINE, *arguments]
    streams = {"stdin": theirs, "stdout": theirs, "stderr": theirs} | streams
    shown, answers = b"", list(answers)
    with subprocess.Popen(command, env=system.env, start_new_session=True, **streams) as process, os.fdopen(ours):
        os.close(theirs)
        with contextlib.suppress(OSError):  # reading fails once the command has closed the terminal
            while select.select([ours], [], [], PATIENCE_S)[0] and (more := os.read(ours, 4096)):
                shown += more
                if shown.endswith(b": ") and b"Passphrase" in shown.splitlines()[-1]:
                    os.write(ours, f"{answers.pop(0)}\n".encode())
        process.wait(PATIENCE_S)
    assert not answers, shown
    return process.returncode, shown.decode()


@pytest.mark.acceptance
def test_a_terminal_is_asked_for_the_passphrase_while_the_backup_goes_through_a_pipe():
    with System(up=False) as old, System(up=False) as new:
        database_template.copy_to(old.database)
        old.cli("token", "admin")
        file = old.root / "backup"
        for answers, complaint in (([""], "No passphrase"), (["short"], "too short"), ([PASSPHRASE, "typo"], "differ")):
            status, shown = at_a_terminal(old, ["backup", file], answers)
            assert (status, complaint in shown, list(old.root.glob("*backup*"))) == (1, True, [])
        with file.open("wb") as out:
            status, shown = at_a_terminal(old, ["backup", "-"], [PASSPHRASE] * 2, stdout=out)
        assert (status, PASSPHRASE in shown) == (0, False), shown
        with file.open("rb") as source:
            status, shown = at_a_terminal(new, ["restore", "-"], [PASSPHRASE], stdin=source)
        assert (status, "Restored" in shown) == (0, True), shown
        assert new.database.stored_keys() == old.database.stored_keys()


@pytest.mark.acceptance
def test_a_fleet_is_restored_with_the_passphrase_alone_and_outlives_its_storage_marker():
    with System(env=WITH_PASSPHRASE) as old, Fleet(web=False, env={"LOADLINE_SECRET_KEY": ""}) as fleet:
        old.cli("rotate-key")
        job = run(old.api, html="<h1>Kept</h1>", output="content")
        old.cli("backup", file := old.root / "backup", "--without-browsers")
        fleet.front.env |= WITH_PASSPHRASE
        assert "--print-keys" in fleet.cli("restore", file).stdout
        shutil.rmtree(fleet.front.data)  # as when the restore ran in a container
        fleet.front.env |= dict(line.split("=") for line in fleet.cli("restore", file, "--print-keys").stdout.split())
        fleet.start_web()
        with fleet.front.client(old.api.headers["Authorization"].split()[1]) as api:
            assert files_of(api, [job]) == files_of(old.api, [job]) != []

        # A lifecycle rule has expired the marker, and a worker has died during an upload.
        s3 = fleet.storage.client
        [marker] = (key for key in fleet.storage.keys() if key.endswith("loadline-storage"))  # noqa: SIM118
        s3.delete_object(Bucket=BUCKET, Key=marker)
        s3.create_multipart_upload(Bucket=BUCKET, Key=min(fleet.storage.keys()))
        fleet.cli("backup", old.root / "second", "--without-browsers")
        fleet.front.start_worker("local")
        until(lambda: not s3.list_multipart_uploads(Bucket=BUCKET).get("Uploads"), PATIENCE_S)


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
            unconfirmed = old.cli("backup", file, check=False)
        assert unconfirmed.returncode == 3
        old.cli(*unconfirmed.stderr.split("`")[1].split()[1:])
        printed = unconfirmed.stdout
        assert f"{old.data}/secret-key\n  {old.data}/encryption-keys" in printed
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
        assert old.sql("SELECT actor FROM core_event WHERE kind = 'system.keys_confirmed'") == [("admin",)]
        assert old.stop() == 0

        arguments = [*LOADLINE, "backup", "-", "--without-browsers"]
        with subprocess.Popen(arguments, env=fleet.front.env | WITH_PASSPHRASE, stdout=subprocess.PIPE) as backing_up:
            arguments = [*LOADLINE, "restore", "-", "--keys", fleet.front.data, "--take-over"]
            subprocess.run(arguments, env=back.env, stdin=backing_up.stdout, check=True, timeout=2 * PATIENCE_S)
        assert backing_up.returncode == 0
        kept = {path.read_bytes() for path in (back.data / "artifacts").glob("*/*")}
        assert any(b"Your account" in content for content in kept)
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
