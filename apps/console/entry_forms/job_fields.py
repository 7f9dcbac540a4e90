"""Convert between a job in a policy entry and form fields. Options that have no field are preserved unchanged."""

import base64
import re
from collections.abc import Iterable, Mapping
from typing import Any

from django import forms
from django.core.files.uploadedfile import UploadedFile

from apps.console.components.forms import MultipleFileField
from apps.console.entry_forms.schema_fields import JsonField
from apps.core.errors import Invalid, TooLarge
from apps.core.rendering.formats import pluralize
from apps.core.units import MB
from apps.jobs.admission.parsing import parse_json

JobData = dict[str, Any]

_MAX_RECORDING_MB = 1
_CONDITIONS = ("selector", "text", "url", "script", "ms")
_WHOLE_PAGE = "whole_page"
_TEXT_FORMATS = ("text", "markdown")
_PAGE_JOB_FIELDS = ("url", "html", "recording", "wait_for", "wait_for.text", "steps", "assets")
_RECORDING_HELP = "A file takes the place of the address and of both waits. The text to expect stays."
OUTPUTS = {
    "": "The default",
    "screenshot": "Screenshot of the window",
    _WHOLE_PAGE: "Screenshot of the whole page",
    "pdf": "PDF",
    "content": "HTML, after its scripts have run",
    "text": "The page as plain text",
    "markdown": "The page as Markdown",
}


class _SingleLineField(forms.CharField):
    def has_changed(self, initial: Any, data: Any) -> bool:
        # A browser strips line breaks from a single-line input, which is not an edit.
        return re.sub("[\r\n]", "", initial or "").strip() != re.sub("[\r\n]", "", data or "").strip()


class _HtmlField(forms.Field):
    widget = forms.Textarea({"rows": 3, "spellcheck": "false"})

    def to_python(self, value: str | None) -> str:
        """Normalise the text, because a browser submits every line break as CRLF and replaces NUL."""
        text = re.sub("\r\n?", "\n", value or "").replace("\0", "\ufffd")
        return text if text.strip() else ""

    def has_changed(self, initial: Any, data: Any) -> bool:
        return self.to_python(initial) != self.to_python(data)


def get_steps(job: JobData) -> list[Any]:
    holder = job.get("recording") or job
    steps = holder.get("steps") if isinstance(holder, dict) else None
    return steps if isinstance(steps, list) else []


def get_condition(document: dict[str, Any], name: str = "wait_for") -> dict[str, Any]:
    """Return a job's wait or a login's check as a dict, also if it is given as just a selector."""
    value = document.get(name)
    return {"selector": value} if isinstance(value, str) else dict(value) if isinstance(value, dict) else {}


def get_output_choice(job: JobData) -> str:
    if not isinstance(output := job.get("output") or "", dict):
        return str(output)
    if output.get("format") in _TEXT_FORMATS:
        return str(output["format"])
    return _WHOLE_PAGE if output.get("full_page") else str(output.get("type", ""))


def _build_expect_step(job: JobData, text: str) -> dict[str, Any]:
    if job.get("recording"):
        return {"type": "waitForElement", "selectors": [[f"text/{text}"]]}
    return {"do": "expect", "text": text}


def _get_expected_text(job: JobData) -> str:
    """Return the expected text if the last step is exactly what `_build_expect_step` builds."""
    match get_steps(job)[-1:]:
        case [{"text": str(text)} as step] | [{"selectors": [[str(text)]]} as step]:
            text = text.removeprefix("text/") if job.get("recording") else text
            return text if step == _build_expect_step(job, text) else ""
    return ""


def to_form_values(job: JobData) -> dict[str, Any]:
    """Return the job's values, keyed like `build_fields`."""
    condition = get_condition(job)
    return {
        **{name: job.get(name) or "" for name in ("url", "html", "identity")},
        "output": get_output_choice(job),
        "wait_for": condition.get("selector") or "",
        "wait_for.text": condition.get("text") or "",
        "steps": _get_expected_text(job),
        "params": job.get("params"),
    }


def line_field(label: str, help_text: str, example: str = "") -> forms.Field:
    widget = forms.TextInput({"placeholder": example, "spellcheck": "false"})
    return _SingleLineField(label=label, help_text=help_text, required=False, widget=widget)


def recording_field(label: str, help_text: str) -> forms.Field:
    help_text = f"{help_text} In DevTools, open Recorder, record, and export as JSON.".strip()
    widget = forms.FileInput({"accept": ".json,application/json"})
    return forms.FileField(label=label, help_text=help_text, required=False, widget=widget)


def params_field(label: str) -> forms.Field:
    widget = forms.Textarea({"rows": 3, "spellcheck": "false", "placeholder": '{"month": "2026-07"}'})
    help_text = "The JSON object that the class's Python function is called with. For nothing, <code>{}</code>."
    return JsonField(label=label, help_text=help_text, required=False, widget=widget)


