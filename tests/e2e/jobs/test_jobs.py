"""Jobs through a running system, as a producer sends them."""

import base64
import io
import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pypdf
import pytest
from PIL import Image

from tests.support.servers.sites import Reply, Site
from tests.support.system import System
from tests.support.waiting import until

WAIT = {"Prefer": "wait=100"}
RED, BLUE = (255, 0, 0), (0, 0, 255)


@pytest.fixture(scope="module")
def site():
    with Site() as running:
        running.add("/red", "<title>Red</title><body style='background:red'><h1>Quarterly report</h1>")
        yield running


@pytest.fixture(scope="module")
def system(site):
    with System() as running:
        running.cli("allow", site.address)
        yield running


@pytest.fixture
def api(system):
    yield system.api
    until(lambda: not system.api.get("leases?live=true").json()["results"])


@pytest.fixture
def held(site, request):
    """A page that answers only once `release` is set."""

    class Held:
        release = threading.Event()
        path = f"/{request.node.originalname}"
        url = site.add(path, lambda visit: Held.release.wait() and "<h1>Done</h1>")

        def arrivals(self):
            return len(site.visits_to(self.path))

    yield Held()
    Held.release.set()


def picture(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def png(colour):
    file = io.BytesIO()
    Image.new("RGB", (4, 4), colour).save(file, "PNG")
    return file.getvalue()


def test_the_three_routes_answer_with_the_bytes(api, site):
    body = {"url": site.url("/red")}
    shot, pdf, content = (api.post(route, json=body) for route in ("screenshot", "pdf", "content"))
    assert (picture(shot.content).size, picture(shot.content).getpixel((600, 600))) == ((1280, 720), RED)
    assert "Quarterly report" in pypdf.PdfReader(io.BytesIO(pdf.content)).pages[0].extract_text()
    assert "<h1>Quarterly report</h1>" in content.text
    assert content.headers["Content-Disposition"].startswith("attachment")

    job = api.get(f"jobs/{shot.headers['Loadline-Job']}").json()
    (attempt,) = job["attempts"]
    assert (job["state"], attempt["host"], shot.headers["Loadline-Warnings"]) == ("succeeded", "local", "")
    assert set(attempt["timings_ms"]) == {"queued", "context", "navigation", "work", "close"}
    assert all(ms > 0 for ms in attempt["timings_ms"].values())
    assert api.get(job["artifacts"][0]["url"]).content == shot.content


def test_a_route_that_returns_bytes_gives_the_output_and_keeps_the_diagnostics(api, site):
    url = site.add("/logs", "<body style='background:blue'><script>console.log('hello')</script>")
    response = api.post("screenshot", json={"url": url, "diagnostics": ["console", "failed_requests", "trace"]})
    assert picture(response.content).getpixel((9, 9)) == BLUE
    job = f"jobs/{response.headers['Loadline-Job']}"
    assert {artifact["name"]: artifact["purpose"] for artifact in api.get(job).json()["artifacts"]} == {
        "screenshot.png": "output",
        **dict.fromkeys(("console.json", "failed-requests.json", "trace.zip"), "diagnostic"),
    }
    assert api.get(f"{job}/artifacts/console.json").json()[0]["text"] == "hello"


def test_html_comes_with_its_assets_as_json_or_multipart_and_a_missing_one_fails(api):
    html = "<body style='margin:0'><img src='img/logo.png' width=100 height=100>"
    as_json = api.post(
        "screenshot", json={"html": html, "assets": {"img/logo.png": base64.b64encode(png(BLUE)).decode()}}
    )
    as_files = api.post("screenshot", files={"html": ("a.html", html), "assets": ("img/logo.png", png(BLUE))})
    assert [picture(response.content).getpixel((50, 50)) for response in (as_json, as_files)] == [BLUE, BLUE]
    missing = api.post("screenshot", json={"html": html})
    assert (missing.status_code, "img/logo.png" in missing.json()["detail"]) == (422, True)


def test_steps_give_values_and_a_failed_one_gives_its_number_and_a_picture(api, site):
    steps = [{"do": "evaluate", "script": "document.title + '\\0'", "as": "title"}]
    done = api.post("jobs", json={"url": site.url("/red"), "steps": steps}, headers=WAIT)
    assert (done.status_code, done.json()["result"]) == (200, {"title": "Red\0"})

    steps += [{"do": "click", "selector": "#absent", "timeout_s": 0.5}]
    failed = api.post("jobs", json={"url": site.url("/red"), "steps": steps}, headers=WAIT).json()
    assert (failed["state"], failed["error"]["step"], "#absent" in failed["error"]["message"]) == ("failed", 2, True)
    assert picture(api.get(failed["artifacts"][0]["url"]).content).getpixel((600, 600)) == RED


def test_an_error_page_or_a_timeout_is_a_problem_with_the_jobs_id(api, site, held):
    error_page = api.post("pdf", json={"url": site.add("/broken", Reply("Sorry", 500))})
    too_slow = api.post("screenshot", json={"url": held.url, "timeout_s": 3})
    answers = [(answer.status_code, answer.json()["code"]) for answer in (error_page, too_slow)]
    assert answers == [(422, "http_error"), (504, "timeout")]
    assert len(api.get(f"jobs/{error_page.json()['job']}").json()["attempts"]) == 1


def test_the_quoted_allow_line_opens_exactly_that_address(api, system, other_site):
    url = other_site.add("/", "<p>Mine").replace("127.0.0.1", "localhost")
    refused = api.post("content", json={"url": url})
    assert (refused.status_code, other_site.connections) == (403, 0)
    system.cli(*refused.json()["detail"].split("`")[1].split()[1:])
    assert "Mine" in api.post("content", json={"url": url}).text
    own_api = api.post("content", json={"html": f"<img src='{system.url}/healthz'>"})
    assert "denied" in own_api.headers["Loadline-Warnings"]


def test_jobs_run_side_by_side_in_one_browser_up_to_the_limit(api, held):
    limit = api.get("hosts/local").json()["provisional_limit"]
    ids = [api.post("jobs", json={"url": held.url, "timeout_s": 100}).json()["id"] for _ in range(limit + 1)]
    until(lambda: held.arrivals() == limit, 90)
    last = api.get(f"jobs/{ids[-1]}", headers={"Prefer": "wait=1"}).json()
    assert (last["state"], last["waiting_for"]) == ("queued", "slot")
    held.release.set()
    jobs = [api.get(f"jobs/{job_id}", headers=WAIT).json() for job_id in ids]
    assert {job["state"] for job in jobs} == {"succeeded"}
    assert len({job["attempts"][0]["group"] for job in jobs}) <= -(-limit // 8)


def test_a_running_job_is_cancelled(api, held):
    job = api.post("jobs", json={"url": held.url, "timeout_s": 100}, headers={"Prefer": "wait=0.1"})
    assert job.status_code == 202
    until(held.arrivals)
    assert api.post(f"jobs/{job.json()['id']}/cancel", headers=WAIT).json()["state"] == "cancelled"


@pytest.mark.parametrize(("key", "ends_as"), [("", "cancelled"), ("I will be back", "succeeded")])
def test_hanging_up_cancels_the_job_unless_it_has_a_key(api, system, held, key, ends_as):
    before = held.arrivals()
    body = json.dumps({"url": held.url, "timeout_s": 100})
    head = f"Host: localhost\r\nAuthorization: {api.headers['Authorization']}\r\nIdempotency-Key: {key}"
    with socket.create_connection(("127.0.0.1", system.port)) as caller:
        caller.sendall(
            f"POST /api/v1/screenshot HTTP/1.1\r\n{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        until(lambda: held.arrivals() > before)
    job_id = api.get("jobs?limit=1").json()["results"][0]["id"]
    if key:
        held.release.set()
        again = api.post("screenshot", content=body, headers={"Idempotency-Key": key})
        assert (again.status_code, again.headers["Loadline-Job"]) == (200, job_id)
    assert api.get(f"jobs/{job_id}", headers=WAIT).json()["state"] == ends_as


def test_waiters_hold_no_database_connection(api, held):
    job_id = api.post("jobs", json={"url": held.url, "timeout_s": 100}).json()["id"]
    sent = threading.Semaphore(0)

    def trace(event, _):
        if event == "http11.receive_response_headers.started":
            sent.release()

    def wait(_):
        return api.get(f"jobs/{job_id}", headers=WAIT, extensions={"trace": trace}).json()["state"]

    with ThreadPoolExecutor(60) as pool:
        states = pool.map(wait, range(60))
        assert all(sent.acquire(timeout=60) for _ in range(60))
        others_are_served = api.get("hosts").status_code
        held.release.set()
        assert (others_are_served, set(states)) == (200, {"succeeded"})


def test_a_body_past_the_limit_is_refused_before_it_is_sent_or_as_it_passes(api, system):
    with socket.create_connection(("127.0.0.1", system.port), timeout=60) as caller:
        caller.sendall(b"POST /api/v1/jobs HTTP/1.1\r\nHost: localhost\r\nContent-Length: 52428801\r\n\r\n")
        assert caller.recv(100).startswith(b"HTTP/1.1 413")
    chunked = api.post("jobs", content=(b" " * 2**20 for _ in range(51)))
    assert (chunked.status_code, chunked.json()["code"], "50 MB" in chunked.text) == (413, "too_large", True)


def test_a_large_artifact_arrives_whole(api, site):
    data = bytes(range(256)) * 20_000
    url = site.add("/export", Reply(data, content_type="text/csv", headers={"Content-Disposition": "attachment"}))
    job = api.post("jobs", json={"url": site.url("/red"), "steps": [{"do": "download", "url": url}]}, headers=WAIT)
    assert api.get(job.json()["artifacts"][0]["url"]).content == data


def test_probes_and_docs_need_no_token_and_unknown_paths_are_problems(system):
    with httpx.Client(base_url=system.url, trust_env=False) as anyone:
        for probe in ("/healthz", "/readyz"):
            assert anyone.get(probe, headers={"Host": "balancer.example"}).json() == {"status": "ok"}
        scripts = [part.partition('"')[0] for part in anyone.get("/api/v1/docs").text.split('<script src="')[1:]]
        assert scripts and all(src.startswith("/static/") and anyone.get(src).is_success for src in scripts)
        assert anyone.post("/api/v1/screenshot", json={}).json()["code"] == "unauthenticated"
        assert system.api.get("jobs", headers={"Host": "balancer.example"}).json()["field"] == "Host"
        assert "trailing slash" in anyone.get("/api/v1/jobs/").json()["detail"]


def test_only_the_same_submitter_s_jobs_in_a_warm_class_reuse_a_context(api, system, site):
    policy = {"users": [{"name": "bob", "submits_to": ["kept"]}], "classes": [{"name": "kept", "isolation": "warm"}]}
    system.cli("apply", "-", input=json.dumps(policy))
    bob = system.client(system.token("bob"))

    def is_warm(client, name):
        job = client.post("jobs", json={"class": name, "url": site.url("/red")}, headers=WAIT).json()
        assert job["state"] == "succeeded", job
        return job["attempts"][-1]["warm"]

    assert [is_warm(api, "kept"), is_warm(api, "kept"), is_warm(bob, "kept")] == [False, True, False]
    assert [is_warm(api, "default"), is_warm(api, "default")] == [False, False]
