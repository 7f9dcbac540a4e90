"""Follow docs/deployment.md: two hosts behind nginx, single sign-on, a backup under load, and a restore.

The settings, the units' commands, nginx's files and the page's commands are the shipped ones, with this machine's names
and ports. It needs nginx and openssl.
"""

import asyncio
import base64
import contextlib
import hashlib
import json
import os
import re
import secrets
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest
from playwright.async_api import async_playwright

from tests.support import deployment
from tests.support.deployment import Nginx, documented_commands, replaced
from tests.support.fleet import Fleet
from tests.support.servers.oidc import Provider
from tests.support.servers.shop import PASSWORD, Shop
from tests.support.system import PATIENCE_S, free_port, status_of
from tests.support.waiting import until

pytestmark = [
    pytest.mark.acceptance,
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore::authlib.deprecate.AuthlibDeprecationWarning"),  # the provider's
]

ADMIN_PASSWORD, SECRET_KEY = secrets.token_hex(16), secrets.token_hex(32)
IDENTITIES = ("shop-1", "shop-2", "shop-3")


class Deployment:
    """An empty database and bucket, nginx, the provider, and machines that have nothing but the page's settings."""

    def __init__(self, fleet, nginx, provider):
        self.fleet, self.nginx, self.provider, self.probes = fleet, nginx, provider, {}
        # Here `loadline` is the superuser's name, and the fleet must do without one.
        for statement in replaced(documented_commands("CREATE ROLE"), {"loadline": "fleet"}).splitlines():
            fleet.sql(statement)

    def settings(self, machine):
        return deployment.settings(
            {
                "https://loadline.example": self.nginx.url,
                "loadline:PASSWORD@db.example/loadline": f"fleet:PASSWORD@127.0.0.1:{machine.relay.port}/fleet",
                "verify-full": "disable",
                "s3://KEY:SECRET@artifacts?endpoint_url=https://s3.example": self.fleet.storage.url(),
                "https://id.example": self.provider.issuer,
                "CLIENT_ID=": f"CLIENT_ID={self.provider.client_id}",
                "CLIENT_SECRET=": f"CLIENT_SECRET={self.provider.client_secret}",
                "SECRET_KEY=": f"SECRET_KEY={SECRET_KEY}",
            }
        )

    def shell(self, commands, input="", folder=None):
        front = self.fleet.front
        env = front.env | self.settings(front) | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
        done = subprocess.run(
            ["sh", "-ec", commands], env=env, cwd=folder or front.root, input=input, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def start(self):
        front = self.fleet.front
        arguments, env = deployment.unit("web", {"8000": self.nginx.web_port})
        front.spawn(*arguments, env=self.settings(front) | env)
        with self.nginx.client() as anyone:
            until(lambda: anyone.get("/healthz").status_code == 200, PATIENCE_S)
        for name in ("one", "two"):
            self.fleet.workers[name] = machine = self.fleet.machine()
            self.probes[name] = free_port()
            arguments, env = deployment.unit("worker", {"%H": name, "8001": self.probes[name]})
            machine.process = machine.spawn(*arguments, env=self.settings(machine) | env)
        until(lambda: all(self.probe(name, "readyz") == 200 for name in self.probes), PATIENCE_S)

    def probe(self, name, path):
        return status_of(f"http://127.0.0.1:{self.probes[name]}/{path}")


@contextlib.contextmanager
def deployed():
    with Nginx() as nginx, Provider(f"{nginx.url}/admin/sso/callback/") as provider, Fleet(web=False) as fleet:
        yield Deployment(fleet, nginx, provider)


def run(api, **job):
    done = api.post("/api/v1/jobs", json=job, headers={"Prefer": "wait=100"}).json()
    assert done.get("state") == "succeeded", done
    return done


def digests(api):
    """Return the SHA-256 of every artifact, fetched by the links that the API gives."""
    hashes, page = {}, "/api/v1/jobs?state=succeeded"
    while page:
        listed = api.get(page).raise_for_status().json()
        for job in listed["results"]:
            for artifact in api.get(f"/api/v1/jobs/{job['id']}").json()["artifacts"]:
                assert artifact["url"].startswith(f"{api.base_url}/")
                content = api.get(artifact["url"]).raise_for_status().content
                assert len(content) == artifact["bytes"] > 0
                hashes[job["id"], artifact["name"]] = hashlib.sha256(content).hexdigest()
        page = listed["next"]
    return hashes


async def watch_a_job_arrive(system, api, browser_path):
    """Sign in with a browser and watch a job arrive on a live page. Return the browser's cookies."""
    system.provider.add("id-1", preferred_username="person", groups=["platform"])
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=browser_path)
        page = await browser.new_page(ignore_https_errors=True)
        page.set_default_timeout(PATIENCE_S * 1000)
        await page.route(lambda url: httpx.URL(url).host not in ("localhost", "127.0.0.1"), lambda route: route.abort())
        await page.goto(f"{system.nginx.url}/admin/jobs/job/")
        await page.get_by_role("link", name="single sign-on").click()
        await page.fill("input[name=sub]", "id-1")
        async with page.expect_websocket() as opening:
            await page.get_by_role("button", name="Authorize").click()
        socket = await opening.value
        assert socket.url.startswith(f"wss://localhost:{system.nginx.port}/admin/live")
        async with socket.expect_event("framereceived", lambda frame: isinstance(frame, bytes)):
            job = await asyncio.to_thread(run, api, html="<h1>Live</h1>")
        await page.wait_for_selector(f"a[href*='{job['id']}']")
        assert "person@sso" in await page.content()
        return await page.context.cookies(system.nginx.url)


