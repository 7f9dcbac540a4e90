"""The "Try a job" page: a form that submits a job, with the result beside it."""

import json
from collections.abc import Iterator
from functools import reduce
from typing import Any

from django import forms
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.utils.functional import SimpleLazyObject

from apps.console.components import cells
from apps.console.components.forms import ConsoleForm, MultipleFileField, handle_form
from apps.console.components.rendering import get_user
from apps.console.components.sections import Code
from apps.console.entry_forms import job_fields
from apps.console.pages.base_admin import get_admin
from apps.console.pages.jobs import curl_command, job_sections
from apps.core.errors import Forbidden, Invalid, NotFound
from apps.core.models import Token
from apps.core.rendering.sections import Banner, Section
from apps.core.states import Colour
from apps.identities.models import Identity
from apps.jobs import permissions as job_permissions
from apps.jobs.admission import services as admission
from apps.jobs.admission.parsing import DEFAULT_CLASS, Upload, parse_json
from apps.jobs.models import Job, JobInput, JobState
from apps.jobs.queue import wait_reasons
from apps.jobspec.outputs import PAPER_INCHES, PdfMetadata
from apps.policies import permissions
from apps.policies.models import Profile, WorkloadClass

_SAMPLE = '<h1 style="font: 600 64px sans-serif; margin: 80px">Hello from Loadline</h1>'
_STEP_EXAMPLE = '[{"do": "evaluate", "script": "document.title", "as": "title"}]'
_STEPS_HELP = "Optional, as JSON. They run before the capture."
_SOURCES = {"url": "A URL", "html": "HTML", "recording": "A recording", "params": "A function"}
_DIAGNOSTICS = {"console": "The console", "failed_requests": "Failed requests", "trace": "A trace"}
_OUTPUTS = {"screenshot": "Screenshot", "pdf": "PDF", "content": "Content", "": "Nothing"}
_PAPERS = {"": "The page's own, or A4"} | {paper: paper for paper in PAPER_INCHES}
_IMAGE_FORMATS = {"": "PNG", "jpeg": "JPEG", "webp": "WebP"}
_CONTENT_FORMATS = {"": "HTML", "text": "Plain text", "markdown": "Markdown"}
_PDF_FLAGS = {
    "output.landscape": "Landscape",
    "output.single_page": "One long page",
    "output.tagged": "Tags for screen readers",
    "output.outline": "Bookmarks for the headings",
}
_METADATA = {f"output.metadata.{name}": f"PDF {name}" for name in PdfMetadata.model_fields}
_OUTPUT_OPTIONS = {"screenshot": ["output.full_page"], "pdf": ["output.format", *_PDF_FLAGS, *_METADATA]}
_FORMAT_FIELDS = {"screenshot": "image_format", "content": "content_format"}
"""Each sets `output.format`, which is the name of the field for a PDF's paper."""
_ADVANCED_FIELDS = ["wait_for", "timeout_s", "viewport.width", "viewport.height", "profile", "identity", "diagnostics"]
_MORE_OPTIONS = [*_ADVANCED_FIELDS, *_METADATA, "without_javascript"]
_MAX_HTML_BYTES = 200_000


def _get_submittable_classes(user: User) -> list[WorkloadClass]:
    classes = WorkloadClass.objects.only("name", "owner", "function").order_by("name")
    return [row for row in classes if permissions.can_submit(user, row)]


def _select_field(label: str, help_text: str = "", *, required: bool = False) -> forms.CharField:
    """Return a select whose value the form does not validate, because admission does."""
    return forms.CharField(label=label, required=required, widget=forms.Select, help_text=help_text)


def _textarea_field(label: str, rows: int, placeholder: str = "", **options: Any) -> forms.CharField:
    widget = forms.Textarea({"rows": rows, "spellcheck": "false", "placeholder": placeholder})
    return forms.CharField(label=label, required=False, widget=widget, **options)


