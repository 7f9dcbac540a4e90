"""A host joins a fleet only with its schema, keys and storage, and is ready only once it has done a job."""

import shutil

import pytest

from tests.support.fleet import Fleet
from tests.support.servers.aws import SECRET
from tests.support.servers.s3 import BUCKET
from tests.support.system import PATIENCE_S, System, free_port
from tests.support.waiting import until

STATE = ("fleet_host", "policies_release", "django_q_ormq", "core_event", "core_installation", "core_keyring")
WORKER = ("worker", "--host", "odd")


@pytest.fixture(scope="module")
def fleet():
    with Fleet() as running:
        running.sql("INSERT INTO django_q_ormq (key, payload) VALUES ('groups:odd', 'a task')")
        yield running


def refusal(fleet, command, env=None):
    """Run the command on a new machine, assert that it fails and changes nothing, and return its one line of error."""

    def state():
        return [fleet.sql(f"SELECT * FROM {table}") for table in STATE], fleet.storage.keys()

    before = state()
    done = fleet.machine(env).cli(*command, check=False)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1), done.stderr
    assert SECRET not in done.stderr
    assert state() == before
    return done.stderr


@pytest.mark.parametrize("part", ["worker", "web"])
@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("LOADLINE_SECRET_KEY", "another", "secret key is not the fleet's"),
        ("LOADLINE_ENCRYPTION_KEYS", "only-here", "an encryption key that others lack: loadline web"),
        ("LOADLINE_STORAGE_URL", "", "another storage than the fleet's: its data folder"),
        ("LOADLINE_STORAGE_URL", "another prefix", "another storage than the fleet's: the one in"),
    ],
)
def test_a_machine_that_differs_is_refused(fleet, part, name, value, reason):
    value = fleet.storage.url(f"{BUCKET}/other") if value == "another prefix" else value
    command = WORKER if part == "worker" else ("web", "--bind", f"127.0.0.1:{free_port()}")
    error = refusal(fleet, command, {name: value})
    assert reason in error
    assert f"Set {name}" in error


def test_a_command_does_not_seal_with_another_key(fleet):
    error = refusal(fleet, ("identity", "secret", "shop", "pin"), {"LOADLINE_SECRET_KEY": "another"})
    assert "secret key is not the fleet's" in error


def test_a_bad_storage_url_is_one_line(fleet):
    assert "LOADLINE_STORAGE_URL must" in refusal(fleet, WORKER, {"LOADLINE_STORAGE_URL": f"s3://a:{SECRET}/b@c"})


def test_a_worker_older_than_the_schema_is_refused(fleet):
    fleet.sql("INSERT INTO django_migrations (app, name, applied) VALUES ('jobs', '9999_future', now())")
    try:
        assert "from a newer Loadline (it has jobs.9999_future). Upgrade this one" in refusal(fleet, WORKER)
    finally:
        fleet.sql("DELETE FROM django_migrations WHERE name = '9999_future'")


def test_a_worker_newer_than_the_schema_is_refused(fleet):
    (applied,) = fleet.sql("DELETE FROM django_migrations WHERE app = 'sessions' RETURNING app, name")
    try:
        assert "schema is older than this Loadline" in refusal(fleet, WORKER)
    finally:
        fleet.sql("INSERT INTO django_migrations (app, name, applied) VALUES (%s, %s, now())", applied)


def test_web_starts_again_while_the_storage_is_away(fleet):
    fleet.web.terminate()
    assert fleet.web.wait(PATIENCE_S) == 0
    fleet.storage.relay.refuse()
    try:
        assert "without having checked" in fleet.front.output_of(fleet.start_web())
    finally:
        fleet.storage.relay.heal()


@pytest.mark.acceptance
def test_one_machine_may_delete_its_artifacts_and_moves_only_on_purpose():
    with System() as system:
        assert system.stop() == 0
        shutil.rmtree(system.data / "artifacts")
        assert system.start().shown("First job").endswith(".png")
        assert system.stop() == 0
        system.env["LOADLINE_STORAGE_URL"] = (system.root / "shared").as_uri()
        (error,) = system.cli("up", "--port", system.port, check=False).stderr.splitlines()
        assert "run `loadline adopt storage`" in error
        system.cli("adopt", "storage")
        assert system.start().shown("First job").endswith(".png")
        assert list(system.root.glob("shared/*/*"))


@pytest.mark.acceptance
def test_a_worker_waits_for_what_it_needs_and_is_ready_after_a_real_job():
    with Fleet(web=False) as fleet:
        fleet.stop_database()
        worker = fleet.start_worker("early")
        until(lambda: "Waiting to join. Cannot reach the database" in worker.output, PATIENCE_S)
        fleet.start_database()
        until(lambda: "Waiting to join. The database has not been set up" in worker.output, PATIENCE_S)
        worker.relay.refuse()
        fleet.start_web()
        fleet.storage.relay.refuse()
        worker.relay.heal()
        until(lambda: "Waiting to join. The artifacts' storage is unreachable" in worker.output, PATIENCE_S)
        assert len(fleet.workers["early"].output_of(worker.process).splitlines()) == 3
        assert fleet.api.get("hosts").json()["results"] == []

        with fleet.storage.refusing_writes():
            fleet.storage.relay.heal()
            until(lambda: fleet.api.get("hosts/early").json().get("note"), PATIENCE_S)
            host = fleet.api.get("hosts/early").json()
            assert (host["state"], host["ready_at"], host["stages_s"]) == ("starting", None, {})
            assert "storage is unreachable or refusing: it answers AccessDenied" in host["note"]
            assert fleet.api.get(f"{fleet.url}/readyz").status_code == 503

        fleet.wait_ready("early")
        host = fleet.api.get("hosts/early").json()
        assert host["note"] == ""
        assert {stage for stage, took in host["stages_s"].items() if took > 0} == {
            *("join", "workers", "browser", "first_job")
        }
        assert fleet.sql(
            """
            SELECT job.finished_at <= host.ready_at FROM jobs_job job JOIN fleet_host host ON host.id = trial_host_id
            WHERE job.state = 'succeeded'
            """
        ) == [(True,)]
        assert SECRET not in fleet.output
