"""The sections of a job's detail page."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

from django.contrib.auth.models import User
from django.utils import timezone

from apps.console.components import cells
from apps.console.components.sections import Code, File, Files
from apps.console.entry_forms import summaries
from apps.console.pages.entry_admin import CollapsedSection
from apps.console.pages.jobs import explanations, waterfall
from apps.core.failures import ErrorKind
from apps.core.rendering.formats import pluralize
from apps.core.rendering.sections import Banner, Facts, Section, Table
from apps.core.states import Colour
from apps.core.storage.errors import StorageUnavailable
from apps.jobs import permissions as job_permissions
from apps.jobs.artifacts import storage as artifact_storage
from apps.jobs.models import Artifact, ArtifactPurpose, Attempt, Job, JobInput, JobState
from apps.jobs.queue.wait_reasons import WaitingFor

PREVIEW_IMAGE_TYPES = ("image/png", "image/jpeg", "image/webp")
MAX_PREVIEW_BYTES = 20_000
_MAX_TEXT_PREVIEWS = 6
"""Each preview costs a read from storage."""


def wait_banners(job: Job, reason: WaitingFor | None) -> Iterator[Banner]:
    if reason:
        what, text = explanations.WAIT_REASONS[reason]
        times = cells.spaced("It may start from", cells.timestamp(job.due_at), "until", cells.timestamp(job.start_by))
        yield Banner(f"Waiting for {what}", text, Colour.INFO, times)


def error_sections(user: User, job: Job) -> Iterator[Section]:
    details = {"error": job.error, "warnings": job.warnings}
    if not job_permissions.can_see_content(user, job):
        details = job_permissions.redact_messages(job)
    if (error := details["error"]) and job.state != JobState.CANCELLED:
        facts = [f"{name} {error[name]}" for name in ("kind", "code", "step", "status") if error.get(name)]
        kind = ErrorKind(error["kind"])
        title = explanations.get_error_title(kind, error["code"])
        advice = explanations.get_error_advice(kind, error["code"])
        yield Banner(title, error["message"], JobState(job.state).colour, " · ".join(facts), advice)
    if job.incomplete:
        yield _incomplete_banner(job.incomplete_codes)
    if warnings := details["warnings"]:
        rows = [[cells.code(warning["code"]), cells.wrapped(warning["message"])] for warning in warnings]
        yield Table("Warnings", ["Code", "Message"], cells.numbered_rows(rows))


def _incomplete_banner(codes: Sequence[str]) -> Banner:
    causes, advice = zip(*(explanations.INCOMPLETE_WARNINGS[code] for code in codes), strict=True)
    note = f"To make such a job fail, add {', '.join(codes)} to its fail_on."
    return Banner("The result may be incomplete", "\n".join(causes), Colour.WARNING, note, " ".join(advice))


def output_sections(job: Job) -> Iterator[Section]:
    """Yield the artifacts and the result. The caller must check that the user may see the job's content."""
    if job.artifacts_removed:
        yield Banner("The result and artifacts are gone", "They were older than the class keeps them.")
    if stored := list(job.artifacts.all()):
        texts = _read_previews([artifact for artifact in stored if is_text(artifact.content_type)][:_MAX_TEXT_PREVIEWS])
        yield Files("Artifacts", [_build_file(job, artifact, texts.get(artifact.pk, "")) for artifact in stored])
    if job.result:
        yield Code("Result", cells.as_json(job.result))


def _build_file(job: Job, artifact: Artifact, text: str) -> File:
    url = cells.object_url(job, "artifact", artifact.pk)
    if artifact.purpose == ArtifactPurpose.DIAGNOSTIC and artifact.content_type == "application/zip":
        text = f"Download it, and open it with:\nplaywright show-trace {artifact.name}"
    is_image = artifact.content_type in PREVIEW_IMAGE_TYPES
    return File(artifact.name, url, artifact.content_type, artifact.bytes, is_image, text)


def is_text(content_type: str) -> bool:
    kind = content_type.partition(";")[0]
    return kind.startswith("text/") or kind.endswith(("json", "xml"))


def _read_previews(files: Sequence[Artifact]) -> dict[int, str]:
    """Return the start of each file by id. A storage outage is ignored, because the page is still useful."""
    texts = {}
    with suppress(StorageUnavailable):
        for artifact in files:
            with suppress(FileNotFoundError), artifact_storage.open_file(artifact) as file:
                rest = "\n… The rest is in the file." if artifact.bytes > MAX_PREVIEW_BYTES else ""
                texts[artifact.pk] = file.read(MAX_PREVIEW_BYTES).decode(errors="replace") + rest
    return texts


def input_sections(job: Job) -> list[Section]:
    """Return a summary of the job's input, followed by its JSON."""
    if not (stored := JobInput.objects.defer("encrypted_html").filter(job=job).first()):
        return [Banner("The input is gone", "It was older than the class keeps it.")]
    work = stored.summary()
    facts = summaries.summarise_job(work).facts
    del facts["Identity"]  # stored on the job, not in its input
    if "html_bytes" in work:
        facts["Opens"] = f"HTML of {pluralize(work['html_bytes'], 'byte')}"
    return [Facts("Input", facts), CollapsedSection("Input as JSON", {}, cells.as_json(work))]


def attempt_sections(job: Job, *, with_assignments: bool = False) -> Iterator[Section]:
    attempts = list(job.attempts.select_related("host", "group", "release", "route"))
    if attempts:
        yield waterfall.build_waterfall(attempts, timezone.now())
    for attempt in attempts if with_assignments else ():
        assignment, device = attempt.assignment, attempt.assignment["device"]
        seen_as = f"{device['locale']}, {device['timezone']}, {device['width']} by {device['height']}"
        held_ms = attempt.timings_ms.get("identity_hold")
        held = held_ms and f"held for {cells.duration(held_ms / 1000)}"
        facts = {
            "Outcome": _outcome_label(attempt),
            "Started": cells.timestamp(attempt.started_at),
            "Host": cells.link(attempt.host),
            "Group": cells.link(attempt.group),
            "Release": cells.link(attempt.release),
            "Boundary": attempt.boundary,
            "Context": _context_label(attempt),
            "Route": cells.with_note(cells.link(attempt.route), f"in {assignment['region']}"),
            "Profile": cells.with_note(assignment["profile"], seen_as),
            "Identity": cells.with_note(cells.plain(assignment["identity"]), held),
            "Storage": assignment["storage"],
            "Owner": assignment["owner"],
        }
        yield Facts(f"Attempt {attempt.number}", facts)


def _context_label(attempt: Attempt) -> str:
    if attempt.finished_at is None:
        return cells.NOTHING
    return cells.with_note("Warm", "reused from an earlier job") if attempt.warm else "Fresh"


def _outcome_label(attempt: Attempt) -> str:
    if attempt.finished_at is None:
        return cells.state(JobState.RUNNING)
    if attempt.error_code == "cancelled":
        return cells.state(JobState.CANCELLED)
    state = JobState.FAILED if attempt.error_code else JobState.SUCCEEDED
    return cells.with_note(cells.state(state), attempt.error_code)
