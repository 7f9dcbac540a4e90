"""Readable summaries of the jobs, logins and certificates that policy entries contain."""

from collections.abc import Callable
from typing import Any, NamedTuple

from apps.console.components import cells
from apps.console.entry_forms import job_fields, login_fields, step_data
from apps.egress.tls import trusted_cas
from apps.jobs.trials.services import BUNDLED_JOB

_MAX_STEPS = 12
_MAX_PARAMS_CHARS = 300
_CHECK_PART_LABELS = {"selector": "element", "url": "address"}
_HIDDEN_STEP_TYPES = ("setViewport", "keyUp")
_PLAIN_STEP_KEYS = {"do", "selector", "secret", "totp"}


class FieldSummary(NamedTuple):
    facts: dict[str, object]
    is_complete: bool
    """True if the JSON would add nothing to the summary."""
    footer: str = ""


def summarise_job(job: job_fields.JobData) -> FieldSummary:
    output, condition = job_fields.get_output_choice(job), job_fields.get_condition(job)
    facts: dict[str, object]
    if job.get("params") is None:
        html = "The bundled sample page" if job == BUNDLED_JOB else f"HTML of {len(job.get('html') or '')} characters"
        output = output or ("" if job_fields.get_steps(job) else "screenshot")
        facts = {
            "Opens": job.get("url") or (html if job.get("html") else "What its steps open"),
            "Waits for": cells.pairs(condition.items()) or cells.NOTHING,
            "Steps": len(job_fields.get_steps(job)) or cells.NOTHING,
        }
    else:
        facts = {"Calls the function with": cells.code(cells.as_json(job["params"])[:_MAX_PARAMS_CHARS])}
    facts["Output"] = job_fields.OUTPUTS[output] if output else cells.NOTHING
    facts["Identity"] = cells.plain(job.get("identity"))
    is_short = len(condition) <= 1 and len(cells.as_json(job.get("params"))) <= _MAX_PARAMS_CHARS
    return FieldSummary(facts, is_short and job.keys() <= {"url", "html", "wait_for", "output", "identity", "params"})


def _describe_step(step: step_data.StepData) -> str:
    kind, selector = step_data.get_step_type(step), step_data.get_selector(step)
    if kind in ("fill", "change"):
        what = ["the secret", cells.code(step["secret"])] if step.get("secret") else ["a fixed text"]
        if step.get("totp"):
            what = ["a one-time code from the secret", cells.code(step["totp"])]
        return cells.spaced("Types", *what, "into", cells.code(selector) if selector else "a field")
    verb = {"click": "Clicks", "goto": "Opens", "navigate": "Opens", "press": "Presses", "keyDown": "Presses"}
    target = step.get("key") or selector or step.get("url")
    return cells.spaced(verb.get(kind, f"A step of {kind}"), *([cells.code(target)] if target else []))


def summarise_login(login: login_fields.LoginData) -> FieldSummary:
    facts: dict[str, object] = {}
    for name, label in login_fields.LOGIN_CHECKS.items():
        check = job_fields.get_condition(login, name)
        parts = [(_CHECK_PART_LABELS.get(part, part), cells.code(value)) for part, value in check.items()]
        facts[f"{label}, if a page has"] = cells.pairs(parts) or cells.NOTHING
    steps = [step for step in job_fields.get_steps(login) if step_data.get_step_type(step) not in _HIDDEN_STEP_TYPES]
    lines = [cells.joined([index + 1, _describe_step(step)], ". ") for index, step in enumerate(steps[:_MAX_STEPS])]
    more = [f"And {len(steps) - _MAX_STEPS} more"] if len(steps) > _MAX_STEPS else []
    facts["Check page"] = login.get("check_url") or "The job's own"
    facts["Login page"] = login.get("url") or "What its steps open"
    is_plain = all(step.get("do") in ("fill", "click") and step.keys() <= _PLAIN_STEP_KEYS for step in steps)
    return FieldSummary(facts, is_plain and not more, cells.stacked([*lines, *more]))


def summarise_trusted_cas(text: str) -> FieldSummary:
    lines = trusted_cas.describe(text)
    return FieldSummary({"Trusted CAs": len(lines)}, True, cells.stacked(lines))


BY_FIELD: dict[str, Callable[[Any], FieldSummary]] = {
    "representative": summarise_job,
    "job": summarise_job,
    "login": summarise_login,
    "trusted_cas": summarise_trusted_cas,
}
