"""A real web process under more clients, larger bodies and slower connections than it can serve at once."""

import contextlib
import itertools
import json
import os
import re
import resource
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import psycopg
import pytest

from controlplane.web.connection_limits import ConnectionLimits
from controlplane.web.protocol import STALL_S
from tests.support.system import LOADLINE, PATIENCE_S, free_port
from tests.support.waiting import until
from tests.support.web import (
    MB,
    PAGE,
    Web,
    count_statuses,
    large_requests,
    read_response,
    readable,
    send_slowly,
    stopped_system,
    upload,
)

pytestmark = pytest.mark.skipif(not psutil.LINUX, reason="It reads the limits and peak memory of other processes.")

HARD_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
MAX_THREADS = 80
WAIT = "wait=600"


@pytest.fixture(scope="module")
def inherited_limits():
    return {}


@pytest.fixture(scope="module")
def system(inherited_limits):
    def note_limits(system):
        for process in filter(None, (ref.find() for ref in system.processes())):
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                found = re.search(r"Max open files +(\d+)", Path(f"/proc/{process.pid}/limits").read_text())
                inherited_limits[" ".join(process.cmdline())] = int(found[1])

    command = ("sh", "-c", 'ulimit -S -n 1024 && exec "$@"', "sh", *LOADLINE)
    with stopped_system(command=command, before_stop=note_limits) as system:
        yield system


@pytest.fixture(scope="module")
def shared_web(system):
    with Web(system, soft_limit=1024) as web:
        yield web


@pytest.fixture
def web(shared_web):
    yield shared_web
    shared_web.hang_up()


@pytest.fixture
def artifact(web, system):
    """Give the URL path and the file of the first job's screenshot, which a test may replace."""
    ((job, name, key),) = system.sql("SELECT job_id, name, key FROM jobs_artifact WHERE purpose = 'output' LIMIT 1")
    file = system.data / "artifacts" / key
    file.unlink(missing_ok=True)
    return f"/api/v1/jobs/{job}/artifacts/{name}", file


def store(system, file, content):
    file.write_bytes(content)
    system.sql("UPDATE jobs_artifact SET bytes = %s", [len(content)])


def queue_job(system):
    return system.api.post("jobs", json=PAGE).json()["id"]


def is_open_at_web(web, connection):
    ports = {found.raddr.port for found in web.process.net_connections() if found.raddr}
    return connection.getsockname()[1] in ports


def assert_unavailable(response, detail):
    problem = json.loads(response.body)
    assert (response.status, response.headers["Content-Type"]) == (503, "application/problem+json")
    assert (problem["code"], int(response.headers["Retry-After"])) == ("unavailable", 5)
    assert detail in problem["detail"]


def test_every_process_has_a_raised_limit_on_open_files(system, inherited_limits):
    for part in (" up ", " web ", " worker ", "postgres", "--headless"):
        limits = [limit for command, limit in inherited_limits.items() if part in command]
        assert limits and min(limits) >= min(HARD_LIMIT, 8192), part


@pytest.mark.skipif(HARD_LIMIT < 8192, reason="The hard limit on open files is too low for 5,000 connections.")
def test_5000_waiting_clients_need_few_threads_and_are_all_answered(web, system):
    job = queue_job(system)
    with web.thread_counts() as threads:
        waiting = [web.connect(web.head("GET", f"/api/v1/jobs/{job}", Prefer=WAIT)) for _ in range(5000)]
        assert system.api.get("jobs").status_code == 200  # it is in the same queue, so they are all waiting now
        # The connections that replace these have descriptors above 1,023, which select() cannot watch.
        system.sql(
            "SELECT pg_terminate_backend(pid, 60000) FROM pg_stat_activity"
            " WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
        )
        until(lambda: web.probe("healthz") == 200, PATIENCE_S)
        assert not readable(waiting)
        # With no notification, so that only web's polling can find it.
        system.sql("UPDATE jobs_job SET state = 'cancelled', finished_at = now() WHERE id = %s", [job])
        assert count_statuses(waiting) == {200: 5000}
    assert max(threads) < MAX_THREADS


