"""A class's login, as fields of a form. What no field speaks of stays exactly as it is."""

import re
from collections.abc import Mapping
from typing import Any

from django import forms

from apps.console.entry_forms.job_fields import get_steps, line_field, read_recording, recording_field, set_or_drop
from apps.core.errors import Invalid
from apps.jobspec.recording_redaction import HIDDEN

LoginData = dict[str, Any]
StepData = dict[str, Any]

LOGIN_CHECKS = {"logged_out": "Logged out", "logged_in": "Logged in"}
_LOGIN_METHODS = {"": "No login", "steps": "Filling in a form", "recording": "A recording"}
_CREDENTIAL_ROLES = ("user", "password")
_PASSWORD_PATTERN = re.compile("passw|pwd", re.IGNORECASE)
_TEXT_SELECTOR_PREFIXES = ("text/", "aria/")
_MAX_LISTED_STEPS = 10


def get_check(login: LoginData, name: str) -> dict[str, Any]:
    sign = login.get(name)
    return {"selector": sign} if isinstance(sign, str) else dict(sign) if isinstance(sign, dict) else {}


def _get_selectors(step: StepData) -> list[str]:
    """Without those that find a recorded field by its words, which may be the ones that were typed."""
    chains = step.get("selectors")
    ends = [it[-1] if it and isinstance(it, list) else it for it in chains] if isinstance(chains, list) else []
    found = [it for it in (step.get("selector"), *ends) if isinstance(it, str) and it != HIDDEN]
    return found[:1] if "do" in step else [it for it in found if not it.startswith(_TEXT_SELECTOR_PREFIXES)]


def get_selector(step: StepData) -> str:
    return next(iter(_get_selectors(step)), "")


def get_step_type(step: Any) -> Any:
    return step.get("do", step.get("type")) if isinstance(step, dict) else None


def _find_typing_steps(steps: list[Any]) -> list[int]:
    return [at for at, step in enumerate(steps) if get_step_type(step) in ("fill", "change")]


def _is_password_step(step: StepData) -> bool:
    return any(map(_PASSWORD_PATTERN.search, [*_get_selectors(step), str(step.get("secret"))]))


def _find_step_roles(steps: list[Any]) -> dict[str, int]:
    """Which steps are the usual three."""
    typing = _find_typing_steps(steps)
    secret = [at for at in typing if steps[at].get("secret")]
    if not (found := [at for at in secret if _is_password_step(steps[at])] or secret[-1:]):
        return {}
    password = found[0]
    users = [at for at in typing if at < password and get_selector(steps[at]) != get_selector(steps[password])]
    buttons = [at for at in range(password, len(steps)) if get_step_type(steps[at]) == "click" and "do" in steps[at]]
    # One that types a secret is likelier to be the user's name than, say, a company's code.
    users = [at for at in users if at in secret] or users
    return {"password": password} | ({"user": users[-1]} if users else {}) | ({"button": buttons[0]} if buttons else {})


def to_form_values(login: LoginData) -> dict[str, Any]:
    """By the names of `fields`."""
    steps = get_steps(login)
    usual = {role: steps[at] for role, at in _find_step_roles(steps).items()}
    values = {
        "by": "recording" if login.get("recording") else "steps" if login else "",
        **{name: login.get(name) or "" for name in ("url", "check_url")},
        **{role: get_selector(usual.get(role, {})) for role in (*_CREDENTIAL_ROLES, "button")},
        **{
            f"{role}.secret": (usual[role].get("secret") or "") if role in usual else role for role in _CREDENTIAL_ROLES
        },
    }
    for name in LOGIN_CHECKS:
        sign = get_check(login, name)
        values |= {name: sign.get("selector") or ""} | {f"{name}.{it}": sign.get(it) or "" for it in ("text", "url")}
    return values


def build_fields(login: LoginData) -> dict[str, forms.Field]:
    others = len(get_steps(login)) - len(_find_step_roles(get_steps(login)))
    kept = f" Steps that only the JSON shows: {others}. They stay, unless you choose another way." * (others > 0)
    recorded = "In a recording: a selector of the step that types it, or its number."
    return {
        "by": forms.ChoiceField(
            label="Logs in by",
            choices=_LOGIN_METHODS,
            widget=forms.RadioSelect,
            help_text=f"When a job finds its identity logged out, it logs in with that identity's secrets.{kept}",
            required=False,
        ),
        "url": line_field("Login page", "A recording that opens it needs none.", "https://shop.example/login"),
        "recording": recording_field("Recording of a login", "Its password is swapped for the secret, and not stored."),
        "user": line_field("Field for the user", f"Optional. {recorded}", "#user"),
        "user.secret": line_field("Secret with the user", "Its name. Left empty, the step keeps the text that it has."),
        "password": line_field(
            "Field for the password", f"{recorded} Left empty, it is looked for there.", "#password"
        ),
        "password.secret": line_field("Secret with the password", "Its name. Each identity has a value of its own."),
        "button": line_field("Button", "What to click afterwards.", "button[type=submit]"),
        "logged_out": line_field(
            "Logged out: an element", "Give a sign of either kind, or of both. All its parts must hold.", "#password"
        ),
        "logged_out.text": line_field("Logged out: a text", "In that element, or else in the page."),
        "logged_out.url": line_field("Logged out: part of the address", "", "/login"),
        "logged_in": line_field("Logged in: an element", "One that every page of a job shows.", "a.sign-out"),
        "logged_in.text": line_field("Logged in: a text", "In that element, or else in the page."),
        "logged_in.url": line_field("Logged in: part of the address", "", "/account"),
        "check_url": line_field(
            "Check page", "A page to tell on, before the job's own. A class with a function needs one."
        ),
    }