def build_fields(
    job: JobData, identities: Iterable[str], *, for_pages: bool, for_functions: bool
) -> dict[str, forms.Field]:
    """Build the form fields, each named by the path in the job at which a validation error is reported."""
    names = dict.fromkeys([*identities, *filter(None, [job.get("identity")])])
    count = len(get_steps(job))
    has_steps = f"It has {pluralize(count, 'step')}, which only another file or the JSON replaces." if count else ""
    assets = pluralize(len(job["assets"]), "file") if job.get("assets") else ""
    has_assets = assets and f"It has {assets}. One of the same name is replaced, and the JSON can remove one."
    other = next((key for key in _CONDITIONS[2:] if key in get_condition(job)), None)
    replaces = f" It replaces the wait for <code>{other}</code> that the job has now." if other else ""
    fields = {
        "url": line_field("Address", "The page that it opens.", "https://shop.example/orders"),
        "html": _HtmlField(label="Or HTML", help_text="A document to open in place of an address.", required=False),
        "recording": recording_field("Steps, from Chrome's Recorder", f"{has_steps} {_RECORDING_HELP}"),
        "assets": MultipleFileField("Files", f"For its steps to upload, or for its HTML. {has_assets}".strip()),
        "wait_for": line_field(
            "Wait for an element", f"One that is there only once the page is done.{replaces}", "#total"
        ),
        "wait_for.text": line_field("Or wait for a text", "Either wait comes before any step."),
        "steps": line_field("At the end, expect a text", "After any steps, the job fails unless the page shows it."),
        "params": params_field("Params"),
        "output": forms.ChoiceField(
            label="Output",
            choices=list(OUTPUTS.items()),
            help_text="By default a screenshot, or nothing if it has steps or params.",
            required=False,
        ),
        "identity": forms.ChoiceField(
            label="Identity",
            choices=[("", "None: signed out"), *zip(names, names, strict=True)],
            help_text="The account whose session and secrets it uses.",
            required=False,
        ),
    }
    unused = [*(() if for_pages else _PAGE_JOB_FIELDS), *(() if for_functions else ["params"])]
    values = to_form_values(job)
    return {name: field for name, field in fields.items() if name not in unused or values.get(name) not in (None, "")}


def json_field(what: str) -> JsonField:
    help_text = f"Every field of a {what} can be set here. A change in the fields above is applied on top."
    widget = forms.Textarea({"rows": 10, "spellcheck": "false"})
    return JsonField(label=f"The {what}, as JSON", help_text=help_text, required=False, widget=widget)


def read_recording(upload: UploadedFile) -> JobData:
    if len(data := upload.read(_MAX_RECORDING_MB * MB + 1)) > _MAX_RECORDING_MB * MB:
        raise TooLarge(f"It is past the limit of {_MAX_RECORDING_MB} MB.", "recording")
    parsed = parse_json(data, "recording")
    if not isinstance(parsed, dict) or not isinstance(export := parsed.get("recording", parsed), dict):
        raise Invalid("This is not an export of Chrome's Recorder. Export the recording as JSON.", "recording")
    return export


def apply_changes(job: JobData, changed: Mapping[str, Any]) -> JobData:
    """Return a copy of the job with `changed` applied, which holds only the fields that the user changed."""
    values, job, had_html = to_form_values(job) | dict(changed), dict(job), bool(job.get("html"))
    if "params" in changed or any(map(changed.get, ("url", "html", "recording"))):
        _drop(job, "params")
    if changed.get("params") is not None:
        _drop(job, "url", "html", "assets", "steps", "recording", "secrets", "wait_for", "headers", "auth", "origins")
        job["params"] = changed["params"]
    if upload := changed.get("recording"):
        _drop(job, "url", "html", "steps", "secrets", "wait_for")
        job["recording"] = read_recording(upload)
        if values["steps"] and values["steps"] != _get_expected_text(job):
            job["recording"] |= {"steps": [*get_steps(job), _build_expect_step(job, values["steps"])]}
    if changed.get("url") or changed.get("html") == "":
        _drop(job, "html")
    if changed.get("html"):
        _drop(job, "url")
    for name in changed.keys() & {"url", "html", "identity"}:
        set_or_drop(job, name, changed[name])
    if had_html and not job.get("html") and not _has_upload_step(job):
        _drop(job, "assets")
    if changed.get("assets") and isinstance(kept := job.get("assets", {}), dict):
        job["assets"] = kept | {name: base64.b64encode(data).decode() for name, data in changed["assets"].items()}
    if "output" in changed:
        set_or_drop(job, "output", _merge_output(job.get("output"), changed["output"]))
    waits = {"selector": "wait_for", "text": "wait_for.text"}
    if typed := {key: changed[name] for key, name in waits.items() if name in changed}:
        set_or_drop(job, "wait_for", _merge_condition(get_condition(job), typed))
    if "steps" in changed and not upload:
        steps = get_steps(job)[:-1] if _get_expected_text(job) else get_steps(job)
        steps = [*steps, _build_expect_step(job, changed["steps"])] if changed["steps"] else steps
        if isinstance(job.get("recording"), dict):
            job["recording"] = job["recording"] | {"steps": steps}
        else:
            if steps and not job.get("steps"):
                job.setdefault("output", "screenshot")  # keep the default output, which a job with steps does not get
            set_or_drop(job, "steps", steps)
    return job


def _has_upload_step(job: JobData) -> bool:
    return any(isinstance(step, dict) and step.get("do") == "upload" for step in get_steps(job))


def _drop(job: JobData, *names: str) -> None:
    for name in names:
        job.pop(name, None)


def set_or_drop(job: JobData, name: str, value: Any) -> None:
    if value:
        job[name] = value
    else:
        _drop(job, name)


def _merge_output(old: Any, chosen: str) -> Any:
    if chosen in _TEXT_FORMATS:
        return {"type": "content", "format": chosen}
    if chosen not in ("screenshot", _WHOLE_PAGE):
        return chosen
    options = dict(old) if isinstance(old, dict) and old.get("type") == "screenshot" else {"type": "screenshot"}
    set_or_drop(options, "full_page", chosen == _WHOLE_PAGE)
    return options if len(options) > 1 else "screenshot"


def _merge_condition(old: dict[str, Any], typed: dict[str, str]) -> Any:
    kept = {key: value for key, value in old.items() if not (any(typed.values()) and key in _CONDITIONS)}
    new = {key: value for key, value in (kept | typed).items() if value not in ("", None)}
    if new.keys() == {"selector"}:
        return new["selector"]
    return new if new.keys() & _CONDITIONS else None
