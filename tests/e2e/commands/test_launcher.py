"""`loadline up`: its banner, restarts of its services, stops, and commands that run without it."""

import os
import pty
import re
import select
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import psutil
import pytest
from PIL import Image
from pypdf import PdfReader

from apps.core.units import MB
from controlplane.config.data_folder import DataFolder
from controlplane.launcher.embedded_postgres import EmbeddedPostgres
from tests.support import database_template
from tests.support.system import LOADLINE, System, status_of
from tests.support.waiting import until


@pytest.fixture(scope="module")
def system():
    with System(data="my data é", from_nothing=True) as running:
        running.password = password_file(running).read_text().strip()
        yield running


def password_file(system):
    return Path(system.shown("Password").removeprefix("in the file "))


def shell(system, line):
    subprocess.run(line, shell=True, cwd=system.root, check=True, capture_output=True)


def curl_line(system):
    return re.search(r"^ *(curl .*)$", system.banner, re.MULTILINE)[1]


def refusal(done):
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1), done.stderr
    return done.stderr


def accept(system, **job):
    response = system.api.post("jobs", json={"html": "<h1>Kept</h1>", "output": "screenshot", **job})
    assert response.status_code == 202, response.text
    return response.json()["id"]


def state(system, job):
    return system.api.get(f"jobs/{job}", headers={"Prefer": "wait=60"}).json()["state"]


def test_the_banner_names_a_real_picture_and_a_provisional_limit(system):
    with Image.open(system.shown("First job")) as picture:
        assert picture.format == "PNG"
        assert len(set(picture.tobytes())) > 10
    assert "provisional" in system.shown("Capacity")


def test_the_password_opens_the_console(system):
    with httpx.Client(trust_env=False, follow_redirects=True, timeout=60) as visitor:
        login = visitor.get(system.shown("Console"))
        form = {"username": "admin", "password": system.password}
        page = visitor.post(login.url, data=form | {"csrfmiddlewaretoken": visitor.cookies["loadline_csrf"]})
    assert page.status_code == 200
    assert "login" not in page.url.path


def test_a_banner_that_goes_to_a_log_has_no_password_and_no_token(system):
    token = (system.data / "authorization-header").read_text().split()[-1]
    assert token.startswith("ll_")
    assert token not in system.output and system.password not in system.output


def test_the_curl_line_gives_a_png_and_with_one_change_a_pdf(system):
    shell(system, curl_line(system))
    with Image.open(system.root / "hello.png") as picture:
        assert picture.format == "PNG"
    shell(system, curl_line(system).replace("/screenshot", "/pdf").replace("hello.png", "hello.pdf"))
    assert "Hello from Loadline" in " ".join(PdfReader(system.root / "hello.pdf").pages[0].extract_text().split())


def test_the_data_is_private_and_only_loopback_is_listened_on(system):
    assert [path for path in (system.data, *system.data.iterdir()) if path.stat().st_mode & 0o077] == []
    listening = set()
    for process in (system.part("postgres"), system.part("web"), system.part("worker")):
        listening |= {tuple(each.laddr) for each in process.net_connections() if each.status == psutil.CONN_LISTEN}
    assert listening == {("127.0.0.1", system.port)}


@pytest.mark.skipif(not psutil.LINUX, reason="Only Linux reports a process's mappings.")
def test_web_the_agent_and_the_cluster_share_the_memory_of_the_launcher(system):
    web, agent = system.part("web"), system.part("worker")
    (cluster,) = agent.children()
    processes = psutil.Process(system.launcher.pid), web, agent, cluster
    mappings = [process.memory_maps(grouped=False) for process in processes]
    # A new interpreter has its heap at a random address, and a forked one where its parent has it.
    heaps = {next(each.addr.partition("-")[0] for each in maps if each.path == "[heap]") for maps in mappings}
    assert len(heaps) == 1
    assert min(sum(each.shared_dirty for each in maps) for maps in mappings) > 10 * MB


def test_a_second_up_on_the_same_data_is_refused_and_harms_nothing(system):
    assert f"as process {system.launcher.pid}" in refusal(system.cli("up", check=False))
    assert status_of(f"{system.url}/readyz") == 200


@pytest.mark.parametrize("name", ["web", "worker", pytest.param("postgres", marks=pytest.mark.acceptance)])
def test_a_killed_part_is_restarted(system, name):
    killed = system.part(name)
    killed.kill()
    until(lambda: system.part(name) not in (None, killed), 60)
    if name == "worker":  # its group serves on without it, so being ready does not show that the next has joined
        until(lambda: system.sql("SELECT processes -> 0 -> 0 FROM fleet_host") == [(system.part(name).pid,)], 120)
    until(lambda: status_of(f"{system.url}/readyz") == 200, 120)
    assert state(system, accept(system)) == "succeeded"


@pytest.mark.parametrize(
    "how",
    [
        "SIGTERM",
        pytest.param("SIGINT", marks=pytest.mark.acceptance),
        pytest.param("kill the launcher", marks=pytest.mark.acceptance),
        "kill everything",
    ],
)
def test_a_job_accepted_just_before_a_stop_completes_after_the_restart(system, how):
    jobs = [accept(system), accept(system, not_before=(datetime.now(UTC) + timedelta(seconds=2)).isoformat())]
    old = [system.part("web"), system.part("worker")]
    if how.startswith("SIG"):
        assert system.stop(signal.Signals[how]) == 0
        system.assert_nothing_left()
    else:
        system.kill(everything=how == "kill everything")
    system.start()
    assert [state(system, job) for job in jobs] == ["succeeded", "succeeded"]
    assert not [process for process in old if process.is_running() and process.status() != psutil.STATUS_ZOMBIE]
    assert password_file(system).read_text().strip() == system.password