class TryJobForm(ConsoleForm):
    """Each field is named by its path in the job, so that admission's errors appear beside the right field."""

    page_template = "try_job"

    def __init__(self, request: HttpRequest, initial: dict[str, Any]) -> None:
        super().__init__(request, initial=initial)
        radios = forms.RadioSelect
        self.fields = {
            "class": _select_field("Class", required=True),
            "source": forms.ChoiceField(label="Open", choices=_SOURCES, widget=radios),
            "url": forms.CharField(
                label="URL", required=False, widget=forms.TextInput({"placeholder": "https://", "inputmode": "url"})
            ),
            "html": _textarea_field("HTML", 5, strip=False),
            "recording": forms.FileField(
                label="Recording", required=False, help_text="A JSON export from Chrome's Recorder."
            ),
            "params": job_fields.params_field("Params"),
            "output.type": forms.ChoiceField(label="Capture", required=False, choices=_OUTPUTS, widget=radios),
            "image_format": forms.ChoiceField(label="Format", required=False, choices=_IMAGE_FORMATS),
            "content_format": forms.ChoiceField(label="Format", required=False, choices=_CONTENT_FORMATS),
            "output.full_page": forms.BooleanField(label="The whole page", required=False),
            "output.format": forms.ChoiceField(label="Paper", required=False, choices=_PAPERS),
            **{name: forms.BooleanField(label=label, required=False) for name, label in _PDF_FLAGS.items()},
            **{name: forms.CharField(label=label, required=False) for name, label in _METADATA.items()},
            "steps": _textarea_field("Steps", 3, _STEP_EXAMPLE, help_text=_STEPS_HELP),
            "assets": MultipleFileField(
                "Files", "Optional. For steps to upload, or for the HTML. Choose them for each run."
            ),
            "without_javascript": forms.BooleanField(label="Turn JavaScript off", required=False),
            "wait_for": forms.CharField(label="Wait for a selector", required=False),
            "timeout_s": forms.FloatField(label="Timeout, in seconds", required=False),
            "viewport.width": forms.IntegerField(label="Window's width", required=False),
            "viewport.height": forms.IntegerField(label="Window's height", required=False),
            "profile": _select_field("Profile"),
            "identity": _select_field("Identity"),
            "diagnostics": forms.MultipleChoiceField(
                label="Keep for diagnosis",
                required=False,
                choices=_DIAGNOSTICS,
                widget=forms.CheckboxSelectMultiple,
                help_text="Each becomes an artifact, also if the job fails. An identity or a function gets no trace.",
            ),
        }
        # Choices are lazy, because a live page renders the result every second and never renders the form.
        self.classes: Any = SimpleLazyObject(lambda: _get_submittable_classes(get_user(request)))
        self.fields["class"].widget.choices = lambda: [(row.name, row.name) for row in self.classes]
        self.fields["source"].widget.choices = lambda: [
            choice for choice in _SOURCES.items() if choice[0] != "params" or any(row.function for row in self.classes)
        ]
        self.fields["profile"].widget.choices = lambda: _name_choices("The class's", Profile.objects.all())
        self.fields["identity"].widget.choices = lambda: _name_choices(
            "None", Identity.objects.filter(workload_class__in=list(self.classes))
        )

    def basic_fields(self) -> list[forms.BoundField]:
        return [field for field in self if field.name not in _MORE_OPTIONS]

    def advanced_fields(self) -> list[forms.BoundField]:
        return [self[name] for name in _MORE_OPTIONS]

    def uses_advanced_fields(self) -> bool:
        return any(field.value() or field.errors for field in self.advanced_fields())

    def build_job(self) -> dict[str, Any]:
        typed, source = self.cleaned_data, self.cleaned_data["source"]
        if source == "params":
            typed = typed | {"params": {} if typed["params"] is None else typed["params"], "steps": "", "wait_for": ""}
        elif not typed[source] and not (source == "url" and typed["steps"]):
            raise Invalid("This field is required.", source)
        output = typed["output.type"]
        job: dict[str, Any] = {}
        for name in ["class", source, "output.type", *_OUTPUT_OPTIONS.get(output, ()), *_ADVANCED_FIELDS]:
            if typed[name] not in ("", None, []) and typed[name] is not False:
                *parts, option = name.split(".")
                reduce(lambda parent, part: parent.setdefault(part, {}), parts, job)[option] = typed[name]
        if chosen_format := typed.get(_FORMAT_FIELDS.get(output, "")):
            job["output"]["format"] = chosen_format
        if typed["without_javascript"]:
            job["javascript"] = False
        if source == "html":
            job["html"] = job["html"].replace("\r\n", "\n")
        if source == "recording":
            job["recording"] = parse_json(typed["recording"].read(), "recording")
        elif typed["steps"]:
            job["steps"] = parse_json(typed["steps"], "steps")
        if not (output or job.get("steps") or source in ("recording", "params")):
            raise Invalid("A job with no steps needs something to capture.", "output")
        for name in ("url", "steps"):
            if name in job and "://***@" in typed[name]:
                raise Invalid("The login in the address is hidden here. Type it again.", name)
        return job


