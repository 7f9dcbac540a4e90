"""`loadline submit` and the client, on a running system."""

import io
import json
import os
import pty
import signal
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pypdf
import pytest
from PIL import Image

from controlplane.client import Client, JobFailed, NotEnded, Refused
from tests.support.servers.sites import Reply, Site
from tests.support.system import LOADLINE, PATIENCE_S, System, free_port, status_of
from tests.support.waiting import until

LENT = "SELECT expires_at < now() + interval '121 s' FROM core_token WHERE label LIKE 'Lent%%'"


@pytest.fixture(scope="module")
def site():
    with Site() as running:
        running.add("/red", "<title>Red</title><body style='background:red'><h1>Quarterly report</h1>")
        running.add("/say", lambda visit: f"<h1>{visit.target.partition('?')[2]}</h1>")
        yield running


@pytest.fixture(scope="module")
def system(site):
    with System() as running:
        policy = f"""
            routes: [{{name: default, allow_private: ["{site.address}"]}}]
            classes: [{{name: default, timeout_s: 120}}]
            users: [{{name: app, submits_to: [default]}}]
        """
        running.cli("apply", "-", input=policy)
        yield running


@pytest.fixture(scope="module")
def token(system):
    return system.api.post("tokens", json={"user": "app"}).json()["token"]


@pytest.fixture
def remote(system, token):
    """The environment of a remote client, in which neither a data folder nor Django's settings would work."""
    unusable = {"LOADLINE_DATA": "/dev/null/data", "LOADLINE_DATABASE_URL": "none"}
    return {"LOADLINE_URL": system.url, "LOADLINE_TOKEN": token, **unusable}


@pytest.fixture
def held(site, request):
    """A page that answers only once `release` is set."""

    class Held:
        release = threading.Event()
        path = f"/held-{id(request)}"
        url = site.add(path, lambda visit: Held.release.wait() and "<h1>held</h1>")

    yield Held
    Held.release.set()


def png():
    Image.new("RGB", (20, 20), "blue").save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def heading_in(path):
    return path.read_text().partition("<h1>")[2].partition("</h1>")[0]


def test_it_saves_the_output_that_the_files_name_asks_for(system, site, remote):
    printed = json.loads(system.cli("submit", site.url("/red"), "-o", "red.JPG", "--as", "app", "--json").stdout)
    assert Image.open(system.root / "red.JPG").format == "JPEG"
    assert (system.api.get(f"jobs/{printed['id']}").json()["submitter"], system.sql(LENT)) == ("app", [])

    (system.root / "my site/img").mkdir(parents=True)
    for name in ("img/logo é.png", 'a "b".png', "job"):
        (system.root / "my site" / name).write_bytes(png())
    html = """<h1>Facture réglée</h1><img src='img/logo é.png'><img src='a "b".png'><img src=job>"""
    (system.root / "page.html").write_text(html, encoding="utf-8-sig")
    system.cli("submit", "page.html", "--assets", "my site", "-o", "page.pdf", env=remote)
    (page,) = pypdf.PdfReader(system.root / "page.pdf").pages
    assert "Facture réglée" in page.extract_text() and page.images

    job = {"url": site.url("/red"), "steps": [{"do": "extract", "selector": "h1", "as": "heading"}]}
    job["steps"].append({"do": "screenshot"})
    (system.root / "job.json").write_text(json.dumps(job))
    printed = json.loads(system.cli("submit", "job.json", "--json", env=remote).stdout)
    assert printed["result"] == {"heading": "Quarterly report"}
    assert [Image.open(system.root / file).format for file in printed["files"]] == ["PNG"]


def test_the_command_and_the_client_ask_for_webp_text_and_markdown(system, site, remote, token):
    system.cli("submit", site.url("/red"), "-o", "red.webp", env=remote)
    assert Image.open(system.root / "red.webp").format == "WEBP"
    system.cli("submit", site.url("/red"), "-o", "red.md", env=remote)
    assert (system.root / "red.md").read_text().strip() == "# Quarterly report"
    with Client(system.url, token) as client:
        assert client.content(site.url("/red"), format="text").strip() == b"Quarterly report"