def sign_in(nginx, address, password, claimed="192.0.2.1"):
    with nginx.client(address=address) as browser:
        token = re.search(r'csrfmiddlewaretoken" value="(\w+)"', browser.get("/admin/login/").text)[1]
        form = {"username": "admin", "password": password, "csrfmiddlewaretoken": token}
        return browser.post("/admin/login/", data=form, headers={"Origin": nginx.url, "X-Forwarded-For": claimed})


def check_the_front_door(system, api):
    nginx, monitor = system.nginx, {"Authorization": f"Bearer {system.shell('loadline token monitor')}"}
    assert "max-age" in api.get("/admin/login/").headers["Strict-Transport-Security"]
    assert httpx.get(f"http://localhost:{nginx.plain_port}/a", trust_env=False).next_request.url.scheme == "https"
    by_address = monitor | {"Host": "10.1.2.3:8000"}
    with httpx.Client(base_url=f"http://127.0.0.1:{nginx.web_port}", trust_env=False, timeout=PATIENCE_S) as web:
        assert {web.get(path, headers=by_address).status_code for path in ("/healthz", "/readyz", "/metrics")} == {200}
        assert web.get("/admin/").headers["Location"] == f"{nginx.url}/admin/"

    for number in range(5):
        sign_in(nginx, "127.0.0.2", "wrong", claimed=f"192.0.2.{number}")
    assert sign_in(nginx, "127.0.0.2", ADMIN_PASSWORD, claimed="192.0.2.9").status_code == 429
    assert sign_in(nginx, "127.0.0.3", ADMIN_PASSWORD).status_code == 302

    def with_asset(megabytes):
        return {"html": "<p>Large", "assets": {"large.bin": base64.b64encode(os.urandom(megabytes * 750_000)).decode()}}

    run(api, **with_asset(49))
    assert api.post("/api/v1/jobs", json=with_asset(54)).json()["code"] == "too_large"


def check_a_drain(system, api, site):
    """A host that is told to stop is no longer ready, stays alive, and finishes its job."""
    let_go = threading.Event()
    url = site.add("/held", lambda visit: let_go.wait(PATIENCE_S) and "<p>Done")
    job = api.post("/api/v1/jobs", json={"url": url, "timeout_s": 100}).json()
    until(lambda: site.visits_to("/held"), PATIENCE_S)
    name = api.get(f"/api/v1/jobs/{job['id']}").json()["attempts"][0]["host"]
    system.fleet.workers[name].process.terminate()
    until(lambda: system.probe(name, "readyz") == 503, PATIENCE_S)
    assert system.probe(name, "healthz") == 200
    let_go.set()
    assert system.fleet.workers[name].process.wait(PATIENCE_S) == 0
    done = api.get(f"/api/v1/jobs/{job['id']}").json()
    assert (done["state"], len(done["attempts"])) == ("succeeded", 1)


def test_from_nothing_into_service_and_back_from_a_backup(site, chromium_path, tmp_path):
    shop = Shop(site)
    account = {"url": site.url("/account"), "output": "content", "repeatable": True}

    with deployed() as old, ThreadPoolExecutor(8) as pool:
        old.start()
        old.shell(documented_commands("loadline changepassword"), input=ADMIN_PASSWORD)
        assert "no issues (0 silenced)" in old.shell(documented_commands("loadline apply"))
        token = old.shell("loadline token admin")
        policy = {
            "routes": [{"name": "default", "allow_private": [site.address]}],
            "identities": [{"name": name, "class": "default"} for name in IDENTITIES],
        }
        old.shell("loadline apply -", input=json.dumps(policy))
        with old.nginx.client(token) as api:
            # It is silent for longer than the 60 s that nginx allows by default.
            later = (datetime.now(UTC) + timedelta(seconds=65)).isoformat()
            long_poll = pool.submit(run, api, html="<p>Later", not_before=later)
            cookies = pool.submit(asyncio.run, watch_a_job_arrive(old, api, chromium_path)).result()
            assert {"loadline_session", "loadline_csrf"} <= {cookie["name"] for cookie in cookies if cookie["secure"]}
            check_the_front_door(old, api)
            for name in IDENTITIES:
                old.shell(f"loadline identity secret {name} password", input=PASSWORD)
                login = shop.login()
                run(
                    api,
                    identity=name,
                    url=login["url"],
                    steps=[*login["steps"], {"do": "wait_for", "selector": "#out"}],
                )
            long_poll.result()

            ended, enough = [], threading.Event()

            def load(**job):
                while not enough.is_set():
                    ended.append(run(api, **job))

            jobs = [account | {"identity": name} for name in IDENTITIES]
            jobs += [{"html": f"<h1>{output}</h1>", "output": output} for output in ("screenshot", "pdf", "content")]
            loads = [pool.submit(load, **job) for job in jobs]
            try:
                until(lambda: len(ended) > 60 or any(future.done() for future in loads), 3 * PATIENCE_S)
                before = {job["id"] for job in ended}
                old.shell(documented_commands("loadline backup"), folder=tmp_path)
                assert len(ended) > len(before)
            finally:
                enough.set()
                for future in loads:
                    future.result()
            assert {job["attempts"][0]["host"] for job in ended} == {"one", "two"}
            originals = digests(api)
            check_a_drain(old, api, site)

    with deployed() as new:
        new.shell(documented_commands("loadline restore"), folder=tmp_path)
        new.start()
        with new.nginx.client(token) as api:
            restored = digests(api)
            assert all(restored[key] == originals[key] for key in originals if key[0] in before)
            assert before <= {job for job, _ in restored}
            for name in IDENTITIES:
                (artifact,) = run(api, identity=name, **account)["artifacts"]
                assert "Your account" in api.get(artifact["url"]).text
        assert shop.tries == len(IDENTITIES)
        assert sign_in(new.nginx, "127.0.0.3", ADMIN_PASSWORD).status_code == 302
