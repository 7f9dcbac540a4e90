"""What a released version has stored opens, whole, on the current code.

The release itself makes the data folder and the backup, through its documented commands and API. Every later change
must keep these tests passing: add to them, and take nothing out.
"""

import base64
import io
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import httpx
import pypdf
import pytest
import standardwebhooks

from tests.support import released
from tests.support.plaintext import tables_holding
from tests.support.servers.shop import PASSWORD, Shop
from tests.support.servers.sites import Reply, Site
from tests.support.system import LOADLINE, PATIENCE_S, System, status_of
from tests.support.waiting import until

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(900)]

PRIVATE = "private-words"
ADMIN_PASSWORD = "the password of the admin"
STYLE = f'p::after {{ content: " styled" }} /* {PRIVATE} */'
DOCUMENT = {
    "html": f"<link rel=stylesheet href={PRIVATE}.css><p>Invoice für Zoë</p><!-- {PRIVATE} -->",
    "assets": {f"{PRIVATE}.css": base64.b64encode(STYLE.encode()).decode()},
    "output": "pdf",
}


@dataclass
class Stored:
    """What the release has left, and how it showed it."""

    system: System
    site: Site
    shop: Shop
    backup: Path
    keys: Path
    token: str
    webhook_secret: str
    policy: str
    keyed_request: dict
    finished: dict
    queued: dict
    answers: dict
    files: dict


def policy_for(site, shop):
    private_page = {"url": site.url(f"/page?key={PRIVATE}"), "headers": {"X-Key": PRIVATE}, "output": "content"}
    login = shop.login()
    login["steps"][0]["value"] = PRIVATE
    return {
        "routes": [
            {"name": "default", "allow_private": [site.address]},
            {"name": "proxied", "proxy": f"http://name:{PRIVATE}@{site.address}"},
        ],
        "profiles": [{"name": "madrid", "locale": "es-ES", "timezone": "Europe/Madrid"}],
        "classes": [{"name": "shop", "representative": private_page, "login": login, "timeout_s": 90}],
        "identities": [{"name": "buyer", "class": "shop"}],
        "recurring_jobs": [{"name": "yearly", "class": "shop", "cron": "0 3 29 2 *", "job": private_page}],
        "subscriptions": [{"name": "pager", "webhook": site.url(f"/pager/{PRIVATE}"), "events": ["job.failed"]}],
        "users": [{"name": "on-call", "roles": ["operator"]}],
    }


def submit(api, job, **headers):
    response = api.post("jobs", json=job, headers=headers)
    assert response.is_success, response.text
    return response.json()["id"]


def ended(api, job_id):
    return api.get(f"jobs/{job_id}", headers={"Prefer": "wait=110"}).json()


def download(api, job_id):
    artifacts = api.get(f"jobs/{job_id}").json()["artifacts"]
    return {file["name"]: api.get(api.base_url.join(file["url"])).raise_for_status().content for file in artifacts}


def output_of(api, job_id):
    job = ended(api, job_id)
    assert job["state"] == "succeeded", job
    [content] = download(api, job_id).values()
    return content


def read_all(system, api, paths):
    # Answers name the server, whose port differs on a restored system.
    return {path: json.loads(api.get(path).raise_for_status().text.replace(system.url, "")) for path in paths}


def assert_contains(now, before, where=""):
    """A later version may add fields to an answer, but must keep every one that it had."""
    if isinstance(before, dict):
        assert before.keys() <= now.keys(), where
        for name, value in before.items():
            assert_contains(now[name], value, f"{where}/{name}")
    elif isinstance(before, list):
        assert len(now) == len(before), where
        for index, value in enumerate(before):
            assert_contains(now[index], value, f"{where}/{index}")
    else:
        assert now == before, where


