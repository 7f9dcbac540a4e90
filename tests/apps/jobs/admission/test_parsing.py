"""Parsing and validating a submitted job."""

import base64

import pytest

from apps.core.errors import Invalid, TooLarge
from apps.core.job_limits import JobLimits
from apps.core.units import MB
from apps.jobs.admission.job_json import parse_json, with_output
from apps.jobs.admission.parsing import Upload, parse_submission
from apps.jobspec.work import Work

URL = "https://site.example/"
LOGO = base64.b64encode(b"logo").decode()


def accepted(fields, **files):
    return parse_submission(Upload(fields, **files), JobLimits())


def nested(depth):
    return parse_json("[" * depth + "]" * depth)


def test_a_job_without_steps_or_output_is_a_screenshot():
    assert accepted({"url": URL}).request.output.type == "screenshot"
    assert accepted({"steps": [{"do": "goto", "url": URL}]}).request.output is None


def test_what_is_stored_reads_back_as_the_same_work_without_the_files():
    fields = {"html": "<p>", "steps": [{"do": "evaluate", "script": "1", "as": "one"}], "output": "pdf", "timeout_s": 3}
    submission = accepted(fields)
    assert set(submission.work()) == {"steps", "output"}
    stored = Work.model_validate(submission.work())
    assert (stored.steps, stored.output) == (submission.request.steps, submission.request.output)


@pytest.mark.parametrize(
    ("fields", "field", "words"),
    [
        ({}, "url", "needs `url`, `html` or `steps`"),
        ({"url": URL, "html": "<p>"}, "html", "not both"),
        ({"url": URL, "timeout": 3}, "timeout", "Did you mean `timeout_s`"),
        ({"url": URL, "timeout_s": 0}, "timeout_s", "more than 0"),
        ({"url": "file:///etc/hostname"}, "url", "http"),
        ({"url": URL, "not_before": "2027-01-01T09:00:00"}, "not_before", "timezone"),
        ({"url": URL, "not_before": 1798794000}, "not_before", "with its zone"),
        ({"url": URL, "full_page": True}, "full_page", "`output.full_page`"),
        ({"steps": [{"do": "screenshot"}]}, "steps", "No page is ever opened"),
        ({"html": "<p>", "assets": {"\ud800": LOGO}}, "assets.\ud800", "relative path"),
        ({"html": ""}, "html", "empty"),
        ({"html": "\ud800"}, "html", "Unicode"),
        ({"html": "<p>", "assets": {"a.png": "not base64!"}}, "assets.a.png", "base64"),
        ({"html": "<p>", "assets": {"../a.png": LOGO}}, "assets.../a.png", "relative path"),
        ({"html": "<p>", "assets": {"a\0.png": LOGO}}, "assets.a\0.png", "relative path"),
        ({"html": "<p>", "assets": {"a.png": LOGO, "./a.png": ""}}, "assets../a.png", "Two different"),
    ],
)
def test_a_bad_job_is_refused_at_the_field_at_fault(fields, field, words):
    with pytest.raises(Invalid) as refusal:
        accepted(fields)
    assert refusal.value.faults[0].field == field
    assert words in refusal.value.faults[0].message


@pytest.mark.parametrize("name", ["img/logo.png", "./img/logo.png", "/img/logo.png", "img\\logo.png"])
def test_an_asset_is_named_as_people_write_paths(name):
    wrapped = f"{LOGO[:4]}\r\n{LOGO[4:]}\n"
    assert accepted({"html": "<p>", "assets": {name: wrapped}}).bundle.assets == {"img/logo.png": b"logo"}


def test_the_digest_ignores_order_and_the_way_files_came():
    as_json = accepted({"html": "<p>", "assets": {"a": LOGO}, "repeatable": True}).digest()
    assert as_json == accepted({"repeatable": True}, html=b"<p>", assets={"a": b"logo"}).digest()
    assert as_json != accepted({"repeatable": True}, html=b"<p>", assets={"a": b"other"}).digest()
    assert as_json != accepted({}, html=b"<p>", assets={"a": b"logo"}).digest()


def test_jobs_that_differ_only_in_a_kind_of_step_or_output_have_different_digests():
    jobs = [{"url": URL, "steps": [{"do": do, "selector": "a"}]} for do in ("click", "hover")]
    jobs += [{"url": URL, "output": output} for output in ("screenshot", "pdf", "content")]
    assert len({accepted(job).digest() for job in jobs}) == len(jobs)


def test_each_limit_takes_its_own_value_and_refuses_the_next():
    step = {"do": "evaluate", "script": "1"}
    accepted({"url": URL, "steps": [step] * 500}, size=50 * MB)
    accepted({"url": URL, "steps": [step | {"arg": nested(61)}]})
    for fields, size, limit in [
        ({"steps": [step] * 501}, 0, "500"),
        ({"url": URL}, 50 * MB + 1, "50 MB"),
        ({"steps": [step | {"arg": nested(62)}]}, 0, "64 levels"),
    ]:
        with pytest.raises(TooLarge, match=limit):
            accepted(fields, size=size)
    with pytest.raises(TooLarge, match="64 levels"):
        nested(1_000_000)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_reads_the_same_as_editors_save_it(encoding):
    assert parse_json('{\r\n"html": "é"\r\n}'.encode(encoding)) == {"html": "é"}


@pytest.mark.parametrize(
    ("text", "words"),
    [('{"a": 1, "a": 2}', "twice"), ('{"a": NaN}', "NaN"), ('{"a": 1,}', "line 1"), (b"\xff{", "utf-8")],
)
def test_ambiguous_or_broken_json_says_why(text, words):
    with pytest.raises(Invalid, match=words):
        parse_json(text)


def test_an_endpoint_sets_the_output_and_refuses_another():
    assert with_output({"output": {"landscape": True}}, {"type": "pdf"}) == {
        "output": {"landscape": True, "type": "pdf"}
    }
    with pytest.raises(Invalid, match=r"output\.type"):
        with_output({"output": "screenshot"}, {"type": "pdf"})


@pytest.mark.parametrize("job", [{"url": URL, "identity": "shop"}, {"params": {}}])
def test_a_trace_is_refused_where_it_would_hold_what_is_not_the_submitters(job):
    with pytest.raises(Invalid, match="diagnostics"):
        accepted(job | {"diagnostics": ["trace"]})


def test_json_values_are_limited_and_commas_in_strings_are_not():
    with pytest.raises(TooLarge, match="1,000,000 values"):
        parse_json(b"[" + b"[]," * 600_000 + b"0]")
    assert len(parse_json(b'["' + b'\\",[{' * 600_000 + b'"]')) == 1