def test_each_job_of_a_list_uploads_its_own_file(system, site, remote):
    form = "<form method=post action=/sent enctype=multipart/form-data><input type=file name=f onchange=form.submit()>"
    url, files = site.add("/form", form), {"März.csv": b"a,b", "empty.txt": b""}
    site.add("/sent", "<h1>Thanks</h1>")
    (system.root / "outbox").mkdir()
    for name, data in files.items():
        (system.root / "outbox" / name).write_bytes(data)
    jobs = [{"url": url, "steps": [{"do": "upload", "selector": "input", "files": [name]}]} for name in files]
    (system.root / "uploads.json").write_text(json.dumps(jobs))
    system.cli("submit", "uploads.json", "--assets", "outbox", "--type", "txt", env=remote)
    assert [path.read_text().strip() for path in (system.root / "uploads-output").glob("*.txt")] == ["Thanks"] * 2
    parts = sorted(
        visit.body.decode().partition("filename=")[2].partition("\r\n--")[0] for visit in site.visits_to("/sent")
    )
    assert parts == [
        '"März.csv"\r\nContent-Type: text/csv\r\n\r\na,b',
        '"empty.txt"\r\nContent-Type: text/plain\r\n\r\n',
    ]


def test_it_fails_with_the_cause_and_keeps_the_file_that_was_there(system, site, other_site, remote):
    (system.root / "kept.png").write_bytes(b"earlier")
    (system.root / "large").mkdir()
    with (system.root / "large/film").open("wb") as film:
        film.truncate(2**33)
    for arguments, code in [
        ([site.url("/absent")], "http_error"),
        ([other_site.address], "destination_denied"),
        (["--fields", '{"html": "<p>"}', "--assets", "large"], "too_large"),
    ]:
        failed = system.cli("submit", *arguments, "-o", "kept.png", "--json", env=remote, check=False)
        assert (failed.returncode, json.loads(failed.stdout)["error"]["code"]) == (1, code)
        assert failed.stderr.splitlines()[-1].startswith("loadline: ") and "Traceback" not in failed.stderr
    assert (system.root / "kept.png").read_bytes() == b"earlier"


def test_ctrl_c_cancels_one_job_and_takes_its_token_back(system, site, held):
    command = system.spawn("submit", held.url)
    until(lambda: site.visits_to(held.path), PATIENCE_S)
    (job,) = system.api.get("jobs?state=running").json()["results"]
    assert system.sql(LENT) == [(True,)]
    command.send_signal(signal.SIGINT)
    assert (command.wait(PATIENCE_S), system.sql(LENT)) == (130, [])
    assert system.api.get(f"jobs/{job['id']}", headers={"Prefer": "wait=100"}).json()["state"] == "cancelled"


def test_a_list_goes_on_after_kill_9_and_an_edit_and_runs_nothing_twice(system, site, held, remote):
    is_mended = threading.Event()
    flaky = site.add("/flaky", lambda visit: "<h1>mended</h1>" if is_mended.is_set() else Reply("down", 500))
    one, two, three, new = (site.url(f"/say?{word}") for word in ("one", "two", "three", "new"))
    arguments = ["submit", "urls.txt", "-o", "pages", "--type", "html", "--json"]
    folder = system.root / "pages"

    def save(*lines):
        (system.root / "urls.txt").write_text("\r\n".join(lines), encoding="utf-8-sig", newline="")

    def again(*more, status):
        done = system.cli(*arguments, *more, env=remote, check=False)
        assert done.returncode == status, done.stderr
        result = json.loads(done.stdout)
        assert result["jobs"] == list(map(json.loads, (folder / "loadline-results.jsonl").read_text().splitlines()))
        files = [(row["line"], system.root / file) for row in result["jobs"] for file in row["files"]]
        assert all(file.name.startswith(f"{line:04}-") for line, file in files)
        return result, {line: heading_in(file) for line, file in files if file.suffix == ".html"}

    save(f" {one} ", two, flaky, "", held.url, three)
    killed = system.spawn(*arguments, "--in-flight", 1, env=remote)
    until(lambda: site.visits_to(held.path), PATIENCE_S)
    assert "Another" in system.cli(*arguments, env=remote, check=False).stderr
    killed.kill()
    killed.wait()
    held.release.set()

    save("# edited", new, two, one, flaky, held.url, three, one)
    next(folder.glob("0002-*")).unlink()
    result, headings = again(status=1)
    assert headings == {2: "new", 3: "two", 4: "one", 6: "held", 7: "three", 8: "one"}
    assert (result["succeeded"], result["errors"], result["earlier"]) == (6, {"http_error": 1}, 2)

    is_mended.set()
    result, headings = again("--retry-failed", status=0)
    assert (headings[5], result["earlier"], len(list(folder.iterdir()))) == ("mended", 6, 7 + 2)
    seen = Counter(site.url(visit.target) for visit in site.visits)
    assert [seen[url] for url in (one, two, three, new, held.url, flaky)] == [2, 1, 1, 1, 1, 2]


