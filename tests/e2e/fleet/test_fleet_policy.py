"""Isolation and identities on two hosts with real browsers, judged from what the site saw."""

import itertools
import json
import secrets
import threading
from collections import Counter, defaultdict
from http.cookies import SimpleCookie
from urllib.parse import parse_qs, urlsplit

import psutil
import pytest

from apps.core.system import processes
from apps.core.system.processes import ProcessRef
from tests.support.servers.proxies import PASSWORD, HttpProxy
from tests.support.servers.sites import Reply, Site
from tests.support.system import System
from tests.support.waiting import until

WAIT = {"Prefer": "wait=110"}
ACCOUNTS = ["shop-1", "shop-2", "shop-3"]
POLICY = """
routes:
  - {name: default, allow_private: ["%s"]}
classes:
  - {name: accounts, timeout_s: 100}
  - {name: payments, isolation: instance, timeout_s: 100}
  - {name: vault, isolation: host, timeout_s: 100}
identities:
  - {name: shop-1, class: accounts}
  - {name: shop-2, class: accounts}
  - {name: shop-3, class: accounts}
  - {name: clerk, class: accounts}
"""


@pytest.fixture(scope="module")
def site():
    with Site() as running:
        yield running


@pytest.fixture(scope="module")
def system(site):
    with System() as running:
        running.cli("apply", "-", input=POLICY % site.address)
        running.start_worker("second")
        until(lambda: groups(running, "second", "context"), 120)
        # On any machine, three jobs at once then need both hosts.
        running.sql("UPDATE fleet_host SET provisional_limit = 2")
        yield running


def groups(system, host, pool):
    listed = system.api.get("groups", params={"host": host, "state": "active"}).json()["results"]
    return [group for group in listed if group["pool"] == pool]


def submit(system, workload_class, url, **fields):
    response = system.api.post("jobs", json={"class": workload_class, "url": url, "output": "content", **fields})
    assert response.status_code == 202, response.text
    return response.json()["id"]


def ended(system, job_ids):
    jobs = [system.api.get(f"jobs/{job_id}", headers=WAIT).json() for job_id in job_ids]
    assert [(job["state"], job["error"]) for job in jobs] == [("succeeded", None)] * len(jobs)
    return jobs


def query(visit):
    return {name: values[0] for name, values in parse_qs(urlsplit(visit.target).query).items()}


def test_thirty_jobs_of_three_identities_never_overlap_within_one_and_run_side_by_side(system, site):
    """The site hands out a single-use token on each visit, and holds each round until all three accounts are in."""
    tokens = {account: secrets.token_hex(8) for account in ACCOUNTS}
    record, all_in = defaultdict(list), threading.Barrier(len(ACCOUNTS))

    def enter(visit):
        account, number = query(visit)["account"], int(query(visit)["number"])
        if SimpleCookie(visit.headers["Cookie"])["token"].value != tokens[account]:
            return Reply("This token has been used.", 403)
        record[account].append(("in", number))
        all_in.wait(90)
        tokens[account] = secrets.token_hex(8)
        page = f"<script src='/leave?account={account}&number={number}'></script>"
        return Reply(page, headers={"Set-Cookie": f"token={tokens[account]}; HttpOnly"})

    def leave(visit):
        record[query(visit)["account"]].append(("out", int(query(visit)["number"])))
        return Reply(content_type="text/javascript")

    url = site.add("/enter", enter)
    site.add("/leave", leave)
    for account in ACCOUNTS:
        (system.root / "cookies.txt").write_text(f"127.0.0.1\tFALSE\t/\tFALSE\t0\ttoken\t{tokens[account]}\n")
        system.cli("identity", "import", account, "cookies.txt")
    job_ids = [
        submit(system, "accounts", f"{url}?account={account}&number={number}", identity=account)
        for account, number in itertools.product(ACCOUNTS, range(10))
    ]
    jobs = ended(system, job_ids)

    in_turn = [(direction, number) for number in range(10) for direction in ("in", "out")]
    assert record == dict.fromkeys(ACCOUNTS, in_turn)
    assert {job["attempts"][0]["host"] for job in jobs} == {"local", "second"}
    assert jobs[9]["attempts"][0]["timings_ms"]["identity_wait"] > 0


def test_a_secret_reaches_the_site_and_no_answer_log_or_table(system, site):
    password = "hush-p@ss wörd"
    system.cli("identity", "secret", "clerk", "password", input=f"{password}\n")
    url = site.add("/login", "<form method=post action=/welcome><input name=password></form>")
    site.add("/welcome", lambda visit: f"<p>You typed {parse_qs(visit.body.decode())['password'][0]}</p>")
    steps = [
        {"do": "fill", "selector": "input", "secret": "password"},
        {"do": "press", "selector": "input", "key": "Enter"},
        {"do": "extract", "selector": "p", "as": "echo"},
    ]
    (job,) = ended(system, [submit(system, "accounts", url, identity="clerk", steps=steps)])

    assert parse_qs(site.visits_to("/welcome")[0].body.decode()) == {"password": [password]}
    assert job["result"]["echo"].startswith("You typed")
    paths = [job["artifacts"][0]["url"], f"jobs/{job['id']}/input", "events?limit=500", "identities/clerk"]
    seen = [json.dumps(job), system.output, *(system.api.get(path).raise_for_status().text for path in paths)]
    seen.append(repr(system.sql("SELECT sealed FROM identities_secret")))
    assert not [text for text in seen if "hush-p" in text]