def apply_changes(login: LoginData, changed: Mapping[str, Any]) -> LoginData:
    """`changed` has the fields that the person changed, and no others."""
    values, login = to_form_values(login) | dict(changed), dict(login)
    if not values["by"]:
        return {}
    for name in changed.keys() & {"url", "check_url"}:
        set_or_drop(login, name, changed[name])
    for name in LOGIN_CHECKS:
        parts = {"selector": name, "text": f"{name}.text", "url": f"{name}.url"}
        if typed := {part: changed[field] for part, field in parts.items() if field in changed}:
            sign = {part: it for part, it in (get_check(login, name) | typed).items() if it}
            set_or_drop(login, name, sign["selector"] if sign.keys() == {"selector"} else sign)
    if not any(name.partition(".")[0] in ("by", "recording", "button", *_CREDENTIAL_ROLES) for name in changed):
        return login
    if values["by"] == "steps":
        kept = [] if login.pop("recording", None) else get_steps(login)
        return login | {"steps": _update_steps(kept, values)}
    login.pop("steps", None)
    if upload := changed.get("recording"):
        login["recording"] = read_recording(upload)
    if not login.get("recording"):
        raise Invalid("Choose the file.", "recording")
    return login | {"secrets": _map_steps_to_secrets(get_steps(login), values, changed)}


def _update_steps(steps: list[Any], values: Mapping[str, Any]) -> list[Any]:
    roles, steps = _find_step_roles(steps), list(steps)
    if not values["password"]:
        raise Invalid("Say which field takes the password.", "password")
    if steps and not roles:
        raise Invalid("None of the steps types a secret, so these fields do not fit them. Edit the JSON.", "password")
    for at, name in _rename_secrets(steps, {at: role for role, at in roles.items() if values[role]}, values).items():
        steps[at] = steps[at] | {"secret": name}
    password = roles.get("password", 0)
    new = {"button": password + 1, "password": password, "user": password}
    # From the last to the first, so that a step which comes or goes moves none that is still to be found.
    for role in new if roles else ("password", "button", "user"):
        old = steps.pop(roles[role]) if role in roles else {"do": "click" if role == "button" else "fill"}
        if values[role]:
            steps.insert(roles.get(role, new[role]), _build_step(old, role, values))
    return steps


def _rename_secrets(steps: list[Any], roles: Mapping[int, str], values: Mapping[str, Any]) -> dict[int, str]:
    """A secret that is typed again, as into a field that confirms it, has its new name there too."""
    names = {
        str(old): _require_secret_name(role, values) for at, role in roles.items() if (old := steps[at].get("secret"))
    }
    return {at: names[old] for at in _find_typing_steps(steps) if (old := str(steps[at].get("secret"))) in names}


def _build_step(old: StepData, role: str, values: Mapping[str, Any]) -> StepData:
    step = old | {"selector": values[role]}
    if role == "button" or (not values[f"{role}.secret"] and "value" in old):
        return step
    step.pop("value", None)
    return step | {"secret": _require_secret_name(role, values)}


def _require_secret_name(role: str, values: Mapping[str, Any]) -> str:
    if not (name := values[f"{role}.secret"]):
        raise Invalid("Give the secret's name.", role, "secret")
    return str(name)


def _guess_password_steps(steps: list[Any]) -> list[int]:
    """Only one field, and the last to be typed into: the one before it may be called `#passwordless-email`."""
    typing = _find_typing_steps(steps)
    likely = [at for at in typing if _is_password_step(steps[at])]
    return likely if likely and len({get_selector(steps[at]) for at in typing if at >= likely[0]}) == 1 else []


def _map_steps_to_secrets(steps: list[Any], values: Mapping[str, Any], changed: Mapping[str, Any]) -> dict[str, str]:
    """By step number.

    A recording whose password is not found is refused, or the password would be stored. So is one whose user is not,
    or each identity would try its own password on the recorded account.
    """
    typing = _find_typing_steps(steps)
    roles: dict[int, str] = {}
    for role in ("password", "user"):
        found = [at for at in typing if values[role] in (str(at + 1), *_get_selectors(steps[at]))]
        # What an earlier login left in the field need not fit a new recording.
        is_named = bool(changed.get(role))
        if role == "password" and not found and not is_named:
            found = _guess_password_steps(steps)
        is_swapped = role == "password" or values["user.secret"] or any(steps[at].get("secret") for at in found)
        fixed = [at for at in typing if at not in roles and (role == "password" or not steps[at].get("secret"))]
        if not found and (is_named or (is_swapped and fixed)):
            named = ", ".join(f"{at + 1} {get_selector(steps[at])}".strip() for at in typing[:_MAX_LISTED_STEPS])
            keep = " To keep the recorded user for every identity, empty its secret." * (role == "user")
            raise Invalid(f"Say which step types the {role}. Those that type are: {named or 'none'}.{keep}", role)
        if is_swapped:
            roles = dict.fromkeys(found, role) | roles
    names = _rename_secrets(steps, roles, values) | {
        at: _require_secret_name(role, values) for at, role in roles.items()
    }
    return {str(at + 1): name for at, name in sorted(names.items())}
