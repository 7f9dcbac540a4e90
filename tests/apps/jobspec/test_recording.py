"""Validating a recording, and hiding the text that was typed in it."""

import json
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from apps.configuration.entries import embedded_jobs
from apps.core.errors import Invalid, Refusal, TooLarge
from apps.core.job_limits import JobLimits
from apps.core.units import MB
from apps.jobs.admission.job_json import with_output
from apps.jobs.admission.parsing import Upload, parse_submission
from apps.jobs.inputs import mask_credentials, mask_secrets
from apps.jobs.trials import services as trials
from apps.jobspec.work import Work
from tests.support.factories.recordings import change, down, export, navigate, on, up, viewport

URL = "https://shop.example/"
PASSWORD = "hunter2Zebra&Quux"
FIELD = ("aria/Password", "#password", 'xpath///*[@id="password"]')
LOGIN = export(
    viewport(800, 600),
    navigate(URL),
    change("alice", "#name"),
    on("click", *FIELD, offsetX=3.5, offsetY=4, deviceType="pen"),
    change("hunter2", *FIELD),
    down("Shift"),
    up("Z"),
    up("Shift"),
    change(PASSWORD, *FIELD, "text/hunter2"),
    down("Enter", assertedEvents=[{"type": "navigation", "url": f"{URL}?p=hunter2Zebra%26Quux", "title": PASSWORD}]),
    up("x"),
    up("Enter"),
    on("click", "#password", "text/hunter2Zebra&"),
    on("click", "#ok", target=f"{URL}window?p=hunter2Zebra%26Quux"),
    {"type": "close"},
    title=f"Log in with {PASSWORD}",
    timeout=5000,
    selectorAttribute="data-test",
)


def accepted(fields, **limits):
    return parse_submission(Upload(fields), JobLimits(**limits))


def refusal(fields, kind=Invalid, **limits):
    with pytest.raises(kind) as refused:
        accepted(fields, **limits)
    return str(refused.value)


def in_policy(job, stored=None):
    return embedded_jobs.validate_job(job, stored, "shop", JobLimits())


def traces(value):
    return re.findall(r'hunter2|Zebra|Quux|"[Zx]"', json.dumps(value))


def test_a_bare_export_is_the_job_that_has_it_as_its_recording():
    bare, wrapped = accepted(LOGIN), accepted({"recording": LOGIN})
    assert (bare.work(), bare.digest()) == (wrapped.work(), wrapped.digest())
    assert set(bare.work()) == {"recording"}
    assert Work.model_validate(bare.work()).recording == bare.request.recording


def test_fields_beside_a_bare_export_are_the_jobs():
    request = accepted(with_output(LOGIN | {"class": "shop"}, {"type": "pdf"})).request
    assert (request.class_, request.output.type, request.recording.timeout) == ("shop", "pdf", 5000)
    assert "Did you mean `identity`" in refusal(LOGIN | {"identiy": "shop-1"})
    assert refusal({"title": "Mine", "steps": [{"do": "goto", "url": URL}]}) == "title: Unknown field."


def test_a_recording_tells_what_it_opens_and_whether_it_acts():
    looking = accepted(export(navigate("chrome://new-tab-page/"), navigate("shop.example"), on("hover", "a")))
    assert (looking.request.urls, looking.acts) == ([(("recording", "steps", 1, "url"), URL)], False)
    assert all(
        accepted(export(navigate(URL), step)).acts for step in (on("click", "a"), change("", "a"), down("Enter"))
    )


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ({"type": "customStep", "name": "x"}, "steps[1].type: Step 2 (customStep): This type of step cannot be"),
        ({"type": "startTimespan"}, "Step 2 (startTimespan): This type"),
        ({"type": "keydown"}, "cannot be replayed. Did you mean `keyDown`?"),
        (down("a", target="Main"), "steps[1].target: Step 2 (keyDown): Must be `main`, or the URL"),
        ({"key": "a"}, "steps[1].type: Step 2: This field is required."),
        (navigate("FILE:///etc/hosts"), "steps[1].url: Step 2 (navigate): Only http and https"),
        (navigate("chrome://settings"), "Step 2 (navigate): Only http and https"),
        (on("click", []), "steps[1].selectors: Step 2 (click): Must not be empty."),
        (change([PASSWORD], "a"), "steps[1].value: Step 2 (change): Must be text."),
        (on("waitForElement", "a", operator=">"), "steps[1].operator: Step 2 (waitForElement): Must be"),
    ],
)
def test_a_bad_step_is_refused_by_its_number_and_type(step, words):
    assert words in (message := refusal(export(navigate(URL), step)))
    assert not traces(message)


