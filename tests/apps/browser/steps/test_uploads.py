"""The `upload` step, and a recording's change of a file input."""

import io
import random

import pytest
from django.core.files.uploadhandler import TemporaryFileUploadHandler
from django.http.multipartparser import MultiPartParser

from apps.egress.route_rules import RouteRules
from tests.apps.browser.support import cause, click, evaluate, result
from tests.support.factories.recordings import change, export, on

FILES = {
    "reports/März 日本.csv": b"a,b\r\n1,2\n",
    "scan.PDF": random.Random(0).randbytes(1_000_000),
    "empty.txt": b"",
    "no extension": b"\0\xff",
}
RECEIVED = [
    ("März 日本.csv", "text/csv", FILES["reports/März 日本.csv"]),
    ("scan.PDF", "application/pdf", FILES["scan.PDF"]),
    ("empty.txt", "text/plain", b""),
    ("no extension", "application/octet-stream", b"\0\xff"),
]
SEND_ON_CHANGE = "onchange='form.submit()'"
DETACHED_INPUT = """<button id=it type=button onclick="
  const input = Object.assign(document.createElement('input'), {type: 'file', name: 'file', multiple: true});
  input.onchange = () => { form.append(input); form.submit(); };
  setTimeout(() => input.click(), 50)">Choose</button>"""
FILE_PICKER = """<input id=f type=file name=file multiple hidden><button id=it type=button onclick="
  showOpenFilePicker({multiple: true}).then(async handles => {
    const chosen = new DataTransfer();
    for (const handle of handles) chosen.items.add(await handle.getFile());
    f.files = chosen.files, form.submit();
  })">Choose</button>"""


@pytest.fixture
def job(job, site):
    route = RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))
    site.add("/received", "<h1>Received</h1>")
    return lambda *page, **fields: job(*page, route=route, **{"uploads": FILES} | fields)


def form(content):
    return f"<!doctype html><form method=post action=/received enctype=multipart/form-data>{content}</form>"


def upload(selector, *names, **more):
    return {"do": "upload", "selector": selector, "files": list(names or FILES), **more}


def received(site):
    (visit,) = site.visits_to("/received")
    meta = {"CONTENT_TYPE": visit.headers["Content-Type"], "CONTENT_LENGTH": len(visit.body)}
    _, files = MultiPartParser(meta, io.BytesIO(visit.body), [TemporaryFileUploadHandler()], "utf-8").parse()
    found = []
    for file in files.getlist("file"):
        with file:
            found.append((file.name, file.content_type, file.read()))
    return found


@pytest.mark.parametrize(
    "content",
    [
        f"<input id=it type=file name=file multiple {SEND_ON_CHANGE}><script>function File() {{}}</script>",
        f"<input id=it type=file name=file multiple hidden {SEND_ON_CHANGE}>",
        f"<label id=it for=f>Files</label><input id=f type=file name=file multiple hidden {SEND_ON_CHANGE}>",
        f"<label><b id=it>Files</b><input type=file name=file multiple hidden {SEND_ON_CHANGE}></label>",
        f"<input id=it type=file name=file multiple disabled {SEND_ON_CHANGE}>"
        "<script>setTimeout(() => it.disabled = false, 700)</script>",
        DETACHED_INPUT,
        FILE_PICKER,
    ],
    ids=["input", "hidden", "label", "inside a label", "enabled later", "chooser", "showOpenFilePicker"],
)
async def test_the_site_receives_each_files_name_type_and_bytes(job, site, content):
    outcome = await job(form(content), steps=[upload("#it"), evaluate("location.pathname")])
    assert result(outcome) == {"value": "/received"}
    assert received(site) == RECEIVED
    assert outcome.acted


@pytest.mark.parametrize("content", [f"<input id=it type=file name=file multiple {SEND_ON_CHANGE}>", DETACHED_INPUT])
async def test_files_are_uploaded_in_another_sites_frame(job, site, content):
    inner = site.add("/inner", form(content)).replace("127.0.0.1", "localhost")
    steps = [upload("#it", frame="iframe"), {"do": "wait_for", "frame": "iframe", "text": "Received"}]
    result(await job(f"<iframe src={inner}></iframe>", steps=steps))
    assert received(site) == RECEIVED


async def test_files_are_uploaded_without_javascript(job, site):
    page = form("<label><b>Files</b><input type=file name=file multiple hidden></label><button>Send</button>")
    result(await job(page, javascript=False, steps=[upload("b"), click("button")]))
    assert received(site) == RECEIVED


async def test_a_file_as_large_as_the_request_limit_arrives_with_the_jobs_headers(job, site):
    data = random.Random(1).randbytes(50 * 1024 * 1024)
    steps = [upload("input", "large.zip"), click("button"), {"do": "expect", "text": "Received"}]
    page = form("<input type=file name=file><button>Send</button>")
    result(await job(page, steps=steps, uploads={"large.zip": data}, headers={"X-Team": "sales"}))
    assert received(site) == [("large.zip", "application/zip", data)]
    assert site.visits_to("/received")[0].headers["X-Team"] == "sales"


@pytest.mark.parametrize(
    ("content", "code", "message"),
    [
        ("<input id=it type=file>", "step_failed", "takes one file, and the step has 4"),
        ("<input id=it type=file multiple disabled hidden>", "step_timeout", "`#it` to be enabled"),
        ("<p id=it>Drop files here</p>", "step_timeout", "a file chooser to open after the click on `#it`"),
        ("<input id=it type=file><input id=it type=file>", "step_failed", "matches 2 elements"),
    ],
)
async def test_an_element_that_cannot_take_the_files_fails_the_step(job, content, code, message):
    outcome = await job(form(content), steps=[upload("#it", timeout_s=3)])
    assert cause(outcome)[1] == code
    assert message in outcome.failure.message


async def test_an_optional_upload_fills_a_hidden_input_and_skips_a_hidden_button(job):
    steps = [upload(selector, "empty.txt", optional=True, timeout_s=2) for selector in ("button", "input")]
    page = "<button hidden>Choose</button><input type=file hidden>"
    outcome = await job(page, steps=[*steps, evaluate("document.querySelector('input').value")])
    assert result(outcome) == {"value": "C:\\fakepath\\empty.txt"}


async def test_a_recording_uploads_the_asset_that_has_the_recorded_name(job, site):
    content = f"""<button type=button onclick='it.click()'>Choose</button>
    <input id=it type=file name=file hidden oncancel='remove()' {SEND_ON_CHANGE}>"""
    chosen = change(
        "C:\\fakepath\\scan.PDF", "#it", "text/C:\\fakepath\\scan.PDF", assertedEvents=[{"type": "navigation"}]
    )
    outcome = await job(form(content), recording=export(on("click", "aria/Choose"), chosen))
    assert (outcome.failure, outcome.warnings) == (None, [])
    assert received(site) == RECEIVED[1:2]


async def test_a_recording_clears_a_file_input(job):
    steps = [change("C:\\fakepath\\empty.txt", "input"), change("", "input")]
    cleared = {"type": "waitForExpression", "expression": "seen.join() === '1,0'"}
    page = "<script>seen = []</script><input type=file onchange='seen.push(files.length)'>"
    result(await job(page, recording=export(*steps, cleared)))
