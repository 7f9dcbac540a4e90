"""The "Try a job" page and its curl command."""

import html
import io
import json
import re
import subprocess

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from apps.jobs.models import Job
from apps.jobs.scheduling import claims
from apps.jobspec.outcome import Capture
from tests.apps.console.support import PNG, field_errors, form_values, page_text
from tests.support.factories.records import PAGE, add_group, finish

AWKWARD = "<p title='it\"s'>$(echo a) `echo b` $HOME \\ ! é \x1b[2J\n</textarea>"
STEPS = [{"do": "evaluate", "script": "'$1'", "as": "value"}]
RECORDING = {"title": "A visit", "steps": [{"type": "navigate", "url": PAGE}]}

pytestmark = pytest.mark.usefixtures("host")


def tried(console, typed):
    response = console.fill(Job, "try", typed)
    assert response.status_code == 302, page_text(response)
    return console.get(response.url.partition("#")[0])


def curl_arguments(page):
    """Return the arguments that a real shell passes to curl."""
    line = html.unescape(re.search(r"<pre[^>]*>(curl .*?)</pre>", page.text, re.DOTALL)[1])
    script = f"curl() {{ printf '%s\\0' \"$@\"; }}\n{line}"
    done = subprocess.run(["/bin/sh", "-c", script], env={"TOKEN": "mine"}, capture_output=True, text=True, check=True)
    return done.stdout.split("\0")[:-1]


def test_the_form_as_it_comes_runs_a_job_and_follows_it(console, host):
    group = add_group(host)
    page = tried(console, {})
    assert "Queued This page follows it" in page_text(page)
    finish(claims.claim_job(group), captures=[PNG])
    again = console.get(page.wsgi_request.path, headers={"Loadline-Live": "1"})
    assert "Succeeded" in page_text(again)
    assert "A preview of page.png" in again.text
    assert "<textarea" not in again.text


def test_webp_is_previewed_as_a_picture_and_markdown_as_text(console, host):
    group, page = add_group(host), tried(console, {})
    markdown = Capture("content.md", "text/markdown; charset=utf-8", "# Größe <b>".encode())
    finish(claims.claim_job(group), captures=[Capture("page.webp", "image/webp", b"RIFF"), markdown])
    shown = console.get(page.wsgi_request.path).text
    assert "A preview of page.webp" in shown
    assert "# Größe &lt;b&gt;" in shown


def test_the_curl_line_sends_the_same_job_whatever_was_typed(console):
    typed = {"html": AWKWARD, "output.type": "pdf", "output.format": "A5", "output.full_page": "on", "url": "unused"}
    *before, body, _, saved_as = curl_arguments(tried(console, typed))
    assert before == ["--fail-with-body", "http://testserver/api/v1/pdf", "-H", "Authorization: Bearer mine", "-d"]
    assert json.loads(body) == {"class": "default", "html": AWKWARD, "output": {"type": "pdf", "format": "A5"}}
    assert (body.isascii(), body.isprintable(), saved_as) == (True, True, "output.pdf")
    assert bytes(Job.objects.get().input.html).decode() == AWKWARD


def test_a_long_document_is_sent_from_a_file(console):
    page = tried(console, {"html": "x" * 5000})
    job = 'job={"class": "default", "output": {"type": "screenshot"}}'
    assert curl_arguments(page)[4:8] == ["--form-string", job, "-F", "html=@page.html"]
    assert "Save what you sent as page.html" in page_text(page)


def test_the_form_comes_back_as_it_was_filled_in(console):
    typed = {"source": "url", "url": PAGE, "steps": json.dumps(STEPS), "output.type": "", "wait_for": "#ready"}
    page = tried(console, typed | {"timeout_s": "5", "viewport.width": "390", "viewport.height": "800"})
    *before, body = curl_arguments(page)
    assert (before[1], before[5]) == ("http://testserver/api/v1/jobs", "Prefer: wait=60")
    assert json.loads(body) == {
        "class": "default",
        "url": PAGE,
        "steps": STEPS,
        "timeout_s": 5,
        "wait_for": {"selector": "#ready"},
        "viewport": {"width": 390, "height": 800},
    }
    assert console.send(page).status_code == 302
    first, second = (job.input for job in Job.objects.all())
    assert (first.work, first.terms) == (second.work, second.terms)


def test_a_login_in_an_address_is_neither_shown_nor_replaced_by_its_mask(console):
    page = tried(console, {"source": "url", "url": "https://me:hunter2@site.example/"})
    assert "hunter2" not in page.text
    assert "Put the credentials back" in page_text(page)
    assert field_errors(console.send(page)).keys() == {"url"}


def test_files_are_sent_with_the_job_and_by_the_curl_line(console):
    steps = json.dumps([{"do": "upload", "selector": "input", "files": ["a;b é.csv", "empty.txt"]}])
    files = [SimpleUploadedFile("a;b é.csv", b"1,2"), SimpleUploadedFile("empty.txt", b"")]
    page = tried(console, {"source": "url", "url": PAGE, "steps": steps, "assets": files})
    assert Job.objects.get().input.read_assets() == {"a;b é.csv": b"1,2", "empty.txt": b""}
    assert {"--form-string", 'assets=@"a;b é.csv";filename="a;b é.csv"'} <= set(curl_arguments(page))
    assert "no asset named" in field_errors(console.send(page))["steps"]


@pytest.mark.parametrize(
    ("kind", "options", "saved_as"),
    [
        ("screenshot", {"format": "webp"}, "output.webp"),
        ("content", {"format": "markdown"}, "output.md"),
        ("pdf", {"tagged": True, "metadata": {"author": "Accounts"}}, "output.pdf"),
    ],
)
def test_each_output_takes_its_own_options_and_shows_them_again(console, kind, options, saved_as):
    typed = {"image_format": "webp", "content_format": "markdown", "output.metadata.author": "Accounts"}
    page = tried(console, typed | {"output.type": kind, "output.tagged": "on", "without_javascript": "on"})
    assert (curl_arguments(page)[-1], console.send(page).status_code) == (saved_as, 302)
    wanted = {"output": {"type": kind} | options, "javascript": False}
    assert [job.input.work for job in Job.objects.all()] == [wanted] * 2


def test_a_recording_is_uploaded(console):
    page = tried(console, {"source": "recording", "recording": io.BytesIO(json.dumps(RECORDING).encode())})
    assert json.loads(curl_arguments(page)[-1])["recording"]["steps"] == RECORDING["steps"]
    assert form_values(page)["source"] == "recording"


@pytest.mark.parametrize(
    ("typed", "field", "status"),
    [
        ({"html": ""}, "html", 400),
        ({"source": "url", "url": "file:///page.html"}, "url", 400),
        ({"source": "url", "url": "http://127.0.0.1:1/"}, "url", 403),
        ({"steps": "[{"}, "steps", 400),
        ({"steps": '[{"do": "dance"}]'}, "steps", 400),
        ({"output.type": ""}, "output.type", 400),
        ({"viewport.width": "0", "viewport.height": "1"}, "viewport.width", 400),
        ({"timeout_s": "1e9"}, "timeout_s", 400),
        ({"class": "none"}, "class", 400),
        ({"source": "recording"}, "recording", 400),
        ({"source": "recording", "recording": io.BytesIO(b"\xff not JSON")}, "recording", 400),
    ],
)
def test_a_refusal_lands_on_its_field(console, typed, field, status):
    response = console.fill(Job, "try", typed)
    assert (response.status_code, list(field_errors(response))) == (status, [field])
    assert not Job.objects.exists()
