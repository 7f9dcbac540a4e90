"""The client against a server that misbehaves on cue. tests/e2e/commands/test_submit.py has it against a real one."""

import itertools
import json
import subprocess
import sys
import threading
import traceback

import pytest

from controlplane.client import Client, IncompleteCaptureWarning, LoadlineError, Refused, Unreachable
from tests.support.servers.sites import Reply
from tests.support.system import CHECKOUT

TOKEN = "ll_0123456789abcdef"
JOBS = "/api/v1/jobs"


def job(state="succeeded", **fields):
    blank = {"id": "7", "waiting_for": None, "result": None, "error": None, "warnings": [], "artifacts": []}
    return Reply(json.dumps(blank | {"state": state} | fields))


def problem(status, code, detail="No.", **headers):
    return Reply(json.dumps({"code": code, "detail": detail}), status, headers=headers)


def in_turn(*replies):
    left = iter(replies)
    return lambda visit: reply(visit) if callable(reply := next(left)) else reply


def with_file(site, name="a b#.pdf", url=""):
    artifact = {"name": name, "url": url, "content_type": "application/pdf", "bytes": 5, "purpose": "output"}
    site.add(JOBS, job(artifacts=[artifact]))
    return f"{JOBS}/7/artifacts/a%20b%23.pdf"


def cut_short(visit):
    visit.handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nwh")


@pytest.fixture
def client(site):
    with Client(site.url(), TOKEN) as client:
        yield client


def test_importing_it_loads_neither_django_nor_an_app():
    code = "import sys, controlplane.client; print(*{name.partition('.')[0] for name in sys.modules})"
    loaded = subprocess.run([sys.executable, "-c", code], cwd=CHECKOUT, capture_output=True, text=True).stdout.split()
    assert "httpx" in loaded and not {"django", "apps"} & set(loaded)


def test_every_try_has_the_same_key_and_files_and_waits_as_told(site, client):
    busy = problem(429, "queue_full", **{"Retry-After": "1"})
    site.add(JOBS, in_turn(None, Reply("Bad Gateway", 502), busy, job(), job()))
    client.submit({"html": b"<p>document"})
    client.submit({"html": b"<p>document"})
    *tries, other = [visit.headers["Idempotency-Key"] for visit in site.visits]
    assert len(tries) == 4 and len(set(tries)) == 1 and other not in tries
    assert all(b"<p>document" in visit.body for visit in site.visits)
    assert site.visits[3].at - site.visits[2].at >= 1


@pytest.mark.parametrize("retry_after", ["600", "Fri, 01 Jan 2100 00:00:00 GMT"])
def test_a_wait_past_the_patience_is_not_begun(site, client, retry_after):
    site.add(JOBS, problem(503, "admission_paused", **{"Retry-After": retry_after}))
    with pytest.raises(Refused) as refused:
        client.submit("https://example.com")
    assert (refused.value.code, refused.value.retry_after_s >= 600, len(site.visits)) == ("admission_paused", True, 1)


def test_the_token_follows_no_redirect_artifact_address_or_proxy(site, other_site, monkeypatch):
    monkeypatch.setenv("http_proxy", other_site.url())
    monkeypatch.setenv("no_proxy", "")
    site.add(with_file(site, url=other_site.url("/file")), "whole")
    site.add(f"{JOBS}/8", Reply("", 307, headers={"Location": other_site.url()}))
    with Client(site.url("/api/v1/"), f"{TOKEN}\r\n") as client:
        assert client.pdf("https://example.com") == b"whole"
        with pytest.raises(Refused, match="redirected"):
            client.get("8")
    assert other_site.connections == 0


def test_no_error_or_repr_shows_the_token(site, client):
    site.add(JOBS, lambda visit: problem(400, "invalid", visit.headers["Authorization"]))
    for call in (
        lambda: client.submit("https://example.com"),
        lambda: Client(site.url(), f"{TOKEN}\nx"),
        lambda: Client(TOKEN, site.url()),
        lambda: Client(f"http://user:{TOKEN}@{site.address}", TOKEN),
    ):
        with pytest.raises(LoadlineError) as raised:
            call()
        assert TOKEN not in "".join([*traceback.format_exception(raised.value), repr(raised.value), repr(client)])


@pytest.mark.parametrize("reply", ["<h1>Sign in</h1>", "[]", "{}", Reply("<h1>Nothing here</h1>", 404)])
def test_a_server_that_is_not_loadline_is_named_as_that(site, client, reply):
    site.add(JOBS, reply)
    with pytest.raises(LoadlineError, match="unexpected_answer"):
        client.submit("https://example.com")