def test_stalled_connections_are_closed_and_slow_ones_are_served(web, system, artifact):
    path, file = artifact
    content = os.urandom(20 * MB)
    store(system, file, content)
    job = queue_job(system)
    post = web.head("POST", "/api/v1/jobs", Content_Length=20_000)
    kept_alive = [web.connect(web.head("GET", "/healthz")) for _ in range(3)]
    assert count_statuses(kept_alive) == {200: 3}
    idle, second_request, blank_line = kept_alive
    second_request.sendall(b"GET /healthz HTTP/1.1\r\n")
    blank_line.sendall(b"\r\n")
    stalled = {
        "nothing": web.connect(),
        "request line": web.connect(b"GET /healthz HTTP/1.1\r\n"),
        "second request": second_request,
        "blank line": blank_line,
        "no body": web.connect(post),
        "part of a large body": web.connect(web.head("POST", "/api/v1/jobs", Content_Length=9 * MB) + b" " * 2 * MB),
        "part of a form": web.connect(web.head("POST", "/admin/login/", Content_Length=100) + b"username="),
        "endless headers": web.connect(b"GET /healthz HTTP/1.1\r\nCookie: "),
        "endless body": web.connect(post),
    }
    refused = web.connect(web.head("POST", "/api/v1/jobs", Content_Length=40 * MB, Authorization=None))
    never_reads, slow_reader = (web.connect(web.head("GET", path)) for _ in range(2))
    waiting = web.connect(web.head("GET", f"/api/v1/jobs/{job}", Prefer=WAIT))
    pieces = [b" " * 1024] * (STALL_S + 5) + [json.dumps(PAGE).encode()]
    slow_sender = web.connect(web.head("POST", "/api/v1/jobs", Content_Length=sum(map(len, pieces))))

    with ThreadPoolExecutor(4) as clients:
        for name in ("endless headers", "endless body"):
            clients.submit(send_slowly, stalled[name], itertools.repeat(b" ", PATIENCE_S), 1)
        sending = clients.submit(send_slowly, slow_sender, pieces, 1)
        received = bytearray()
        while not sending.done():
            received += slow_reader.recv(64 * 1024)
            time.sleep(0.5)  # a slow client
        assert {name: read_response(stalled[name]).status for name in stalled} == dict.fromkeys(stalled, 408)

    until(lambda: not any(is_open_at_web(web, each) for each in (never_reads, refused, *stalled.values())))
    assert read_response(slow_sender).status == 202
    while not received.endswith(content[-100:]) and (piece := slow_reader.recv(MB)):
        received += piece
    assert received.endswith(content)
    assert not readable([waiting, idle])
    system.api.post(f"jobs/{job}/cancel")
    assert json.loads(read_response(waiting).body)["state"] == "cancelled"


def test_headers_and_pipelined_requests_are_limited(web):
    assert read_response(web.connect(b"GET /healthz HTTP/1.1\r\nCookie: " + b"x" * 40_000)).status == 431
    pipelined = web.connect(web.head("GET", "/healthz") * 100)
    with contextlib.suppress(ConnectionResetError):
        assert pipelined.makefile("rb").read().count(b"200 OK") < 100


@pytest.mark.parametrize(("path", "status"), [("/api/v1/jobs", 401), ("/admin/login/", 403), ("/healthz", 401)])
def test_a_large_body_without_credentials_is_refused_before_it_is_stored(web, path, status):
    declared = web.connect(web.head("POST", path, Content_Length=45 * MB, Authorization=None))
    chunked = web.connect(web.head("POST", path, Transfer_Encoding="chunked", Authorization="Bearer wrong"))
    chunked.sendall(b"%x\r\n%s\r\n" % (MB, b" " * MB))
    # This one reads no response until it has sent everything.
    whole = web.connect(web.head("POST", path, Content_Length=20 * MB, Authorization=None) + b" " * 20 * MB)
    assert count_statuses([declared, chunked, whole]) == {status: 3}


def test_the_console_takes_a_large_form_from_a_signed_in_user(web, system):
    with httpx.Client(base_url=f"{system.url}/admin/", trust_env=False, timeout=PATIENCE_S) as browser:

        def post(path, **fields):
            browser.get(path)
            return browser.post(path, data=fields | {"csrfmiddlewaretoken": browser.cookies["loadline_csrf"]})

        system.cli("changepassword", "admin", input="a long enough password\n" * 2)
        assert post("login/", username="admin", password="a long enough password").status_code == 302
        form = {"class": "default", "source": "html", "html": "x" * 5 * MB, "output.type": "screenshot"}
        assert post("jobs/job/try/", **form).status_code == 302
    assert system.sql("SELECT count(*) FROM jobs_jobinput WHERE html_bytes = %s", [5 * MB]) == [(1,)]


def test_console_requests_share_a_few_threads(web):
    with web.thread_counts() as threads:
        requests = [web.connect(web.head("GET", "/admin/login/")) for _ in range(200)]
        assert count_statuses(requests) == {200: 200}
    assert max(threads) < MAX_THREADS