def _name_choices(blank_label: str, rows: Any) -> list[tuple[str, str]]:
    return [("", blank_label), *rows.order_by("name").values_list("name", "name")]


def _rebuild_request(job: Job, stored: JobInput) -> dict[str, Any]:
    work = {name: value for name, value in stored.summary().items() if name in stored.work}
    return {"class": job.workload_class.name, **work, **stored.terms}


def _to_form_values(sent: dict[str, Any], html: bytes | None) -> dict[str, Any]:
    values: dict[str, Any] = {"output.type": ""} | sent
    for part in ("output", "viewport"):
        values |= {f"{part}.{name}": value for name, value in (sent.get(part) or {}).items()}
    values |= {f"output.metadata.{name}": value for name, value in (values.get("output.metadata") or {}).items()}
    if format_field := _FORMAT_FIELDS.get(values["output.type"]):
        values[format_field] = values.pop("output.format", "")
    steps, opens = sent.get("steps") or [], "url" if html is None else "html"
    return values | {
        "source": next((source for source in ("recording", "params") if sent.get(source) is not None), opens),
        "recording": None,
        "without_javascript": sent.get("javascript") is False,
        "html": html.decode(errors="replace") if html and len(html) <= _MAX_HTML_BYTES else "",
        "steps": "[" + ",\n ".join(map(json.dumps, steps)) + "]" if steps else "",
        "wait_for": (sent.get("wait_for") or {}).get("selector"),
    }


def _curl_section(request: HttpRequest, sent: dict[str, Any], stored: JobInput, html: bytes | None) -> Code:
    api_url = request.build_absolute_uri(reverse("job-list")).removesuffix("jobs")
    assets = list(stored.summary().get("asset_bytes", ()))
    command = curl_command.build_command(api_url, sent, html, assets)
    notes = [cells.spaced("Set", cells.code("TOKEN"), "to", cells.anchor(cells.url(Token), "an API token."))]
    if command.files:
        notes.append(f"Save what you sent as {' and '.join(command.files)}, since it is too long to show here.")
    if assets:
        notes.append("Run it in the folder that has the job's files.")
    if any(sent[name] != value for name, value in stored.work.items()):
        notes.append("Put the credentials back in place of ***.")
    return Code("The same from a shell", command.text, cells.spaced(*notes), can_copy=True)


def _result_sections(user: User, job: Job) -> Iterator[Section]:
    state, link = JobState(job.state), cells.link(job, f"Open {get_admin(Job).get_title(job).lower()}.")
    took = job.finished_at and f"It ended after {cells.duration((job.finished_at - job.created_at).total_seconds())}."
    colour = Colour.WARNING if job.incomplete else state.colour
    yield Banner(state.label, cells.spaced(took or "This page follows it.", link), colour)
    yield from job_sections.wait_banners(job, wait_reasons.get_wait_reasons([job]).get(job.pk))
    yield from job_sections.error_sections(user, job)
    yield from job_sections.output_sections(job)


def _handle_form(request: HttpRequest, form: TryJobForm, **context: Any) -> HttpResponse:
    def submit(form: TryJobForm) -> HttpResponse:
        assets = {} if form.cleaned_data["source"] == "params" else form.cleaned_data["assets"]
        upload = Upload(form.build_job(), int(request.META.get("CONTENT_LENGTH") or 0), assets=assets)
        return redirect(f"{cells.object_url(admission.submit(get_user(request), upload), 'tried')}#sections")

    return handle_form(request, form, submit, title="Try a job", crumbs=(), **context)


def try_job_view(request: HttpRequest) -> HttpResponse:
    form = TryJobForm(request, {"class": DEFAULT_CLASS, "source": "html", "html": _SAMPLE, "output.type": "screenshot"})
    if not form.classes:
        raise Forbidden("You may not submit to any class. Ask an admin to make you a submitter of one.")
    return _handle_form(request, form)


def result_view(request: HttpRequest, job: Job) -> HttpResponse:
    """Show a job's result, beside the form filled in with its input."""
    job_permissions.require_content_access(get_user(request), job)
    if not (stored := JobInput.objects.filter(job=job).first()):
        raise NotFound("The class's retention has removed the job's input.")
    sent, html = _rebuild_request(job, stored), stored.html
    sections = [*_result_sections(get_user(request), job), _curl_section(request, sent, stored, html)]
    sections += job_sections.attempt_sections(job)
    form = TryJobForm(request, _to_form_values(sent, html))
    return _handle_form(request, form, sections=sections, watches=get_admin(Job).get_watches(job))
