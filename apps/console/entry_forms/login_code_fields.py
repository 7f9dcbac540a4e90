"""The form fields for the one-time code of a class's login."""

from collections.abc import Mapping
from typing import Any

from django import forms

from apps.console.entry_forms.job_fields import line_field
from apps.console.entry_forms.step_data import StepData, find_typing_steps, get_selector, get_selectors, get_step_type
from apps.core.errors import Invalid

_BESIDE_PASSWORD = "beside_password"
_PLACES = {"": "On the next page", _BESIDE_PASSWORD: "In the same form as the password"}


def build_fields() -> dict[str, forms.Field]:
    return {
        "code": line_field(
            "Field for the one-time code",
            "For a site with two-factor authentication. In a recording: a selector of its step, or the step's number.",
            "#code",
        ),
        "code.secret": line_field(
            "Secret with the TOTP seed", "Its name. Its value is the setup key or otpauth:// URL."
        ),
        "code.place": forms.ChoiceField(label="The site asks for the code", choices=_PLACES, required=False),
        "code.button": line_field("Button on the next page", "Leave it empty if the page submits the code by itself."),
    }


def find_steps(steps: list[Any], password: int | None) -> dict[str, int]:
    """Return the indexes of the step that types the code, and of the click after it if it has a page of its own."""
    if (code := next((at for at in find_typing_steps(steps) if steps[at].get("totp")), None)) is None:
        return {}
    has_button = not _is_beside_password(steps, password, code) and any(map(_is_click, steps[code + 1 : code + 2]))
    return {"code": code} | ({"code.button": code + 1} if has_button else {})


def _is_click(step: Any) -> bool:
    return get_step_type(step) == "click" and "do" in step


def _is_beside_password(steps: list[Any], password: int | None, code: int) -> bool:
    return password is not None and not any(get_step_type(step) in ("click", "press") for step in steps[password:code])


def to_form_values(steps: list[Any], password: int | None) -> dict[str, str]:
    found = find_steps(steps, password)
    is_beside_password = found and "do" in steps[found["code"]] and _is_beside_password(steps, password, found["code"])
    return {
        **{name: get_selector(steps[found[name]]) if name in found else "" for name in ("code", "code.button")},
        "code.secret": str(steps[found["code"]]["totp"]) if found else "totp",
        "code.place": _BESIDE_PASSWORD if is_beside_password else "",
    }


def update_steps(steps: list[Any], password: int, button: int | None, values: Mapping[str, Any]) -> list[Any]:
    """Return written steps with the code's steps added, changed, moved or removed."""
    found = find_steps(steps, password)
    old = {name: steps[at] for name, at in found.items()}
    new: list[StepData] = []
    if values["code"]:
        new.append(old.get("code", {"do": "fill"}) | {"selector": values["code"], "totp": _require_secret_name(values)})
        if values["code.button"] and values["code.place"] != _BESIDE_PASSWORD:
            new.append(old.get("code.button", {"do": "click"}) | {"selector": values["code.button"]})
    if not new or (found and values["code.place"] == to_form_values(steps, password)["code.place"]):
        position = found.get("code", 0)
    elif values["code.place"] == _BESIDE_PASSWORD:
        position = password + 1
    elif button is None:
        raise Invalid("Say which button leads to the page that asks for the code.", "button")
    else:
        position = button + 1
    others = [(at, step) for at, step in enumerate(steps) if at not in found.values()]
    return [step for at, step in others if at < position] + new + [step for at, step in others if at >= position]


def map_recorded_steps(steps: list[Any], values: Mapping[str, Any], changed: Mapping[str, Any]) -> dict[int, Any]:
    """Return the entries of a recording's `secrets` for its one-time code, by step index."""
    typing = find_typing_steps(steps)
    matches = [at for at in typing if values["code"] in (str(at + 1), *get_selectors(steps[at]))]
    if changed.get("code") and not matches:
        raise Invalid("No step of the recording types into that field.", "code")
    if "code" in changed and not values["code"] and any(steps[at].get("totp") for at in typing):
        raise Invalid("The recording types a code. Choose a recording that does not.", "code")
    return {at: {"totp": _require_secret_name(values)} for at in matches}


def _require_secret_name(values: Mapping[str, Any]) -> str:
    if not values["code.secret"]:
        raise Invalid("Give the secret's name.", "code", "secret")
    return str(values["code.secret"])
