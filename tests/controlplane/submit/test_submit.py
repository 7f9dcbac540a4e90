"""How `loadline submit` parses files and options, and its output folder's journal."""

import json
import re
from contextlib import closing, nullcontext
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.core.errors import Conflict, Invalid, Refusal
from controlplane.client import Artifact
from controlplane.submit import command as submit
from controlplane.submit import journal, sources
from controlplane.submit.asset_folder import with_assets
from controlplane.submit.job_list import ListItem
from tests.controlplane.client.test_client import TOKEN, with_warnings
from tests.support.commands import command
from tests.support.factories.recordings import change, export

A, B = "https://a.example/x?q=1#top", "https://b.example/"
EXPORT = {"title": "Checkout", "steps": [{"type": "navigate", "url": A}]}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def saved_as(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return sources.read(name)

    return saved_as


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("urls.txt", ["# pages", f" \t{A}\u00a0", "", "\ufeffb.example\u200b  # the other", " "]),
        ("urls.TXT", ["URL", A, "", B]),
        ("urls.csv", ["Landing page", f'"{A}"', '""', "b.example"]),
        ("urls.csv", ["url,,", f"{A},,", ",,", f'"{B}","",""']),
        ("urls.csv", ["sep=;", f"{A};", '"# one, two"', f" {B} ;"]),
        ("jobs.jsonl", ["", json.dumps({"url": A}), "# the other", f' "{B}" ', ""]),
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(read, name, lines, ending, encoding):
    assert read(name, ending.join(lines), encoding) == [(2, {"url": A}), (4, {"url": B})]


@pytest.mark.parametrize(
    ("name", "line", "words"),
    [
        ("urls.txt", f"{A} {B}", "not one URL"),
        ("urls.txt", "Pricing", "not a URL"),
        ("urls.txt", "3.5", "not a URL"),
        ("urls.txt", "sales@a.example", "not a URL"),
        ("urls.txt", "ftp://a.example", "Only http"),
        ("urls.txt", "https://a.example/é", "not UTF-8"),
        ("urls.csv", f"{A},Home", "not one column"),
        ("urls.csv", f"{A};Home", "not one column"),
        ("urls.csv", f'"{A}";"Home"', "not one column"),
        ("urls.csv", f"{A}\tHome", "not one column"),
    ],
)
def test_a_doubtful_line_is_named(read, name, line, words):
    with pytest.raises(Invalid, match=f"^{name}, line 3: .*{words}"):
        read(name, f"{B}\r\n\r\n{line}\r\n", "cp1252")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("urls.csv", f"htps:/a.example\n{B}", "line 1"),
        ("urls.txt", "# nothing\n", "no URL or job"),
        ("jobs.jsonl", '{"url": "a"}\n{"url": \n7', "line 2: This is not valid JSON.*line 3: A job is"),
        ("jobs.json", '[{"url": "a"}, null]', "item 2: A job is"),
        ("jobs.json", '[\n{"url": "a"}\n{}]', "line 3"),
        ("urls.xlsx", "PK", "none of"),
    ],
)
def test_a_file_that_cannot_be_used_says_where(read, name, text, words):
    with pytest.raises(Invalid, match=words):
        read(name, text)


def test_a_quoted_cell_keeps_its_commas_and_an_export_becomes_a_recording(read):
    assert read("urls.csv", '"https://a.example/@1,2;3"') == [(1, {"url": "https://a.example/@1,2;3"})]
    assert read("jobs.json", json.dumps([B, EXPORT])) == [(1, {"url": B}), (2, {"recording": EXPORT})]


@pytest.mark.parametrize(
    ("arguments", "job"),
    [
        (["--params", '{"n": 1}', "--class", "py"], {"params": {"n": 1}, "class": "py"}),
        (
            ["export.json", "--secret", "[name=pin]=pin", "--secret", "7=password", "-o", "a.pdf"],
            {"recording": EXPORT, "secrets": {"[name=pin]": "pin", "7": "password"}, "output": {"type": "pdf"}},
        ),
        (
            ["export.json", "--secret", "7=password", "--totp", "[name=code]=otp"],
            {"recording": EXPORT, "secrets": {"7": "password", "[name=code]": {"totp": "otp"}}},
        ),
        (
            [B, "--fields", '{"output": {"full_page": true}}', "--type", "JPG"],
            {"url": B, "output": {"type": "screenshot", "format": "jpeg", "full_page": True}},
        ),
    ],
)
def test_options_become_fields_of_the_job(read, monkeypatch, arguments, job):
    read("export.json", json.dumps(EXPORT), "utf-8-sig")
    client = mock.Mock(**{"submit.side_effect": InterruptedError})
    monkeypatch.setattr(submit, "_open_client", lambda *_: nullcontext(client))
    with pytest.raises(InterruptedError):
        command("submit", *arguments)
    client.submit.assert_called_once_with(job)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "Give a URL"),
        (["absent.html"], "There is no file"),
        (["absent.txt"], "There is no file"),
        (["page.html", "-o", "page.html"], "overwrite the input"),
        ([B, "-o", "page.gif"], "extension chooses"),
        ([B, "-o", "page.png", "--type", "pdf"], "differs"),
        ([B, "--params", "{"], "--params: This is not valid JSON"),
        ([B, "--secret", "password"], "--secret"),
        ([B, "--totp", "otp"], "--totp"),
        ([B, "--secret", "7=otp", "--totp", "7=otp"], "names the step 7 too"),
        (["urls.txt", "-o", "page.pdf"], "it is a folder"),
        (["urls.txt", "--in-flight", "0"], "--in-flight"),
        ([B, "--server", ""], "must be like https://"),
        ([B, "--server", "{site}"], "LOADLINE_TOKEN"),
        ([B, "--server", "{site}", "--as", "app"], "the token says who acts"),
    ],
)
def test_a_command_that_cannot_work_is_refused_before_anything_is_sent(read, site, monkeypatch, arguments, words):
    monkeypatch.delenv("LOADLINE_TOKEN", raising=False)
    read("urls.txt", B)
    read("page.html", "<p>")
    with pytest.raises(Refusal, match=words):
        command("submit", *(argument.replace("{site}", site.url()) for argument in arguments))
    assert site.connections == 0


