"""Validating a job's JSON, and the error messages."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from apps.jobs.admission.parsing import JobRequest
from apps.jobspec.validation import list_faults
from apps.jobspec.work import Work

EVERYTHING = {
    "url": " shop.example/a b ",
    "viewport": {"width": 800, "height": 600},
    "scale": 2,
    "wait_until": "domcontentloaded",
    "wait_for": "#ready",
    "headers": {"X-Key": "1"},
    "block": ["image"],
    "media": "print",
    "dialogs": "accept",
    "accept_status": [404],
    "fail_on": ["denied"],
    "output": "pdf",
    "steps": [
        {"do": "goto", "url": "https://shop.example/b"},
        {"do": "click", "selector": "a", "frame": "#f", "position": {"x": 1, "y": 2}, "timeout_s": 0.5},
        {"do": "fill", "selector": "a", "value": ""},
        {"do": "fill", "selector": "a", "secret": "pin"},
        {"do": "select", "selector": "a", "index": 0},
        {"do": "select", "selector": "a", "label": "L"},
        {"do": "press", "key": "Enter"},
        {"do": "hover", "selector": "a"},
        {"do": "scroll", "y": 0},
        {"do": "wait_for", "ms": 0},
        {"do": "expect", "selector": "a", "count": 0},
        {"do": "evaluate", "script": "x => x", "arg": {"a": [None]}, "as": "x"},
        {"do": "extract", "selector": "a", "attribute": "href", "all": True, "as": "links"},
        {"do": "screenshot", "format": "jpeg", "quality": 0, "clip": {"width": 1, "height": 1}},
        {"do": "pdf", "format": "a5", "margin": "1cm", "landscape": False, "page_ranges": "1-2, 4"},
        {"do": "download", "url": "https://shop.example/c"},
    ],
}
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from(["pdf", "click", "1cm"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["do", "type", "pdf", "top"]), inner),
    max_leaves=5,
)


def stored(work):
    return json.loads(json.dumps(work.model_dump(mode="json", by_alias=True, exclude_unset=True), allow_nan=False))


def faults_of(data):
    with pytest.raises(ValidationError) as refused:
        Work.model_validate(data)
    return [str(fault) for fault in list_faults(refused.value, data)]


def step(**fields):
    return {"steps": [fields]}


def test_work_reads_back_as_it_was_stored():
    work = Work.model_validate(EVERYTHING)
    assert Work.model_validate(stored(work)) == work


def test_work_knows_its_urls_its_secrets_and_whether_it_acts():
    work = Work.model_validate(EVERYTHING)
    assert work.urls[0][1].endswith("://shop.example/a%20b")
    assert [place for place, _ in work.urls] == [("url",), ("steps", 0, "url"), ("steps", 15, "url")]
    assert work.secret_names == {"pin"}
    acting = {step["do"] for step in EVERYTHING["steps"] if Work.model_validate({"steps": [step]}).acts}
    assert acting == {"click", "fill", "select", "press", "evaluate", "download"}


@pytest.mark.parametrize(
    ("data", "fault"),
    [
        ([], "Must be an object."),
        ({"ouput": "pdf"}, "ouput: Unknown field. Did you mean `output`?"),
        ({"zzz": 1}, "zzz: Unknown field."),
        ({"output": "png"}, "output: Unknown type `png`. Use one of screenshot, pdf, content."),
        ({"output": {}}, "output.type: This field is required."),
        (
            {"output": {"type": "screenshot", "fullPage": 1}},
            "output.fullPage: Unknown field. Did you mean `full_page`?",
        ),
        ({"output": {"type": "pdf", "paper": "A4"}}, "output.paper: Unknown field. Did you mean `format`?"),
        ({"output": {"type": "pdf", "pdf": 1}}, "output.pdf: Unknown field."),
        (
            {"output": {"type": "pdf", "width": 500}},
            "output.height: Give both `width` and `height`, or neither. With `single_page`, `width` is enough.",
        ),
        ({"output": {"type": "pdf", "margin": {"top": -1}}}, "output.margin.top: Must be between 0 and 200 inches."),
        (
            {"output": {"type": "screenshot", "quality": 5}},
            'output.quality: `quality` needs `format` to be "jpeg" or "webp".',
        ),
        ({"viewport": {"width": "800", "height": 1}}, "viewport.width: Must be a whole number."),
        ({"viewport": {"width": True, "height": 1}}, "viewport.width: Must be a whole number."),
        ({"scale": float("nan")}, "scale: Must be a finite number."),
        ({"scale": 9}, "scale: Must be at most 8."),
        ({"wait_for": ""}, "wait_for: Must not be empty."),
        ({"headers": {"X-A": "1\r\nX-B: 2"}}, "headers.X-A: Must be printable ASCII on one line."),
        ({"headers": {"Host": "a"}}, "headers.Host: Only the browser may set this header."),
        (step(do="clik"), "steps[0].do: Unknown step `clik`. Did you mean `click`?"),
        (step(do="click"), "steps[0].selector: This field is required."),
        (step(do="fill", selector="a"), "steps[0]: Give exactly one of `value`, `secret`, `totp`."),
        (
            step(do="pdf", name="../a"),
            "steps[0].name: Must be a plain file name: no slash, no control character and no leading dot.",
        ),
        (step(do="evaluate", script="1", as_="a"), "steps[0].as_: Unknown field. Did you mean `as`?"),
        (
            step(do="evaluate", script="1", arg=[float("inf")]),
            "steps[0].arg: Must be JSON, with finite numbers and valid Unicode.",
        ),
        (
            {"steps": [{"do": "evaluate", "script": "1", "as": "a"}] * 2},
            "steps: steps[0] and steps[1] have the same `as`; one value would be lost.",
        ),
    ],
)
def test_a_fault_has_the_users_own_path_and_plain_words(data, fault):
    assert faults_of(data) == [fault]


@pytest.mark.parametrize(
    "url", ["file:///a/s3cret", "View-Source:http://s3cret.test", "CHROME://s3cret", "javascript:s3cret"]
)
def test_only_http_is_taken_in_any_url_field_and_no_value_is_repeated(url):
    found = faults_of({"url": url, "scale": url, "steps": [{"do": "goto", "url": url}, {"do": "download", "url": url}]})
    assert [fault.partition(":")[0] for fault in found] == ["url", "steps[0].url", "steps[1].url", "scale"]
    assert "s3cret" not in str(found)


@given(st.data(), ANY_JSON)
def test_any_value_in_any_field_is_stored_or_explained(data, value):
    job = json.loads(json.dumps(EVERYTHING))
    holder = data.draw(st.sampled_from([job, *job["steps"]]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = value
    try:
        work = Work.model_validate(job)
    except ValidationError as error:
        assert all(fault.place[0] in job and fault.message for fault in list_faults(error, job))
    else:
        assert Work.model_validate(stored(work)) == work


def test_the_reference_names_every_field_and_its_examples_are_valid():
    docs = Path(__file__).parents[3] / "docs"
    reference = (docs / "job-reference.md").read_text()
    described = reference + (docs / "recordings.md").read_text()
    schema = Work.model_json_schema()
    fields = {name for model in (schema, *schema["$defs"].values()) for name in model.get("properties", ())}
    assert {name for name in fields if f"`{name}`" not in described} == set()
    examples = re.findall(r"```json\n(.*?)```", reference, re.S)
    assert [JobRequest.model_validate_json(example) for example in examples]
