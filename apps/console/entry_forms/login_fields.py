"""Convert between a class's login and form fields. Options that have no field are preserved unchanged."""

import re
from collections.abc import Mapping
from typing import Any

from django import forms

from apps.console.entry_forms import login_code_fields
from apps.console.entry_forms.job_fields import (
    get_condition,
    get_steps,
    line_field,
    read_recording,
    recording_field,
    set_or_drop,
)
from apps.console.entry_forms.step_data import StepData, find_typing_steps, get_selector, get_selectors, get_step_type
from apps.core.errors import Invalid

LoginData = dict[str, Any]

LOGIN_CHECKS = {"logged_out": "Logged out", "logged_in": "Logged in"}
_LOGIN_METHODS = {"": "No login", "steps": "Filling in a form", "recording": "A recording"}
_CREDENTIAL_ROLES = ("user", "password")
_PASSWORD_PATTERN = re.compile("passw|pwd", re.IGNORECASE)
_MAX_LISTED_STEPS = 10


def _is_password_step(step: StepData) -> bool:
    return any(map(_PASSWORD_PATTERN.search, [*get_selectors(step), str(step.get("secret"))]))


def _find_step_roles(steps: list[Any]) -> dict[str, int]:
    """Return the indexes of the steps that fill in the user, fill in the password and click the button."""
    typing = [index for index in find_typing_steps(steps) if not steps[index].get("totp")]
    secret = [index for index in typing if steps[index].get("secret")]
    if not (password_steps := [at for at in secret if _is_password_step(steps[at])] or secret[-1:]):
        return {}
    password = password_steps[0]
    users = [at for at in typing if at < password and get_selector(steps[at]) != get_selector(steps[password])]
    buttons = [at for at in range(password, len(steps)) if get_step_type(steps[at]) == "click" and "do" in steps[at]]
    # A step that types a secret is more likely to be the username than, say, a company code.
    users = [at for at in users if at in secret] or users
    return {"password": password} | ({"user": users[-1]} if users else {}) | ({"button": buttons[0]} if buttons else {})


def to_form_values(login: LoginData) -> dict[str, Any]:
    """Return the login's values, keyed like `build_fields`."""
    steps = get_steps(login)
    roles = _find_step_roles(steps)
    usual = {role: steps[index] for role, index in roles.items()}
    values = {
        "by": "recording" if login.get("recording") else "steps" if login else "",
        **{name: login.get(name) or "" for name in ("url", "check_url")},
        **{role: get_selector(usual.get(role, {})) for role in (*_CREDENTIAL_ROLES, "button")},
        **login_code_fields.to_form_values(steps, roles.get("password")),
    }
    for role in _CREDENTIAL_ROLES:
        values[f"{role}.secret"] = (usual[role].get("secret") or "") if role in usual else role
    for name in LOGIN_CHECKS:
        check = get_condition(login, name)
        values[name] = check.get("selector") or ""
        values |= {f"{name}.{part}": check.get(part) or "" for part in ("text", "url")}
    return values


