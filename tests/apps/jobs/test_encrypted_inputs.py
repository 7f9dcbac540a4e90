"""What people submit is encrypted in the database, survives a key rotation, and fails clearly if its key is lost."""

import base64
import threading

import pytest
from django.core.management import call_command
from django.db import transaction
from django.db.models.functions import Now

from apps.configuration import key_rotation as configuration_key_rotation
from apps.configuration.policy_file import export as policy_export
from apps.core.db import raw_sql
from apps.core.errors import Conflict, IdempotencyConflict, Invalid
from apps.core.fields import Undecryptable
from apps.core.models import Installation
from apps.fleet import encryption_keys
from apps.identities.models import Identity
from apps.jobs import key_rotation, recurring
from apps.jobs.admission import parsing as job_parsing
from apps.jobs.models import Job, JobInput, RecurringJob
from apps.jobs.scheduling.claims import claim_job
from apps.jobs.trials import services as trials
from apps.notifications.queue import dispatch
from apps.policies.models import WorkloadClass
from tests.support.entries import save_entry
from tests.support.factories.records import PAGE, Api, add_group, add_host, create_system, finish, submit
from tests.support.plaintext import tables_holding
from tests.support.racing import race
from tests.support.waiting import until

PRIVATE = "private-words"
TYPING = {"do": "fill", "selector": "#password", "value": f"{PRIVATE} typed"}
VISIT = {
    "url": f"https://name:{PRIVATE}@site.example/{PRIVATE}?key={PRIVATE}",
    "headers": {"Authorization": PRIVATE, "Cookie": f"id={PRIVATE}"},
    "steps": [TYPING],
    "webhook": f"https://hooks.example/{PRIVATE}",
}
DOCUMENT = {"html": f"<p>{PRIVATE} é", "assets": {f"{PRIVATE}.css": base64.b64encode(PRIVATE.encode()).decode()}}
IN_POLICY = {"url": f"{PAGE}?key={PRIVATE}", "headers": {"Authorization": PRIVATE}}
LOGIN = {"url": PAGE, "steps": [TYPING], "logged_in": "#account"}


@pytest.fixture
def stored(admin, host, settings):
    """One of each kind of input, encrypted with the key `old`."""
    settings.ENCRYPTION_KEYS = "old".split
    save_entry("classes", admin, {"name": "default", "representative": IN_POLICY, "login": LOGIN})
    save_entry("recurring_jobs", admin, {"name": "nightly", "class": "default", "cron": "0 3 * * *", "job": IN_POLICY})
    return submit(key="visit", **VISIT), submit(**DOCUMENT)


def assert_readable(host):
    visit, document = (claim_job(add_group(host)).spec for _ in range(2))
    assert (visit.work.url, visit.work.headers) == (VISIT["url"], VISIT["headers"])
    assert document.bundle.html == DOCUMENT["html"].encode()
    assert document.bundle.assets == {f"{PRIVATE}.css": PRIVATE.encode()}
    assert JobInput.objects.get(encrypted_webhook__isnull=False).webhook == VISIT["webhook"]
    assert WorkloadClass.objects.values_list("representative", "login").get() == (IN_POLICY, LOGIN)
    assert RecurringJob.objects.get().job == IN_POLICY


def test_no_table_holds_an_input_as_plain_text(stored, host):
    assert_readable(host)
    RecurringJob.objects.update(next_at=Now())
    assert recurring.fire_due()
    rehearsal = trials.build_workload(WorkloadClass.objects.get())
    trials.submit_to_host(host, rehearsal, [trials.TrialJobSpec(stored[0].created_at, 60, 30, None)] * 2)
    assert JobInput.objects.count() == 5
    assert tables_holding(raw_sql.fetch_all, PRIVATE) == []
    assert tables_holding(raw_sql.fetch_all, "nightly") != []


def test_the_api_shows_an_input_as_before(stored, admin):
    visit, document = (Api(admin).call("GET", f"jobs/{job.pk}/input").json() for job in stored)
    assert visit["url"].startswith("https://***@site.example/")
    assert visit["headers"] == {"Authorization": "***", "Cookie": "***"}
    assert (document["html_bytes"], document["asset_bytes"]) == (19, {f"{PRIVATE}.css": 13})


def test_the_stored_digest_confirms_no_guess_and_still_tells_requests_apart(stored, settings):
    guess = job_parsing.parse_submission(
        job_parsing.Upload({"class": "default", **VISIT}), stored[0].workload_class.limits
    ).digest()
    assert stored[0].request_digest != guess
    assert submit(key="visit", **VISIT) == stored[0]
    with pytest.raises(IdempotencyConflict):
        submit(key="visit", **VISIT | {"headers": {"Authorization": "another"}})
    settings.SECRET_KEY, settings.ENCRYPTION_KEYS = "a new one", ["old", settings.SECRET_KEY].copy
    assert submit(key="visit", **VISIT) == stored[0]


