"""How the files of `upload` steps get from a submission or a policy entry to an attempt."""

import base64
import unicodedata

import pytest

from apps.configuration.policy_file import export as policy_export
from apps.core.db import clock
from apps.core.errors import Invalid
from apps.core.failures import ErrorKind, Failure
from apps.jobs.models import Job
from apps.jobs.scheduling.claims import claim_job
from apps.jobs.trials import services as trials
from apps.jobspec.assets import select_uploads
from apps.jobspec.work import Work
from tests.apps.configuration.support import apply, save
from tests.apps.jobs.test_api import multipart, problem
from tests.apps.jobs.test_recurring import YEARLY, fire
from tests.support.factories.recordings import change, export
from tests.support.factories.records import PAGE, Api, finish

DATA = b"\0\xffrows"
ASSETS = {"out/März.csv": base64.b64encode(DATA).decode(), "unused.txt": ""}


def upload(*names):
    return {"do": "upload", "selector": "input", "files": list(names)}


JOB = {"url": PAGE, "steps": [upload("out/März.csv")], "assets": ASSETS}


@pytest.fixture
def api(admin, host):
    return Api(admin)


def assert_uploads_the_file(claim):
    assert (claim.spec.uploads, claim.spec.bundle) == ({"out/März.csv": DATA}, None)


def test_an_attempt_and_its_retry_get_the_file_and_serve_nothing_to_the_page(api, group):
    job = api.call("POST", "jobs/batch", [JOB]).json()["results"][0]["job"]
    assert api.call("GET", f"jobs/{job['id']}/input").json()["asset_bytes"] == {"out/März.csv": 6, "unused.txt": 0}
    assert_uploads_the_file(claim := claim_job(group))
    finish(claim, failure=Failure(ErrorKind.APPLICATION, "step_failed", "No."))
    assert api.call("POST", f"jobs/{job['id']}/retry?confirm=true").status_code == 202
    assert_uploads_the_file(claim_job(group))


def test_multipart_takes_a_name_as_macos_writes_it(api, group):
    steps = b'[{"do": "upload", "selector": "input", "files": ["out/M\\u00e4rz.csv"]}]'
    name = unicodedata.normalize("NFD", "./out/März.csv")
    parts = [("url", "", PAGE.encode()), ("steps", "", steps), ("assets", name, DATA)]
    assert api.post("/api/v1/jobs", **multipart(*parts)).status_code == 202
    assert_uploads_the_file(claim_job(group))


def test_another_file_under_the_same_idempotency_key_is_a_conflict(api):
    key = {"Idempotency-Key": "k"}
    assert api.call("POST", "jobs", JOB, **key).status_code == 202
    other = api.call("POST", "jobs", JOB | {"assets": ASSETS | {"out/März.csv": ""}}, **key)
    assert problem(other)[1] == "idempotency_conflict"


@pytest.mark.parametrize(
    ("fields", "path"),
    [
        ({"steps": [upload("unused.txt"), upload("unused.txt", "/etc/hostname")]}, "steps[1].files[1]"),
        ({"steps": [upload("../unused.txt")]}, "steps[0].files[0]"),
        ({"steps": [upload()]}, "steps[0].files"),
        ({"assets": {}}, "steps[0].files[0]"),
        ({"steps": [], "recording": export(change("C:\\fakepath\\cv.pdf", "input"))}, "recording.steps[0].value"),
        ({"url": None, "steps": [], "params": {}}, "assets"),
    ],
)
def test_a_file_that_is_not_an_asset_is_refused(api, fields, path):
    assert problem(api.call("POST", "jobs", JOB | fields)) == (400, "invalid", path)
    assert not Job.objects.exists()


def test_a_recurring_job_uploads_its_asset(admin, group):
    save(admin, "recurring_jobs", "nightly", **{"class": "default", "cron": YEARLY, "job": JOB})
    assert fire() == [(None, "queued", None)]
    assert_uploads_the_file(claim_job(group))


@pytest.mark.parametrize(
    "job", [JOB, JOB | {"steps": [], "recording": export(change("C:\\fakepath\\out/März.csv", "input"))}]
)
def test_a_representative_job_survives_an_export_and_uploads_in_a_trial(admin, host, group, job):
    row = save(admin, "classes", "default", representative=job, safe_to_rehearse=True)
    exported = policy_export.to_yaml(policy_export.get_policy(admin))
    assert not any(entry.changed for entry in apply(admin, exported))
    (trial,) = trials.submit_to_host(host, trials.build_workload(row), [trials.TrialJobSpec(clock.now(), 60, 30, None)])
    assert select_uploads(Work.model_validate(trial.input.work), trial.input.read_assets()) == {"out/März.csv": DATA}


def test_a_login_cannot_upload(admin, host):
    login = {"url": PAGE, "logged_in": "#account", "steps": [upload("key.pem")]}
    with pytest.raises(Invalid, match=r"login\.steps\[0\]\.files\[0\]: A login has no `assets`"):
        save(admin, "classes", "default", login=login)