def build_fields(login: LoginData) -> dict[str, forms.Field]:
    roles = _find_step_roles(steps := get_steps(login))
    others = len(steps) - len({*roles.values(), *login_code_fields.find_steps(steps, roles.get("password")).values()})
    kept = f" Steps that only the JSON shows: {others}. They stay, unless you choose another way." if others > 0 else ""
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
        **login_code_fields.build_fields(),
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
    """Return a copy of the login with `changed` applied, which holds only the fields that the user changed."""
    values, login = to_form_values(login) | dict(changed), dict(login)
    if not values["by"]:
        return {}
    for name in changed.keys() & {"url", "check_url"}:
        set_or_drop(login, name, changed[name])
    for name in LOGIN_CHECKS:
        parts = {"selector": name, "text": f"{name}.text", "url": f"{name}.url"}
        if typed := {part: changed[field] for part, field in parts.items() if field in changed}:
            check = {part: value for part, value in (get_condition(login, name) | typed).items() if value}
            set_or_drop(login, name, check["selector"] if check.keys() == {"selector"} else check)
    if not any(name.partition(".")[0] in ("by", "recording", "button", "code", *_CREDENTIAL_ROLES) for name in changed):
        return login
    if values["by"] == "steps":
        kept = [] if login.pop("recording", None) else get_steps(login)
        roles = _find_step_roles(steps := _update_steps(kept, values))
        return login | {"steps": login_code_fields.update_steps(steps, roles["password"], roles.get("button"), values)}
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
    kept_roles = {index: role for role, index in roles.items() if values[role]}
    for index, name in _rename_secrets(steps, kept_roles, values).items():
        steps[index] = steps[index] | {"secret": name}
    password = roles.get("password", 0)
    new = {"button": password + 1, "password": password, "user": password}
    # Work backwards, so that inserting or removing a step does not shift the steps that are still to be updated.
    for role in new if roles else ("password", "button", "user"):
        old = steps.pop(roles[role]) if role in roles else {"do": "click" if role == "button" else "fill"}
        if values[role]:
            steps.insert(roles.get(role, new[role]), _build_step(old, role, values))
    return steps


def _rename_secrets(steps: list[Any], roles: Mapping[int, str], values: Mapping[str, Any]) -> dict[int, str]:
    """Return new secret names by step index, also for steps that type the same secret again, as in a confirmation."""
    old_names = {str(steps[index]["secret"]): role for index, role in roles.items() if steps[index].get("secret")}
    names = {old: _require_secret_name(role, values) for old, role in old_names.items()}
    return {at: names[old] for at in find_typing_steps(steps) if (old := str(steps[at].get("secret"))) in names}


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


def _guess_password_steps(steps: list[Any], typing: list[int]) -> list[int]:
    """Guess which steps type the password.

    They must be for one field, the last that is typed into: an earlier one may be called `#passwordless-email`.
    """
    likely = [index for index in typing if _is_password_step(steps[index])]
    return likely if likely and len({get_selector(steps[at]) for at in typing if at >= likely[0]}) == 1 else []


def _map_steps_to_secrets(steps: list[Any], values: Mapping[str, Any], changed: Mapping[str, Any]) -> dict[str, Any]:
    """Return the name of the secret that each typing step of a recording uses, by step number.

    Refuse a recording whose password step is not found, or the password would be stored. Also refuse one whose user
    step is not found, or each identity would try its own password on the recorded account.
    """
    codes = login_code_fields.map_recorded_steps(steps, values, changed)
    code_fields = {get_selector(steps[at]) for at in codes}

    def is_part_of_code(step: StepData) -> bool:
        is_one_digit = bool(codes) and re.fullmatch("[0-9]", str(step.get("value")))
        return bool(step.get("totp") or get_selector(step) in code_fields or is_one_digit)

    typing = [index for index in find_typing_steps(steps) if not is_part_of_code(steps[index])]
    roles: dict[int, str] = {}
    for role in ("password", "user"):
        matches = [index for index in typing if values[role] in (str(index + 1), *get_selectors(steps[index]))]
        # A selector that is left over from an earlier login need not match a new recording.
        is_named = bool(changed.get(role))
        if role == "password" and not matches and not is_named:
            matches = _guess_password_steps(steps, typing)
        is_swapped = role == "password" or values["user.secret"] or any(steps[at].get("secret") for at in matches)
        fixed = [at for at in typing if at not in roles and (role == "password" or not steps[at].get("secret"))]
        if not matches and (is_named or (is_swapped and fixed)):
            named = ", ".join(f"{at + 1} {get_selector(steps[at])}".strip() for at in typing[:_MAX_LISTED_STEPS])
            keep = " To keep the recorded user for every identity, empty its secret." if role == "user" else ""
            raise Invalid(f"Say which step types the {role}. Those that type are: {named or 'none'}.{keep}", role)
        if is_swapped:
            roles = dict.fromkeys(matches, role) | roles
    names = _rename_secrets(steps, roles, values)
    names |= {index: _require_secret_name(role, values) for index, role in roles.items()}
    return {str(at + 1): name for at, name in sorted((names | codes).items())}