@pytest.fixture(scope="module", params=released.COMMITS)
def stored(request):
    command, env = released.install(request.param), {"LOADLINE_ADMIN_PASSWORD": ADMIN_PASSWORD}
    with Site() as site, System(command=command, env=env, from_nothing=True) as system:
        shop, token = Shop(site), system.token()
        site.add("/page", "<input id=name><p>A page")
        site.add(f"/hook/{PRIVATE}", Reply(status=204))
        site.add(f"/refusing/{PRIVATE}", Reply(status=410))
        site.add(f"/pager/{PRIVATE}", Reply(status=204))
        system.cli("apply", "-", input=json.dumps(policy_for(site, shop)))
        system.cli("identity", "secret", "buyer", "password", input=PASSWORD)
        system.cli("rotate-key")
        visit = {
            "url": f"http://name:{PRIVATE}@{site.address}/page?key={PRIVATE}",
            "headers": {"X-Key": PRIVATE},
            "steps": [{"do": "fill", "selector": "#name", "value": PRIVATE}],
            "output": "screenshot",
            "webhook": site.url(f"/hook/{PRIVATE}"),
        }
        account = {"class": "shop", "identity": "buyer", "url": site.url("/account"), "output": "content"}
        failing = {"url": site.url(f"/late?key={PRIVATE}"), "webhook": site.url(f"/refusing/{PRIVATE}")}
        with system.client(token) as api:
            finished = {
                "visit": submit(api, visit, **{"Idempotency-Key": "first"}),
                "document": submit(api, DOCUMENT | {"wait_until": "load"}, **{"Idempotency-Key": "second"}),
                "account": submit(api, account),
                "failed": submit(api, failing),
            }
            assert [ended(api, job_id)["state"] for job_id in finished.values()] == ["succeeded"] * 3 + ["failed"]
            assert shop.tries == 1
            deliveries = "SELECT count(*) FROM notifications_delivery WHERE ended_at IS NOT NULL"
            until(lambda: system.sql(deliveries) == [(3,)], PATIENCE_S)
            webhook_secret = api.get("webhook-secret").json()["secret"]
            # Even a cancelled measurement has the conditions that keep evidence, and limits approved on it, current.
            measurement = api.post("measurements?confirm=true", json={"class": "shop"}).raise_for_status().json()
            assert api.post(f"measurements/{measurement['id']}/cancel").raise_for_status().json()["stale"] == []
        assert system.stop() == 0

        # With web alone, jobs stay queued.
        web = start_web(system)
        with system.client(token) as api:
            jobs = {"visit": visit | {"repeatable": True}, "document": DOCUMENT, "account": account}
            queued = {name: submit(api, job) for name, job in jobs.items()}
            paths = [f"jobs/{job_id}" for job_id in finished.values()]
            paths += [f"jobs/{job_id}/input" for job_id in (*finished.values(), *queued.values())]
            paths += ["routes/proxied", "profiles/madrid", "classes/shop", "identities/buyer", "users/on-call"]
            answers = read_all(system, api, [*paths, "recurring-jobs/yearly", f"measurements/{measurement['id']}"])
            files = {job_id: download(api, job_id) for job_id in finished.values()}
        assert all(files.values())
        assert "jobs_jobinput" in tables_holding(system.sql, PRIVATE)
        policy = system.cli("export").stdout
        system.cli("backup", backup := system.root / "nightly.backup", "--without-browsers")
        web.terminate()
        web.wait(PATIENCE_S)

        (keys := system.root / "keys").mkdir()
        for name in ("secret-key", "encryption-keys"):
            shutil.copy(system.data / name, keys)
        yield Stored(
            system, site, shop, backup, keys, token, webhook_secret, policy, visit, finished, queued, answers, files
        )


def start_web(system):
    web = system.spawn("web", "--bind", f"127.0.0.1:{system.port}")
    until(lambda: web.poll() is not None or status_of(f"{system.url}/healthz") == 200, PATIENCE_S)
    assert web.poll() is None, system.output_of(web)
    return web


def assert_everything_opens(stored, system):
    web = start_web(system)
    with system.client(stored.token) as api:
        assert_contains(read_all(system, api, stored.answers), stored.answers)
        assert {job_id: download(api, job_id) for job_id in stored.files} == stored.files
        assert submit(api, stored.keyed_request, **{"Idempotency-Key": "first"}) == stored.finished["visit"]
        with_load = DOCUMENT | {"wait_until": "load"}
        assert submit(api, with_load, **{"Idempotency-Key": "second"}) == stored.finished["document"]
    assert "0 created, 0 changed" in system.cli("apply", "-", "--dry-run", input=stored.policy).stdout
    assert_admin_signs_in(system)
    assert tables_holding(system.sql, PRIVATE) == []
    # The queued jobs then run with the new key alone.
    system.cli("rotate-key")
    web.terminate()
    web.wait(PATIENCE_S)
    keys_file = system.data / "encryption-keys"
    keys_file.write_text(keys_file.read_text().splitlines()[0])