def test_a_route_takes_its_jobs_through_its_proxy_and_never_around_it(system, other_site):
    url = other_site.add("/", "<p>Inside</p>")
    with HttpProxy(login=("crawler", PASSWORD), connect_ports={443}) as proxy:
        address = f"http://crawler:${{PASSWORD}}@127.0.0.1:{proxy.server_address[1]}"
        route = {"name": "proxied", "region": "local", "allow_private": [other_site.address], "proxy": address}
        policy = {"routes": [route], "classes": [{"name": "proxied", "route": "proxied", "attempts": 2}]}
        system.cli("apply", "-", input=json.dumps(policy), env={"PASSWORD": PASSWORD})
        ended(system, [submit(system, "proxied", url)])
        assert ("GET", url) in proxy.asked

    job = system.api.get(f"jobs/{submit(system, 'proxied', url)}", headers=WAIT).json()
    assert (job["error"]["code"], "proxied" in job["error"]["message"]) == ("proxy_unreachable", True)
    assert [attempt["assignment"]["route"] for attempt in job["attempts"]] == ["proxied"] * 2
    assert len(other_site.visits_to("/")) == 1
    counted = system.api.get("routes/proxied/stats").json()["hour"]
    assert (counted["attempts"], counted["succeeded"], counted["mean_connect_ms"] > 0) == (3, 1, True)
    shown = system.output + system.cli("export").stdout + system.api.get("events?limit=500").text + json.dumps(job)
    assert "p@ss" not in shown and "p%40ss" not in shown


def test_a_job_without_an_identity_leaves_nothing_and_finds_nothing(system, site):
    page = "<script>found = document.cookie + localStorage.length; document.cookie = localStorage.a = 'a=1'</script>"
    url, steps = site.add("/marks", page), [{"do": "evaluate", "script": "found", "as": "found"}]
    found = [
        ended(system, [submit(system, "accounts", url, steps=steps, **who)])[0]["result"]["found"]
        for who in ({}, {"identity": "clerk"}, {}, {"identity": "clerk"})
    ]
    assert found == ["0", "0", "0", "a=11"]


def test_each_instance_job_has_a_browser_of_its_own_that_was_warm_and_is_closed_after(system, site):
    release = threading.Event()
    url = site.add("/pay", lambda visit: release.wait(200) and "Paid")
    spares = {until(lambda host=host: groups(system, host, ""), 120)[0]["id"] for host in ("local", "second")}
    job_ids = [submit(system, "payments", url) for _ in range(3)] + [submit(system, "accounts", url)]
    until(lambda: len(site.visits_to("/pay")) == 4, 100)
    used = [system.api.get(f"jobs/{job_id}").json()["attempts"][0]["group"] for job_id in job_ids]
    browsers = [ProcessRef.of(system.api.get(f"groups/{group}").json()["pids"]["browser"]) for group in used]
    assert len(set(browsers)) == 4
    assert all("chrom" in psutil.Process(browser.pid).exe().lower() for browser in browsers)
    assert used[0] in spares

    release.set()
    ended(system, job_ids)
    assert processes.wait_for_exit(browsers[:3], 60)
    assert browsers[3].find()


def test_a_full_fleet_downgrades_nothing(system, site):
    release = threading.Event()
    url = site.add("/hold", lambda visit: release.wait(200) and "Done")
    refused = system.api.post("jobs", json={"class": "vault", "url": url})
    assert (refused.status_code, refused.json()["code"]) == (409, "no_eligible_host")

    dedicated = system.start_worker("vault-1", "--dedicated-to", "vault")
    until(lambda: groups(system, "vault-1", ""), 120)
    slots = sum(system.api.get(f"hosts/{name}").json()["provisional_limit"] for name in ("local", "second"))
    job_ids = [submit(system, "accounts", url) for _ in range(slots + 2)]
    until(lambda: len(site.visits_to("/hold")) == slots, 100)
    # Every shared slot is taken, while spare browsers and the dedicated host stand idle.
    job_ids += [submit(system, "payments", url) for _ in range(2)]
    (passed,) = ended(system, [submit(system, "vault", site.add("/quick", "Done"))])
    waiting = [system.api.get(f"jobs/{job_id}").json()["waiting_for"] for job_id in job_ids]
    assert Counter(waiting) == {None: slots, "slot": 4}

    release.set()
    attempts = [(job["class"], job["attempts"][0]) for job in [*ended(system, job_ids), passed]]
    jobs_in = Counter(attempt["group"] for _, attempt in attempts)
    for name, attempt in attempts:
        assert (attempt["host"] == "vault-1") == (name == "vault")
        assert attempt["boundary"] == {"accounts": "context", "payments": "instance", "vault": "host"}[name]
        if name != "accounts":
            assert (system.api.get(f"groups/{attempt['group']}").json()["pool"], jobs_in[attempt["group"]]) == ("", 1)
    dedicated.terminate()
    assert dedicated.wait(120) == 0
    assert system.api.get("hosts/vault-1").json()["state"] == "stopped"