def test_a_stop_lets_a_running_job_finish_and_answer_its_caller(system):
    slow = {"html": "<script>setTimeout(() => document.write('<p id=late>Late'), 2000)</script>", "wait_for": "#late"}
    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(system.api.post, "content", json=slow)
        until(lambda: caller.done() or system.api.get("jobs", params={"state": "running"}).json()["results"], 60)
        assert system.stop() == 0
    system.start()
    assert (caller.result().status_code, 'id="late"' in caller.result().text) == (200, True)


@pytest.fixture(scope="module")
def stopped():
    with System(up=False) as system:
        system.first = system.cli("token", "admin")
        yield system


def test_a_command_works_without_up_and_leaves_nothing_running(stopped):
    assert len(stopped.first.stdout.split()) == 1
    assert stopped.first.stderr == ""
    stopped.assert_nothing_left()


def test_help_and_checks_need_no_data(stopped):
    elsewhere = {"LOADLINE_DATA": str(stopped.root / "unused")}
    listed = re.findall(r"^  (\w+) +\w", stopped.cli(env=elsewhere).stdout, re.MULTILINE)
    assert {"up", "web", "worker", "token"} <= set(listed)
    assert "runserver" not in listed
    assert "--port" in stopped.cli("up", "--help", env=elsewhere).stdout
    assert stopped.cli("makemigrations", "--check", "--dry-run", env=elsewhere).stderr == ""
    assert not (stopped.root / "unused").exists()


def test_mistakes_get_one_line(stopped):
    assert "Did you mean `token`?" in refusal(stopped.cli("tokne", check=False))
    assert "LOADLINE_BROWSER" in refusal(
        stopped.cli("up", "--port", stopped.port, env={"LOADLINE_BROWSER": "/no/such"}, check=False)
    )
    with socket.create_server(("127.0.0.1", stopped.port)):
        assert f"Port {stopped.port} is in use" in refusal(stopped.cli("up", "--port", stopped.port, check=False))
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        away = {"LOADLINE_DATABASE_URL": f"postgres://me:hunter2@127.0.0.1:{refusing.getsockname()[1]}/x"}
        error = refusal(stopped.cli("token", "admin", env=away, check=False))
    assert "Cannot reach the database" in error
    assert "hunter2" not in error
    stopped.assert_nothing_left()


def banner_at_a_terminal(system):
    """Run `loadline up` on a pseudo-terminal until it is ready, stop it, and return what it printed."""
    reader, terminal = pty.openpty()
    command, output = [*LOADLINE, "up", "--port", str(system.port)], bytearray()

    def is_ready():
        if select.select([reader], [], [], 0)[0]:
            output.extend(os.read(reader, 65536))
        return b"Ctrl-C stops" in output or launcher.poll() is not None

    with subprocess.Popen(command, env=system.env, stdin=terminal, stdout=terminal, stderr=terminal) as launcher:
        try:
            until(is_ready, 120)
        finally:
            launcher.terminate()
    os.close(reader)
    os.close(terminal)
    return output.decode().replace("\r\n", "\n")


def test_a_part_that_dies_at_the_first_start_ends_up_and_the_next_start_shows_the_password_at_a_terminal():
    with System(up=False) as system:
        database_template.copy_to(system.database)
        launcher = system.spawn("up", "--port", system.port)
        until(lambda: system.part("worker"), 120).kill()
        assert launcher.wait(120) == 1
        assert "Could not start: the worker was killed by signal 9" in system.output

        password = (system.data / "admin-password").read_text().strip()
        system.banner = banner_at_a_terminal(system)
        assert system.shown("Password") == password not in system.output
        assert "Bearer ll_" in curl_line(system)


@pytest.mark.acceptance
def test_web_and_a_worker_run_on_their_own_against_an_external_database():
    with System(up=False) as system:
        server = DataFolder(system.root / "server")
        server.create()
        system.env["LOADLINE_DATABASE_URL"] = f"postgres://loadline@/postgres?host={server.sockets}&port=5432"
        with EmbeddedPostgres(server).in_use():
            assert "loadline web" in refusal(system.cli("token", "admin", check=False))
            web = system.spawn("web", "--bind", f"127.0.0.1:{system.port}")
            until(lambda: status_of(f"{system.url}/healthz") == 200, 120)
            assert "loadline changepassword admin" in system.output_of(web)
            assert "No admin has a password" in httpx.get(f"{system.url}/admin/login/", trust_env=False).text
            worker = system.start_worker("far")
            until(lambda: status_of(f"{system.url}/readyz") == 200, 120)
            assert system.api.post("pdf", json={"html": "<p>Hello"}).content.startswith(b"%PDF")
            for part in (worker, web):
                part.terminate()
                assert part.wait(120) == 0
        assert not (system.data / "postgres").exists()


def test_a_database_from_a_newer_version_is_refused(stopped):
    with EmbeddedPostgres(DataFolder(stopped.data)).in_use():
        stopped.sql("INSERT INTO django_migrations (app, name, applied) VALUES ('jobs', '9999_future', now())")
        try:
            assert "jobs.9999_future" in refusal(stopped.cli("token", "admin", check=False))
        finally:
            stopped.sql("DELETE FROM django_migrations WHERE name = '9999_future'")