def assert_admin_signs_in(system):
    with httpx.Client(base_url=system.url, trust_env=False, timeout=PATIENCE_S, follow_redirects=True) as browser:
        csrf = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', browser.get("/admin/login/").text)[1]
        form = {"username": "admin", "password": ADMIN_PASSWORD, "csrfmiddlewaretoken": csrf, "next": "/admin/"}
        assert browser.post("/admin/login/", data=form).raise_for_status().url.path == "/admin/"


def assert_work_goes_on(stored, system):
    site = stored.site
    site.visits.clear()
    site.add("/late", "<p>It is there now")
    system.start()
    with system.client(stored.token) as api:
        assert output_of(api, stored.queued["visit"]).startswith(b"\x89PNG")
        [visit] = site.visits_to("/page")
        assert (visit.target, visit.headers["X-Key"]) == (f"/page?key={PRIVATE}", PRIVATE)
        [hook] = until(lambda: site.visits_to(f"/hook/{PRIVATE}"), PATIENCE_S)
        payload = standardwebhooks.Webhook(stored.webhook_secret).verify(hook.body, dict(hook.headers))
        assert payload["subject"] == stored.queued["visit"]

        [page] = pypdf.PdfReader(io.BytesIO(output_of(api, stored.queued["document"]))).pages
        assert "".join(page.extract_text().split()) == "InvoicefürZoëstyled"

        # First with the saved session, and then by logging in again with the stored steps and secret.
        assert b"Your account" in output_of(api, stored.queued["account"])
        assert not site.visits_to("/session")
        stored.shop.sessions.clear()
        account = {"class": "shop", "identity": "buyer", "url": site.url("/account"), "output": "content"}
        assert b"Your account" in output_of(api, submit(api, account))
        [login] = site.visits_to("/session")
        assert f"user={PRIVATE}".encode() in login.body

        retried = api.post(f"jobs/{stored.finished['failed']}/retry").raise_for_status().json()["id"]
        assert output_of(api, retried).startswith(b"\x89PNG")

        system.sql("UPDATE jobs_recurringjob SET next_at = now()")
        fired = "SELECT id FROM jobs_job WHERE recurring_job_id IS NOT NULL"
        [(job_id,)] = until(lambda: system.sql(fired), PATIENCE_S)
        assert b"A page" in output_of(api, job_id)
        assert site.visits_to("/page")[-1].headers["X-Key"] == PRIVATE

        api.post("deliveries/resend", json={}).raise_for_status()
        until(lambda: any(b'"job.failed"' in hook.body for hook in site.visits_to(f"/refusing/{PRIVATE}")), PATIENCE_S)

        submit(api, {"url": site.url("/missing")})
        until(lambda: site.visits_to(f"/pager/{PRIVATE}"), PATIENCE_S)
    assert tables_holding(system.sql, PRIVATE) == []


def test_its_backup_restores_and_its_work_goes_on(stored):
    with System(up=False) as system:
        system.cli("restore", stored.backup, "--keys", stored.keys, "--take-over")
        sessions = set(stored.shop.sessions)
        assert_everything_opens(stored, system)
        assert_work_goes_on(stored, system)
    stored.shop.sessions = sessions


def test_its_data_folder_opens_and_its_work_goes_on(stored):
    system, release = stored.system, stored.system.command
    web = start_web(system)
    system.command = LOADLINE
    assert "An older version of Loadline is running" in system.cli("status", check=False).stderr
    web.terminate()
    web.wait(PATIENCE_S)
    refused = system.cli("status", env={"LOADLINE_SECRET_KEY": "the key of another system"}, check=False)
    assert "The database was not upgraded" in refused.stderr
    system.command = release
    assert system.cli("export").stdout == stored.policy

    system.command = LOADLINE
    assert_everything_opens(stored, system)
    assert_work_goes_on(stored, system)
    system.sql("CHECKPOINT")
    tables = system.sql(
        "SELECT relname, pg_relation_filepath(oid) FROM pg_class WHERE relname ~ '^(jobs|policies|notifications)_'"
    )
    on_disk = {name: (system.data / "postgres" / path).read_bytes() for name, path in tables if path}
    assert [name for name, content in on_disk.items() if PRIVATE.encode() in content] == []

    assert system.stop() == 0
    system.command = release
    assert "The database is from a newer Loadline" in system.cli("status", check=False).stderr
