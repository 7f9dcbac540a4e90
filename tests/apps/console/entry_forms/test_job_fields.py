"""Editing the job of a class or a recurring job through form fields."""

import io
import json
import re

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from apps.jobs.models import RecurringJob
from apps.policies.models import WorkloadClass
from tests.apps.console.entry_forms.test_policy_forms import get_stored, save_entry
from tests.apps.console.support import field_errors, form_values, page_text
from tests.support.factories.records import PAGE

CLICK = {"do": "click", "selector": "#latest", "frame": ["#a"], "timeout_s": 2.0}
INTRICATE = {
    "html": "\n<p>é</p>\r\n\r<i>\t</i> ",
    "assets": {"a.css": "YQ=="},
    "wait_for": {"selector": " #a,\n#b ", "state": "hidden"},
    "steps": [CLICK, {"do": "evaluate", "script": "1 +\n1", "as": "sum"}],
    "output": {"type": "screenshot", "format": "jpeg", "quality": 50},
    "block": ["image"],
}


def job_after(console, job, typed):
    row = save_entry("classes", representative=job)
    response = console.fill(row, "edit", {f"representative.{name}": value for name, value in typed.items()}, weight="2")
    assert response.status_code == 302, field_errors(response)
    return get_stored("classes")["representative"]


def unfolded(page):
    return re.findall(r'<details class="ll-card" open>\s*<summary>([^<]*)', page.text)


@pytest.mark.parametrize(
    ("typed", "differences"),
    [
        ({}, {}),
        ({"wait_for": "#a,#b"}, {}),  # as a browser sends it back
        ({"wait_for": "#c"}, {"wait_for": {"selector": "#c", "state": "hidden"}}),
        ({"wait_for.text": "Total"}, {"wait_for": {"text": "Total", "state": "hidden"}}),
        ({"wait_for": ""}, {"wait_for": None}),
        ({"url": PAGE}, {"url": PAGE, "html": None, "assets": None}),
        ({"html": "<p>\r\n"}, {"html": "<p>\n"}),
        ({"output": "whole_page"}, {"output": INTRICATE["output"] | {"full_page": True}}),
        ({"output": "pdf"}, {"output": "pdf"}),
        ({"output": "markdown"}, {"output": {"type": "content", "format": "markdown"}}),
        ({"steps": "Thanks"}, {"steps": [*INTRICATE["steps"], {"do": "expect", "text": "Thanks"}]}),
    ],
    ids=str,
)
def test_a_field_changes_its_own_part_and_nothing_else(console, typed, differences):
    wanted = {name: value for name, value in (INTRICATE | differences).items() if value is not None}
    assert job_after(console, INTRICATE, typed) == wanted


def test_an_expected_text_is_replaced_and_removed_and_headers_are_kept(console):
    job = {"url": PAGE, "headers": {"Authorization": "telltale"}, "output": "screenshot"}
    first = job_after(console, {"url": PAGE, "headers": job["headers"]}, {"steps": "One"})
    assert first == job | {"steps": [{"do": "expect", "text": "One"}]}
    assert job_after(console, first, {"steps": "Two"}) == job | {"steps": [{"do": "expect", "text": "Two"}]}
    assert job_after(console, first, {"steps": ""}) == job


def test_a_chosen_file_replaces_the_asset_of_its_name_and_another_address_keeps_the_rest(console):
    steps = [{"do": "upload", "selector": "input", "files": ["a.csv", "b.csv"]}]
    job = {"url": PAGE, "steps": steps, "assets": {"a.csv": "YQ==", "b.csv": "YQ=="}}
    typed = {"url": PAGE + "2", "assets": SimpleUploadedFile("b.csv", b"b")}
    assert job_after(console, job, typed) == job | {"url": PAGE + "2", "assets": {"a.csv": "YQ==", "b.csv": "Yg=="}}


def test_nothing_of_the_bundled_job_is_carried_into_ones_own(console):
    row = WorkloadClass.objects.get()
    assert "The bundled sample page" in page_text(console.open(row))
    console.fill(row, "edit", {"representative.url": PAGE})
    assert get_stored("classes", "default")["representative"] == {"url": PAGE}
    console.fill(row, "edit", {"representative.url": ""})
    assert get_stored("classes", "default")["representative"] is None