def test_a_repetitive_document_is_stored_small(host):
    assert len(submit(html="<tr><td>Row</td></tr>" * 50_000).input.encrypted_html) < 10_000


def test_after_a_rotation_the_new_key_alone_opens_everything(stored, admin, host, settings, monkeypatch):
    monkeypatch.setattr(key_rotation, "BATCH_SIZE", 1)
    settings.ENCRYPTION_KEYS = "new old".split
    assert configuration_key_rotation.reencrypt_all(admin).unreadable == []
    settings.ENCRYPTION_KEYS = "new".split
    assert_readable(host)


def test_a_rotation_names_what_a_lost_key_encrypted_and_leaves_it_for_that_key(stored, admin, host, settings):
    settings.ENCRYPTION_KEYS = "new".split
    encryption_keys.adopt(admin)
    assert [
        name for name in configuration_key_rotation.reencrypt_all(admin).unreadable if "webhook secret" not in name
    ] == [
        "the representative job of the class default",
        "the login of the class default",
        "the recurring job nightly",
        "the input of 2 jobs",
    ]
    WorkloadClass.objects.get().save()
    settings.ENCRYPTION_KEYS = "new old".split
    assert_readable(host)


def test_with_a_lost_key_jobs_fail_by_name_and_policy_can_be_mended(stored, admin, host, settings):
    settings.ENCRYPTION_KEYS = "new".split
    group, fresh = add_group(host), submit()
    assert finish(claim_job(group)) == fresh
    assert [Job.objects.get(pk=job.pk).error_code for job in stored] == ["cannot_decrypt"] * 2
    assert Api(admin).call("GET", f"jobs/{stored[0].pk}/input").json()["code"] == "cannot_decrypt"
    dispatch.dispatch_events()

    with_login = submit(identity=Identity.objects.create(name="shop", workload_class=fresh.workload_class).name)
    assert claim_job(group) is None
    assert Job.objects.get(pk=with_login.pk).error_code == "cannot_decrypt"
    RecurringJob.objects.update(next_at=Now())
    recurring.fire_due()
    assert "cannot_decrypt" in RecurringJob.objects.get().last_outcomes[0]["message"]

    assert "No encryption key here opens the stored representative job" in str(policy_export.get_policy(admin))
    with pytest.raises(Invalid, match="cannot_decrypt"):
        save_entry("classes", admin, {"name": "default", "representative": dict(fresh.workload_class.representative)})
    mended = save_entry("classes", admin, {"name": "default", "representative": {"url": PAGE}})
    assert mended.representative == {"url": PAGE}
    assert isinstance(mended.login, Undecryptable)
    assert save_entry("classes", admin, {"name": "default", "login": LOGIN}).login == LOGIN


def submit_trial(host):
    return trials.submit_startup_job(host, WorkloadClass.objects.get())


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("write", [lambda host: submit(), submit_trial], ids=["submitted", "trial"])
def test_a_rotation_waits_for_an_input_that_has_the_old_key(settings, write):
    settings.ENCRYPTION_KEYS = "old".split
    create_system()
    host, written = add_host("one"), threading.Event()

    @transaction.atomic
    def submission():
        write(host)
        written.set()
        until(lambda: raw_sql.fetch_value("SELECT count(*) FROM pg_locks WHERE NOT granted"))

    def rotation():
        until(written.is_set)
        settings.ENCRYPTION_KEYS = "new old".split
        return key_rotation.rewrap_all().count

    assert race(submission, rotation) == [None, 1]
    settings.ENCRYPTION_KEYS = "new".split
    assert JobInput.objects.get().work


def test_a_web_that_missed_the_rotation_keeps_its_key_in_use(admin, settings, caplog):
    settings.ONE_MACHINE, settings.ENCRYPTION_KEYS = False, "new old".split
    configuration_key_rotation.reencrypt_all(admin)
    encryption_keys.ensure_registered()
    assert not caplog.text

    settings.ENCRYPTION_KEYS = "old new".split
    encryption_keys.ensure_registered()
    assert "Restart it with the new key first" in caplog.text
    settings.ENCRYPTION_KEYS = "new".split
    with pytest.raises(Conflict, match="lacks an encryption key"):
        encryption_keys.require_compatible()


def test_migrating_needs_the_systems_keys_and_records_the_one_that_it_uses(admin, settings):
    settings.ENCRYPTION_KEYS = "new".split
    call_command("migrate", check_unapplied=True)
    assert encryption_keys.fingerprint("new") not in Installation.objects.get().keys_in_use
    call_command("migrate", verbosity=0)
    assert encryption_keys.fingerprint("new") in Installation.objects.get().keys_in_use
    settings.SECRET_KEY = "another system's"
    with pytest.raises(Conflict, match=r"secret key is not the fleet's.*The database was not upgraded"):
        call_command("migrate", verbosity=0)
