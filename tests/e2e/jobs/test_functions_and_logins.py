"""Python jobs and logins that expire, on one running system."""

import json
import shutil

import pytest

from apps.core.system.processes import ProcessRef
from tests.support import functions
from tests.support.servers.shop import PASSWORD, Shop
from tests.support.servers.sites import Site
from tests.support.system import System
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance


@pytest.fixture(scope="module")
def shop():
    with Site() as site:
        yield Shop(site)


@pytest.fixture(scope="module")
def system(shop):
    policy = {
        "routes": [{"name": "default", "allow_private": [shop.site.address]}],
        "classes": [
            {"name": "scripted", "function": "ours:waits_or_blocks", "timeout_s": 100},
            {"name": "threaded", "function": "ours:fills_its_threads"},
            {"name": "orders", "login": shop.login(), "timeout_s": 100},
        ],
        "identities": [{"name": "buyer", "class": "orders"}],
    }
    with System() as running:
        (running.data / "functions").mkdir()
        shutil.copy(functions.__file__, running.data / "functions" / "ours.py")
        running.cli("apply", "-", input=json.dumps(policy))
        yield running


def start(system, **job):
    response = system.api.post("jobs", json=job)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def end_of(system, job_id):
    job = system.api.get(f"jobs/{job_id}", headers={"Prefer": "wait=100"}).json()
    assert job["state"] not in ("queued", "running")
    return job


def test_a_function_that_blocks_times_out_alone_and_holds_no_slot(system, shop):
    site, released = shop.site, []
    quick = site.add("/quick", "<title>Quick</title><h1>Here</h1>")
    held = site.add("/held", lambda visit: until(lambda: released, 100) and "<title>Held</title><h1>Here</h1>")
    other_class = start(system, url=held, output="content", timeout_s=100)
    same_class = start(system, params={"url": held}, repeatable=True, **{"class": "scripted"})
    until(lambda: len(site.visits_to("/held")) == 2, 100)

    blocked = end_of(system, start(system, params={"url": quick, "blocks": True}, **{"class": "scripted"}))
    assert (blocked["error"]["kind"], len(blocked["attempts"])) == ("timeout", 1)
    assert "await" in blocked["error"]["message"]
    released.append(True)

    untouched, again = end_of(system, other_class), end_of(system, same_class)
    assert (untouched["state"], len(untouched["attempts"])) == ("succeeded", 1)
    assert untouched["attempts"][0]["group"] != blocked["attempts"][0]["group"]
    assert (again["result"], len(again["attempts"])) == ({"title": "Held"}, 2)
    until(lambda: not system.api.get("leases?live=true").json()["results"])


def test_threads_that_outlive_their_job_cost_only_their_worker(system):
    job = end_of(system, start(system, params={}, timeout_s=8, **{"class": "threaded"}))
    assert job["error"]["code"] == "timeout"
    group = f"groups/{job['attempts'][0]['group']}"
    until(lambda: system.api.get(group).json()["state"] == "closed")
    [[[worker, *_]]] = system.sql("SELECT processes FROM fleet_group WHERE reason = 'function_overran'")
    until(lambda: not ProcessRef(*worker).find())


def test_an_identity_logs_in_when_it_must_and_never_after_a_failure(system, shop):
    def report():
        job = {"class": "orders", "identity": "buyer", "url": shop.site.url("/account")}
        return system.api.post("pdf", json=job)

    def set_password(value):
        system.api.put("identities/buyer/secrets/password", json={"value": value}).raise_for_status()

    set_password(PASSWORD)
    assert [report().status_code for _ in range(2)] == [200, 200]
    assert shop.tries == 1

    shop.sessions.clear()
    set_password("an-old-password")
    assert [report().json()["code"] for _ in range(3)] == ["login_required"] * 3
    assert shop.tries == 2

    set_password(PASSWORD)
    assert report().status_code == 200
    assert shop.tries == 3