def test_a_recurring_job_is_made_without_json(console):
    save_entry("identities", "account", **{"class": "default"})
    typed = {"name": "it", "class": "default", "cron": "0 3 * * *"}
    assert field_errors(console.fill(RecurringJob, "add", typed)).keys() == {"job.url"}
    console.fill(RecurringJob, "add", typed | {"job.url": PAGE, "job.output": "pdf", "job.identity": "account"})
    assert get_stored("recurring_jobs")["job"] == {"url": PAGE, "output": "pdf", "identity": "account"}
    assert f"Opens {PAGE} Waits for — Steps — Output PDF" in page_text(console.open(RecurringJob.objects.get()))
    assert "Latest jobs" not in page_text(console.open(RecurringJob.objects.get()))


@pytest.mark.parametrize(
    ("typed", "field", "message"),
    [
        ({".url": "ftp://site.example"}, ".url", "http"),
        ({".url": PAGE + "2", ".html": "<p>"}, ".html", "not both"),
        ({".wait_for": "#a", ".wait_for.text": "b"}, ".wait_for", "exactly one"),
        ({"": '{"url": "ftp://site.example"}'}, "", "url"),
        ({"": '{"steps": [{"do": "clik"}]}', ".output": "pdf"}, "", "steps"),
        ({"": "[1]", ".output": "pdf"}, "", "JSON object"),
        ({"": '{"recording": 5, "wait_for": 1, "output": 2}', ".steps": "a", ".wait_for": "b"}, "", ""),
        ({".recording": b"\xff{"}, ".recording", "not valid JSON"),
        ({".recording": b"[]"}, ".recording", "not an export"),
        ({".recording": b" " * 1_100_000}, ".recording", "limit of 1 MB"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_is_beside_what_was_typed_and_is_unfolded(console, typed, field, message):
    row = save_entry("classes", representative={"url": PAGE})
    sent = {
        f"representative{name}": io.BytesIO(value) if isinstance(value, bytes) else value
        for name, value in typed.items()
    }
    page = console.fill(row, "edit", sent)
    assert message in field_errors(page)[f"representative{field}"]
    assert ("Representative job as JSON" in unfolded(page)) == ("" in typed)
    assert get_stored("classes")["representative"] == {"url": PAGE}


def test_an_uploaded_recording_becomes_the_job_and_survives_other_edits(console):
    steps = [{"type": "navigate", "url": PAGE}, {"type": "change", "selectors": [["#pin"]], "value": "telltale"}]
    export, row = {"title": "Log in", "steps": steps}, save_entry("classes", representative=INTRICATE)

    def upload(**more):
        return console.fill(row, "edit", {"representative.recording": io.BytesIO(json.dumps(export).encode())} | more)

    refused = upload(weight="0")
    assert "Choose the file again" in field_errors(refused)["representative.recording"]
    assert upload().status_code == 302
    kept = {name: INTRICATE[name] for name in ("output", "block")}
    assert get_stored("classes")["representative"] == kept | {"recording": export}
    assert "telltale" not in refused.text + console.open(row).text + console.open(row, "edit").text
    console.fill(row, "edit", {"representative.steps": "Welcome"})
    *same, added = get_stored("classes")["representative"]["recording"]["steps"]
    assert (same, added) == (steps, {"type": "waitForElement", "selectors": [["text/Welcome"]]})
    assert form_values(console.open(row, "edit"))["representative.steps"] == "Welcome"
    export["steps"] = steps[:1]
    upload()
    assert get_stored("classes")["representative"]["recording"]["steps"] == [steps[0], added]
    export["steps"] = [{"type": "dance"}]
    assert "Step 1" in field_errors(upload())["representative.recording"]


def test_a_stale_form_keeps_the_steps_that_someone_else_added(console):
    page = console.open(save_entry("classes", representative={"url": PAGE}), "edit")
    save_entry("classes", representative={"url": PAGE, "steps": [CLICK]})
    asked = console.send(page, {"representative.output": "pdf"})
    assert "Someone has changed this" in page_text(asked)
    assert console.send(asked).status_code == 302
    assert get_stored("classes")["representative"] == {"url": PAGE, "steps": [CLICK], "output": "pdf"}


def test_a_link_unfolds_its_field_and_leads_back_only_into_the_console(console):
    row = save_entry("classes")
    assert unfolded(console.open(row, "edit")) == ["Class", "Representative job"]
    page = console.open(row, "edit", field="attempts", next="/admin/readiness/")
    assert unfolded(page) == ["Queue, time and retries"]
    assert re.findall(r'name="([^"]*)"[^>]* autofocus', page.text) == ["attempts"]
    assert console.send(page).url == "/admin/readiness/"
    for elsewhere in ("//site.example/admin/", "https://site.example/", "/admin/\n"):
        assert console.send(console.open(row, "edit", next=elsewhere)).url.endswith(f"/{row.pk}/")
