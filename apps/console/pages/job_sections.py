"""The parts of a job's page."""

from collections.abc import Iterator

from django.contrib.auth.models import User

from apps.browser.outcome import ErrorKind
from apps.console import cells
from apps.console.sections import Banner, Code, Facts, File, Files, Row, Section, Table
from apps.core.states import Colour
from apps.jobs import access
from apps.jobs.models import Attempt, Job, JobInput, JobState
from apps.jobs.waiting import WaitingFor

_WAITS = {
    WaitingFor.SCHEDULE: ("Waiting for its time", "It was asked to start later, or pauses before another attempt."),
    WaitingFor.PAUSE: ("Waiting for a pause to end", "Its class is paused, or so is every host that may run it."),
    WaitingFor.HOST: ("Waiting for a host", "No host that may run it is ready, with memory and disk to spare."),
    WaitingFor.IDENTITY: ("Waiting for its identity", "An identity runs one job at a time, and another job is ahead."),
    WaitingFor.ROUTE: ("Waiting for its route", "The route is at its ceiling, or the class has none in this region."),
    WaitingFor.SLOT: ("Waiting for a slot", "It starts when a host has room for it and its turn has come."),
}
_KINDS = {
    ErrorKind.APPLICATION: "The page or a step went wrong",
    ErrorKind.TIMEOUT: "It ran out of time",
    ErrorKind.NETWORK: "The site could not be reached",
    ErrorKind.POLICY: "Policy does not allow it",
    ErrorKind.CAPACITY: "The fleet had no room for it",
    ErrorKind.INFRASTRUCTURE: "A browser or a host failed under it",
}
_PHASES = {
    "queued": "queued",
    "identity_wait": "waited for its identity",
    "context": "context",
    "navigation": "navigation",
    "work": "work",
    "close": "close",
    "identity_hold": "held its identity",
}
PREVIEWED = ("image/png", "image/jpeg")


def waiting(job: Job, reason: WaitingFor) -> Banner:
    times = cells.joined(["It may start from", cells.moment(job.due_at), "until", cells.moment(job.start_by)], " ")
    return Banner(*_WAITS[reason], Colour.INFO, times)


def trouble(user: User, job: Job) -> Iterator[Section]:
    job.refresh_from_db(fields=["error", "warnings"])
    told = {"error": job.error, "warnings": job.warnings}
    if not access.can_see_content(user, job):
        told = access.without_content(job)
    if (error := told["error"]) and job.state != JobState.CANCELLED:
        facts = [f"{name} {error[name]}" for name in ("kind", "code", "step", "status") if error.get(name)]
        yield Banner(_KINDS[error["kind"]], error["message"], JobState(job.state).colour, " · ".join(facts))
    if warnings := told["warnings"]:
        rows = [
            Row(number, [cells.code(it["code"]), cells.wrapped(it["message"])]) for number, it in enumerate(warnings)
        ]
        yield Table("Warnings", ["Code", "Message"], rows)


def content(user: User, job: Job) -> Iterator[Section]:
    if not access.can_see_content(user, job):
        yield Banner("Input, result and artifacts are hidden", access.FOR_FEW)
        return
    if job.artifacts_removed:
        yield Banner("The result and artifacts are gone", "They were older than the class keeps them.")
    if files := [
        File(it.name, cells.url_of(job, "artifact", it.pk), it.content_type, it.bytes, it.content_type in PREVIEWED)
        for it in job.artifacts.all()
    ]:
        yield Files("Artifacts", files)
    if job.result:
        yield Code("Result", cells.as_json(job.result))
    if stored := JobInput.objects.filter(job=job).first():
        yield Code("Input", cells.as_json(stored.summary()))
    else:
        yield Banner("The input is gone", "It was older than the class keeps it.")


def attempts(job: Job) -> Iterator[Section]:
    for attempt in job.attempts.select_related("host", "group", "release", "route"):
        assignment, device = attempt.assignment, attempt.assignment["device"]
        seen_as = f"{device['locale']}, {device['timezone']}, {device['width']} by {device['height']}"
        phases = attempt.timings_ms
        yield Facts(
            f"Attempt {attempt.number}",
            {
                "Outcome": _outcome(attempt),
                "Started": cells.moment(attempt.started_at),
                "Host": cells.link(attempt.host),
                "Group": cells.link(attempt.group),
                "Release": cells.link(attempt.release),
                "Boundary": attempt.boundary,
                "Route": cells.noted(cells.link(attempt.route), f"in {assignment['region']}"),
                "Profile": cells.noted(assignment["profile"], seen_as),
                "Identity": cells.plain(assignment["identity"]),
                "Storage": assignment["storage"],
                "Owner": assignment["owner"],
            },
            footer=cells.pairs(
                (name, cells.duration(phases[it] / 1000)) for it, name in _PHASES.items() if it in phases
            ),
        )


def _outcome(attempt: Attempt) -> str:
    if attempt.finished_at is None:
        return cells.state(JobState.RUNNING)
    if attempt.error_code == "cancelled":
        return cells.state(JobState.CANCELLED)
    return cells.noted(cells.state(JobState.FAILED if attempt.error_code else JobState.SUCCEEDED), attempt.error_code)
