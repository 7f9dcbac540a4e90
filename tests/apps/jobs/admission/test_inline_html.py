"""JSON above 1 MB, whose `html` is read straight into bytes."""

import json

import pytest

from apps.core.errors import Invalid
from apps.jobs.admission.inline_html import parse_jobs
from apps.jobs.admission.job_json import parse_json

HTML = '<p title="é">\\ \n🚢🚢 あ</p>' * 30_000 + "x" + "🚢" * 300_000


@pytest.mark.parametrize("ensure_ascii", [True, False])
def test_the_html_of_a_job_or_a_batch_is_read_as_utf_8(ensure_ascii):
    sent, read = {"class": "é", "html": HTML}, {"class": "é", "html": HTML.encode()}
    assert parse_jobs(json.dumps(sent, ensure_ascii=ensure_ascii).encode()) == read
    batch = json.dumps([sent, 7, {"html": "<p>"}, sent], ensure_ascii=ensure_ascii)
    assert parse_jobs(batch.encode()) == [read, 7, {"html": "<p>"}, read]


@pytest.mark.parametrize("job", [{"params": {"html": HTML}}, {'not "html': HTML}, {"html": HTML + "\ud800"}])
def test_anything_else_is_parsed_as_usual(job):
    assert parse_jobs(json.dumps(job).encode()) == job


@pytest.mark.parametrize("ending", [b'\\x"}', b'\n"}', b'\xff"}', b'", "html": "again"}', b'",}', b""])
def test_errors_are_those_of_the_usual_parser(ending):
    data = b'{"html": "' + b"x" * 2**21 + ending
    with pytest.raises(Invalid) as usual:
        parse_json(data)
    with pytest.raises(Invalid) as large:
        parse_jobs(data)
    assert str(large.value) == str(usual.value)