def test_a_download_that_breaks_off_leaves_no_part_of_a_file(site, client, tmp_path):
    site.add(with_file(site), in_turn(cut_short, cut_short, "whole"))
    ended, target = client.run("https://example.com"), tmp_path / "page.pdf"
    target.write_text("earlier")
    with Client(site.url(), TOKEN, patience_s=0) as hasty, pytest.raises(Unreachable):
        hasty.download(ended, target)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["earlier"]
    client.download(ended, target)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["whole"]


def test_map_takes_only_what_it_has_room_for_and_a_slow_job_holds_up_no_other(site, client):
    def endless():
        for number in itertools.count():
            taken.append(number)
            yield {"url": "slow" if number == 0 else "quick"}

    taken = []
    site.add(JOBS, lambda visit: job("queued" if b"slow" in visit.body else "succeeded"))
    site.add(f"{JOBS}/7", lambda visit: site.closing.wait() and job())
    outcomes = client.map(endless(), in_flight=3)
    assert taken == []
    for count, outcome in enumerate(itertools.islice(outcomes, 20)):
        assert (outcome.index != 0, outcome.error, len(taken)) == (True, None, count + 3)


def test_map_sends_an_identitys_jobs_in_order_though_one_has_to_wait(site, client):
    accepted, was_refused = [], threading.Event()

    def admit(visit):
        if not was_refused.is_set():
            was_refused.set()
            return problem(429, "queue_full")
        accepted.append(json.loads(visit.body)["url"])
        return job()

    site.add(JOBS, admit)
    list(client.map({"identity": "shop-1", "url": str(number)} for number in range(6)))
    assert accepted == list("012345")


def test_map_goes_on_after_a_bad_job_and_gives_those_in_flight_before_the_iterables_error(site, client):
    def jobs():
        yield from [None, {"url": {1}}, "https://example.com"]
        raise KeyError("row 4")

    site.add(JOBS, job())
    codes = {}
    with pytest.raises(KeyError):
        for outcome in client.map(jobs()):
            codes[outcome.index] = outcome.error and outcome.error.code
    assert codes == {0: "invalid", 1: "invalid", 2: None}


def test_map_ends_when_no_job_could_pass(site, client):
    site.add(JOBS, problem(401, "unauthenticated"))
    with pytest.raises(Refused, match="unauthenticated"):
        list(client.map(itertools.repeat("https://example.com"), in_flight=2))
    assert len(site.visits) == 2


def with_warnings(site, *, incomplete):
    files = [
        {"name": name, "content_type": "image/png", "bytes": 5, "purpose": purpose}
        for name, purpose in (("page.png", "output"), ("console.json", "diagnostic"))
    ]
    for file in files:
        site.add(f"{JOBS}/7/artifacts/{file['name']}", "whole")
    messages = [{"code": "not_settled", "message": text} for text in ("/feed\x1b[2J was open.", "Another.")]
    site.add(JOBS, job(artifacts=files, warnings=messages, incomplete=incomplete, artifacts_removed=False))


def test_each_call_that_gives_only_a_file_warns_its_caller_if_the_file_may_be_incomplete(site, client, tmp_path):
    with_warnings(site, incomplete=True)
    ended = client.run("https://example.com")
    assert ended.incomplete
    with pytest.warns(IncompleteCaptureWarning) as caught:
        captures = [call("https://example.com") for call in (client.screenshot, client.pdf, client.content)]
        captures += [client.read(ended), client.read(ended.output), client.download(ended, tmp_path / "a").read_bytes()]
        client.read(ended.artifacts[1])
    assert captures == [b"whole"] * 6
    text = r"page.png of the job 7 may be incomplete. not_settled: /feed\x1b[2J was open."
    assert [(str(warning.message), warning.filename) for warning in caught] == [(text, __file__)] * 6
    assert caught[0].message.artifact == ended.output


@pytest.mark.filterwarnings("error::controlplane.client.IncompleteCaptureWarning")
def test_the_warning_can_be_made_an_error_and_a_complete_capture_has_none(site, client, tmp_path):
    with_warnings(site, incomplete=False)
    assert client.screenshot("https://example.com") == b"whole"
    with_warnings(site, incomplete=True)
    with pytest.raises(IncompleteCaptureWarning):
        client.download(client.run("https://example.com"), tmp_path / "page.png")
    assert list(tmp_path.iterdir()) == []