def test_a_recording_keeps_to_the_rules_and_limits_of_steps():
    assert "not both" in refusal({"recording": LOGIN, "steps": [{"do": "goto", "url": URL}]})
    assert "No page is ever opened" in refusal(export(navigate("about:blank")))
    assert refusal(LOGIN, TooLarge, steps=14) == "recording.steps: 15 steps are past the limit of 14."
    assert "limit of 2 MB" in refusal({"recording": LOGIN | {"notes": "x" * 2 * MB}}, TooLarge)
    wide = export(viewport(4000, 4000, deviceScaleFactor=3), navigate(URL))
    assert "Step 1 (setViewport): The window is past the limit of 120 megapixels" in refusal(wide, TooLarge)


@pytest.mark.parametrize("which", ["5", 9, "#password", "aria/Password"])
def test_a_swapped_value_is_stored_nowhere(which):
    job = LOGIN | {"identity": "shop-1", "secrets": {which: "password"}}
    submission = accepted(job)
    for stored in (submission.work(), in_policy(job)):
        assert not traces(stored)
        steps = stored["recording"]["steps"]
        assert [step["type"] for step in steps] == [step["type"] for step in LOGIN["steps"]]
        typing = [(step.get("value"), step.get("secret")) for step in steps if step["type"] == "change"]
        assert typing == [("alice", None), (None, "password"), (None, "password")]
        assert steps[8]["selectors"] == [[selector] for selector in FIELD]
        assert accepted(stored).request.secret_names == {"password"}


def test_a_secret_is_typed_only_where_it_was_asked_for():
    prompt = export(navigate(URL), change("alice", "#line"), down("Enter"), change(PASSWORD, "#line"))
    assert accepted(prompt | {"secrets": {"4": "password"}}).request.recording.steps[1].value == "alice"
    twice = export(navigate(URL), change(PASSWORD, "#new"), change(PASSWORD, "#again"))
    assert "Step 3 (change): It types the same text" in refusal(twice | {"secrets": {"2": "password"}})
    assert not traces(accepted(twice | {"secrets": {"2": "password", "3": "password"}}).work())


@pytest.mark.parametrize(
    "step",
    [
        navigate(f"{URL}?p=hunter2Zebra%26Quux"),
        on("click", f"text/{PASSWORD}"),
        on("waitForElement", "#p", properties={"value": PASSWORD}),
        {"type": "waitForExpression", "expression": f"p.value === '{PASSWORD}'"},
    ],
)
def test_text_that_a_step_needs_is_hidden_and_cannot_be_swapped(step):
    job = export(navigate(URL), change(PASSWORD, "#p"), step)
    assert f"Step 3 ({step['type']}): It holds the text" in refusal(job | {"secrets": {"2": "password"}})
    stored = in_policy(job)
    assert not traces(mask_secrets(stored))
    assert in_policy(mask_secrets(stored), stored) == stored


def test_a_key_of_secrets_that_names_no_step_is_not_repeated():
    message = refusal(LOGIN | {"secrets": {PASSWORD: "password"}})
    assert (message.endswith("Those steps are: 3, 5, 9."), traces(message)) == (True, [])
    assert "belongs to a `recording`" in refusal({"url": URL, "secrets": {"1": "password"}})


def test_typed_values_are_in_no_summary_or_description():
    work = accepted(LOGIN | {"steps": [navigate("https://me:Quux@shop.example/"), *LOGIN["steps"]]}).work()
    summary = mask_credentials(work)
    assert (traces(summary), summary["recording"]["steps"][3]["value"]) == ([], "***")
    assert traces(work)
    assert trials.describe_job(in_policy(LOGIN)) == "a recording, 15 steps"


def test_exported_policy_hides_typed_values_and_keeps_them_when_it_is_applied():
    stored = in_policy(LOGIN)
    shown = mask_secrets(stored)
    assert not traces(shown)
    assert in_policy(shown, stored) == stored

    def with_step(step):
        return {"recording": shown["recording"] | {"steps": [step, *shown["recording"]["steps"]]}}

    assert in_policy(with_step(on("hover", "a")), stored)["recording"]["steps"][1:] == stored["recording"]["steps"]
    assert not traces(in_policy(shown | {"secrets": {"#password": "password"}}, stored))
    for job, before in [
        (shown, None),
        (with_step(navigate("other.example")), stored),
        (with_step(change("***", "a")), stored),
    ]:
        with pytest.raises(Invalid, match="keeps what is stored"):
            in_policy(job, before)


@given(st.data(), st.recursive(st.none() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3))
def test_any_value_in_any_field_is_stored_or_explained(data, value):
    job = json.loads(json.dumps(LOGIN | {"secrets": {"9": "password"}}))
    holder = data.draw(st.sampled_from([job, *job["steps"]]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = value
    try:
        stored = in_policy(job)
    except Refusal as refused:
        assert all(fault.place and fault.message for fault in refused.faults)
    else:
        assert in_policy(mask_secrets(stored), stored) == stored


def test_the_manuals_example_is_a_job():
    (example,) = re.findall(r"```json\n(.*?)```", (Path(__file__).parents[3] / "docs/recordings.md").read_text(), re.S)
    assert accepted(json.loads(example)).request.secret_names == {"password"}