def test_on_a_terminal_it_draws_a_bar_and_repeats_a_job_that_acted_only_when_told(system, site, other_site, remote):
    acts = {"url": site.url("/say?acts"), "steps": [{"do": "evaluate", "script": "throw Error('[/b]\\x1b[41m')"}]}
    (system.root / "jobs.jsonl").write_text(f"{json.dumps(acts)}\n{json.dumps({'url': other_site.url()})}\n")
    ours, theirs = pty.openpty()
    environment = system.env | remote | {"TERM": "xterm"}
    with subprocess.Popen(
        [*LOADLINE, "submit", "jobs.jsonl"], env=environment, cwd=system.root, stderr=theirs
    ) as process:
        os.close(theirs)
        screen = b""
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):
            while drawn := terminal.read(4096):
                screen += drawn
    assert process.returncode == 1
    assert ["━" in screen.decode(), b"2/2" in screen, b"[/b]" in screen, b"\x1b[41m" in screen] == [True] * 3 + [False]

    for more, code, visits in [([], "confirmation_required", 1), (["--yes"], "script_error", 2)]:
        done = system.cli("submit", "jobs.jsonl", "--retry-failed", "--json", *more, env=remote, check=False)
        assert [row["error"]["code"] for row in json.loads(done.stdout)["jobs"]] == [code, "destination_denied"]
        assert [visit.target for visit in site.visits].count("/say?acts") == visits


def test_another_machine_of_the_fleet_submits_with_its_own_web_or_with_none(system, site):
    machine = {
        "LOADLINE_DATA": str(system.root / "machine"),
        "LOADLINE_DATABASE_URL": f"postgres://loadline@/postgres?host={system.database.sockets}",
        "LOADLINE_SECRET_KEY": (system.data / "secret-key").read_text().strip(),
    }
    storage = {"LOADLINE_STORAGE_URL": system.database.artifacts.as_uri()}
    address = f"127.0.0.1:{free_port()}"
    web = system.spawn("web", "--bind", address, env=machine | storage | {"LOADLINE_ALLOWED_HOSTS": "loadline.example"})

    def is_up():
        assert web.poll() is None
        return status_of(f"http://{address}/healthz") == 200

    until(is_up, PATIENCE_S)
    # Without the storage, the file can only have come through that web.
    system.cli("submit", site.url("/say?web"), "-o", "web.html", env=machine)
    web.kill()
    web.wait()
    done = system.cli(
        "submit", "-", "-o", "alone", "--type", "html", input=site.url("/say?alone"), env=machine | storage
    )
    (alone,) = (system.root / "alone").glob("*.html")
    assert (heading_in(system.root / "web.html"), heading_in(alone)) == ("web", "alone")
    assert (done.stderr, system.sql(LENT)) == (f"[1/1] line 1: alone/{alone.name}\n", [])


def test_the_client_gets_bytes_maps_and_cancels(system, site, other_site, token, held):
    with Client(system.url, token) as client:
        assert Image.open(io.BytesIO(client.screenshot(site.url("/red"), format="jpeg"))).format == "JPEG"
        with pytest.raises(Refused) as refused:
            client.submit({"url": site.url("/red"), "steps": [{"do": "click"}]})
        assert (refused.value.status, refused.value.code, refused.value.field) == (400, "invalid", "steps[0].selector")

        jobs = [site.url("/absent"), other_site.url(), {"url": site.url("/say?mapped"), "output": "content"}]
        for _ in range(2):
            failed, denied, good = sorted(client.map(jobs, key="nightly é"), key=lambda outcome: outcome.index)
        assert isinstance(failed.error, JobFailed) and failed.job.error.status == 404
        assert (denied.error.code, denied.job, good.error) == ("destination_denied", None, None)
        assert b"<h1>mapped</h1>" in client.read(good.job)
        assert [visit.target for visit in site.visits].count("/say?mapped") == 1

        with pytest.raises(NotEnded) as late:
            client.wait(client.submit(held.url), timeout_s=0.1)
        assert client.wait(client.cancel(late.value.job)).state == "cancelled"


def test_the_client_outlasts_the_death_of_web(system, site, token, held):
    waits = []
    with (
        Client(system.url, token, on_retry=lambda error, _: waits.append(error.code)) as client,
        ThreadPoolExecutor() as pool,
    ):
        page = pool.submit(client.content, held.url)
        until(lambda: site.visits_to(held.path), PATIENCE_S)
        system.part("web").kill()
        until(lambda: waits)
        held.release.set()
        assert b"<h1>held</h1>" in page.result(PATIENCE_S)
    assert (waits[0], len(site.visits_to(held.path))) == ("unreachable", 1)