@given(st.text(), st.text(), st.sampled_from(["output", "step"]))
def test_a_files_name_stays_in_its_folder_and_has_no_password_or_query(path, name, purpose):
    task = ListItem(7, {"url": f"https://me:HUNTER2@a.example/{path * 50}?key=HUNTER2"}, "abcdef0123")
    file = task.get_file_name(Artifact("1", f"../{name * 50}", "", 0, purpose))
    assert re.fullmatch(r"0007-a-example[^/\\\0]*", file) and len(file.encode()) <= 255
    assert "hunter2" not in file.lower()


def test_the_journal_keeps_its_keys_and_records_through_a_torn_line(tmp_path):
    with closing(journal.Journal(tmp_path)) as first:
        key = first.key("a")
        first.put("a", {"id": "1"})
    with (tmp_path / journal.FILE_NAME).open("a") as file:
        file.write('{"mark": "b", "rec')
    (tmp_path / ".loadline-00.part").touch()
    with closing(journal.Journal(tmp_path)) as second:
        second.put("c", {"id": "3"})
    with closing(journal.Journal(tmp_path)) as third:
        assert (third.key("a"), *map(third.get, "abc")) == (key, {"id": "1"}, None, {"id": "3"})
    assert [file.name for file in tmp_path.iterdir()] == [journal.FILE_NAME]


def test_a_damaged_journal_is_not_taken_for_a_fresh_start(tmp_path):
    (tmp_path / journal.FILE_NAME).write_text("notes\n")
    with pytest.raises(Conflict, match="Line 1"):
        journal.Journal(tmp_path)


@pytest.mark.filterwarnings("error::controlplane.client.IncompleteCaptureWarning")
def test_an_incomplete_capture_is_saved_and_reported_also_by_a_later_run(read, site, monkeypatch, capsys):
    monkeypatch.setenv("LOADLINE_TOKEN", TOKEN)
    with_warnings(site, incomplete=True)
    read("urls.txt", B)
    server = ("--server", site.url(), "--patience", "0")

    assert json.loads(command("submit", B, "-o", "page.png", "--json", *server))["incomplete"] is True
    assert capsys.readouterr().err.splitlines() == [
        r"warning: not_settled: /feed\x1b[2J was open.",
        "warning: not_settled: Another.",
        "The job 7 succeeded, but its result may be incomplete. See the warnings above.",
    ]
    assert command("submit", "urls.txt", *server).startswith("1 of 1 succeeded, 1 of them may be incomplete.")
    assert capsys.readouterr().err.endswith(" (may be incomplete)\n")
    again = json.loads(command("submit", "urls.txt", "--json", *server))
    assert (again["earlier"], again["incomplete"], again["jobs"][0]["incomplete"]) == (1, 1, True)


def test_a_job_without_html_gets_only_the_visible_files_that_it_uploads(tmp_path):
    folder = tmp_path / "files"
    (folder / "out").mkdir(parents=True)
    for name in ("out/Ma\u0308rz.csv", "cv.pdf", "other.txt", ".env", "../outside.txt"):
        (folder / name).write_text(name)
    names = ["./out/März.csv", ".env", "../outside.txt", str(tmp_path / "outside.txt"), "out", "x" * 300, "a\0"]
    steps = [{"do": "upload", "selector": "input", "files": names}]
    (file,) = with_assets({"url": A, "steps": steps}, folder)["assets"].values()
    assert file.read_text() == "out/Ma\u0308rz.csv"
    recording = export(change("C:\\fakepath\\cv.pdf", "input"))
    assert with_assets({"recording": recording}, folder)["assets"] == {"cv.pdf": folder / "cv.pdf"}
    assert with_assets({"url": A, "steps": "nonsense"}, folder) == {"url": A, "steps": "nonsense"}


def test_a_job_whose_file_has_changed_is_a_new_job(tmp_path):
    def fingerprint(content):
        (tmp_path / "a.csv").write_text(content)
        return list(journal.fingerprint_jobs([{"url": A, "assets": {"a.csv": tmp_path / "a.csv"}}]))

    assert fingerprint("1") == fingerprint("1") != fingerprint("2")


def test_markdown_is_not_saved_as_html():
    with pytest.raises(Invalid, match=r"output\.format: Must be 'html'"):
        sources.apply_options({"url": A, "output": {"format": "markdown"}}, {}, "html")