def test_small_requests_do_not_wait_for_large_uploads(web, system):
    head = web.head("POST", "/api/v1/jobs", Content_Length=50 * MB, Expect="100-continue")
    uploads = [web.connect(head) for _ in range(22)]
    until(lambda: len(readable(uploads)) == 20)  # only so many fit on the disk, and are told to continue
    assert system.api.post("jobs", json={"html": "x" * 500_000}).status_code == 202
    admitted = readable(uploads)
    assert len(admitted) == 20
    admitted[0].close()
    until(lambda: len(readable(set(uploads) - set(admitted))) == 1)


def test_large_bodies_stay_under_500_mb_and_are_not_kept_while_their_jobs_wait(web, system):
    before_mb, queued = web.memory_mb(), web.count_jobs()
    requests = list(itertools.product(large_requests(45).values(), (False, True)))
    with ThreadPoolExecutor(len(requests)) as senders:
        sending = [senders.submit(upload, web, *form, chunked=chunked, Prefer=WAIT) for form, chunked in requests]
        connections = [future.result() for future in sending]
    until(lambda: web.count_jobs() == queued + len(requests), PATIENCE_S)
    assert count_statuses(until(lambda: len(done := readable(connections)) == 2 and done)) == {200: 2}  # the batches
    until(lambda: web.memory_mb() < before_mb + 40)
    assert not [file for file in web.process.open_files() if file.path.startswith(str(system.tmp))]
    assert web.peak_memory_mb() < 500


def test_large_responses_that_nobody_reads_are_not_all_kept_in_memory(web, system):
    job, result = queue_job(system), {"text": "x" * 5 * MB}
    finish = "UPDATE jobs_job SET state = 'succeeded', finished_at = now(), result = %s WHERE id = %s"
    system.sql(finish, [json.dumps(result), job])
    before_mb = web.memory_mb()
    clients = [web.connect(web.head("GET", f"/api/v1/jobs/{job}")) for _ in range(60)]
    assert system.api.get("jobs").status_code == 200  # it is in the same queue, so they have all been built once
    until(lambda: web.memory_mb() < before_mb + 150, STALL_S / 2)
    with ThreadPoolExecutor(len(clients)) as readers:
        assert all(readers.map(lambda client: json.loads(read_response(client).body)["result"] == result, clients))


def test_a_storage_that_hangs_holds_up_only_downloads(web, system, artifact):
    path, file = artifact
    os.mkfifo(file)  # opening it blocks, like a file on an NFS server that is away
    try:
        with web.thread_counts() as threads:
            downloads = [web.connect(web.head("GET", path)) for _ in range(200)]
            assert system.api.post("jobs", json=PAGE).status_code == 202
            assert (web.probe("healthz"), web.probe("admin/login/")) == (200, 200)
            assert_unavailable(read_response(downloads[-1]), "threads for downloads")
        assert max(threads) < MAX_THREADS
    finally:
        writer = os.open(file, os.O_RDWR)
        file.unlink()
        os.close(writer)


def test_with_a_low_hard_limit_clients_get_503_and_the_probes_still_answer(system):
    limits = ConnectionLimits.for_open_files(512)
    with Web(system, soft_limit=256, hard_limit=512, port=free_port()) as web:
        queued = web.count_jobs()
        clients = [web.post("screenshot", PAGE) for _ in range(600)]
        until(lambda: web.count_jobs() == queued + limits.waiting_requests, PATIENCE_S)
        refused = until(lambda: len(found := readable(clients)) == 600 - limits.waiting_requests and found)
        for connection in refused:
            assert_unavailable(read_response(connection), "its limit of")

        silent = [web.connect() for _ in range(600)]
        assert (web.probe("healthz"), web.probe("readyz")) == (200, 503)  # no host is running
        assert read_response(web.post("jobs", PAGE)).status == 202
        assert_unavailable(read_response(silent[0]), f"{limits.connections} connections")
        assert web.count_jobs() == queued + limits.waiting_requests + 1
        assert len(readable(clients)) == len(refused)
        assert "The limit on open files is 512" in web.log.read_text()


def test_a_stopping_web_answers_requests_that_get_no_thread_and_cancels_their_jobs(shared_web, system):
    address = {"host": str(system.database.sockets), "port": 5432, "user": "loadline", "dbname": "postgres"}
    with Web(system, port=free_port()) as web, psycopg.connect(**address) as database:
        queued, cancelled = web.count_jobs(), web.count_jobs("cancelled")
        clients = [web.post("screenshot", PAGE) for _ in range(50)]
        until(lambda: web.count_jobs() == queued + len(clients), PATIENCE_S)
        with database.transaction():
            database.execute("LOCK TABLE jobs_artifact")  # every thread that builds a response blocks on this
            web.child.terminate()
            until(lambda: readable(clients), PATIENCE_S)
        assert count_statuses(clients) == {503: len(clients)}
        until(lambda: web.count_jobs("cancelled") == cancelled + len(clients), PATIENCE_S)
