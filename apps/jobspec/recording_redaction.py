"""Hides the text that was typed during a recording, or replaces it with secrets. Works on the stored JSON.

Recorder saves typed text in more places than one step's `value`: a step for each part of it, the keys that were
released meanwhile, and a `text/` selector that finds the field by its value.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from apps.core.errors import Invalid
from apps.jobspec.recording import MAIN, TotpSecret

StoredJson = dict[str, Any]

HIDDEN = "***"
NO_KEY = "Unidentified"

_MIN_LENGTH = 3
"""A shorter text matches everywhere by chance."""
_MIN_SUBSTRING_LENGTH = 8
"""A shorter text is matched only as a whole word."""
_MAX_LENGTH = 200
"""Only this much of the start of a longer text is matched."""
_KEY_STEPS = ("keyDown", "keyUp")
_TEXT_SELECTORS = ("text/", "aria/")


class TypedText:
    """Finds typed values in other text, including their URL-encoded forms."""

    def __init__(self, values: Collection[str]) -> None:
        self._values = {value[:_MAX_LENGTH].strip() for value in values} - {""}
        forms = {form for value in self._values for form in (value, quote(value, safe=""), quote_plus(value))}
        self._spellings = sorted((form for form in forms if len(form) >= _MIN_LENGTH), key=len, reverse=True)

    @classmethod
    def from_recordings(cls, *recordings: StoredJson) -> "TypedText":
        return cls([step["value"] for recording in recordings for step in recording["steps"] if step.get("value")])

    def hide(self, text: str) -> str:
        for spelling in filter(text.__contains__, self._spellings):
            first, *rest = text.split(spelling)
            parts, before = [first], first
            for after in rest:
                in_a_word = (before[-1:].isalnum() or after[:1].isalnum()) and len(spelling) < _MIN_SUBSTRING_LENGTH
                parts += [spelling if in_a_word else HIDDEN, before := after]
            text = "".join(parts)
        return text

    def equals_typed_value(self, text: str) -> bool:
        return len(text) >= _MIN_LENGTH and text[:_MAX_LENGTH].strip() in self._values

    def is_in(self, value: Any) -> bool:
        text = "\n".join(_iter_strings(value))
        return self.hide(text) != text

    def is_in_query(self, url: str) -> bool:
        return self.is_in(url.replace("#", "?").partition("?")[2])

    def is_in_chain(self, chain: list[str]) -> bool:
        """Return true if a selector chain holds typed text. A `text/` selector may have only the start of it."""
        words = [part[5:] for part in chain if part.startswith(_TEXT_SELECTORS)]
        start = chain[-1][5:] if chain[-1].startswith("text/") else ""
        is_start = len(start) >= _MIN_SUBSTRING_LENGTH and any(value.startswith(start) for value in self._values)
        return is_start or start in self._values or self.is_in(words)


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(item)


def hide_typed_text(recording: StoredJson) -> StoredJson:
    """Return the recording with its typed text hidden, for display."""
    typed = TypedText.from_recordings(recording)
    title = {"title": typed.hide(recording["title"])} if "title" in recording else {}
    return recording | title | {"steps": [_hide_in_step(step, typed) for step in recording["steps"]]}


def _hide_in_step(step: StoredJson, typed: TypedText) -> StoredJson:
    step = dict(step)
    if step.get("value"):
        step["value"] = HIDDEN
    if len(step.get("key", "")) == 1:
        step["key"] = HIDDEN
    if step.get("selectors"):
        step["selectors"] = [[HIDDEN] if typed.is_in_chain(chain) else chain for chain in step["selectors"]]
    for name in ("url", "target"):
        if typed.is_in_query(step.get(name, "")):
            step[name] = f"{strip_query(step[name])}?{HIDDEN}"
    for name in ("properties", "attributes"):
        if name in step:
            step[name] = {key: HIDDEN if typed.is_in(value) else value for key, value in step[name].items()}
    if "expression" in step:
        step["expression"] = typed.hide(step["expression"])
    return step


def restore_typed_text(submitted: StoredJson, stored: StoredJson | None) -> StoredJson:
    """Undo `hide_typed_text`: replace each step that is given in its hidden form with the stored step."""
    originals: dict[str, list[StoredJson]] = defaultdict(list)
    if stored:
        for hidden, original in zip(hide_typed_text(stored)["steps"], stored["steps"], strict=True):
            originals[_to_json(hidden)].append(original)
    steps = []
    for index, step in enumerate(submitted["steps"]):
        if same := originals[_to_json(step)]:
            step = same.pop(0)
        elif HIDDEN in (step.get("value"), step.get("key")) or _has_hidden_part(step):
            why = f"{HIDDEN} keeps what is stored, and no such step is stored. Give it in full."
            raise _step_error(index, step, why)
        steps.append(step)
    if stored and "title" in stored and submitted.get("title") == hide_typed_text(stored)["title"]:
        return submitted | {"steps": steps, "title": stored["title"]}
    return submitted | {"steps": steps}


def _has_hidden_part(step: StoredJson) -> bool:
    return (
        [HIDDEN] in (step.get("selectors") or ())
        or any(step.get(name, "").endswith(f"?{HIDDEN}") for name in ("url", "target"))
        or any(HIDDEN in step.get(name, {}).values() for name in ("properties", "attributes"))
        or HIDDEN in step.get("expression", "")
    )


def _to_json(step: StoredJson) -> str:
    return json.dumps(step, sort_keys=True)


def substitute_secrets(recording: StoredJson, secrets: Mapping[str, str | TotpSecret]) -> StoredJson:
    """Replace the text that the named steps typed with a secret's name, and remove it everywhere else."""
    steps = [dict(step) for step in recording["steps"]]
    fields = [_get_field_keys(step) for step in steps]
    secret_steps: dict[int, StoredJson] = {}
    for which, secret in secrets.items():
        for index in _find_change_steps(which, steps):
            if isinstance(secret, str):
                secret_steps[index] = {"secret": secret}
            else:
                secret_steps |= _find_code_steps(index, steps, fields, secret.totp)
    final_values: list[str] = []
    all_values: list[str] = []
    for index, replacement in secret_steps.items():
        typing = list(_find_typing_steps(index, steps, fields))
        changes = [steps[position] for position in typing if steps[position]["type"] == "change"]
        values = [change.pop("value", None) or "" for change in changes]
        final_values += values[-1:]
        all_values += values
        for position in typing:
            if steps[position]["type"] == "change":
                own = secret_steps.get(position, replacement)
                # A code is used once, so the steps that typed its first digits only empty the field.
                is_partial_code = "totp" in own and steps[position] is not changes[-1]
                _set_text(steps[position], {"value": ""} if is_partial_code else own)
            elif len(steps[position].get("key", "")) == 1:
                steps[position]["key"] = NO_KEY
    typed, partial = TypedText(final_values), TypedText(all_values)
    secret_fields = {mark for index in secret_steps for mark in fields[index]}
    for index, step in enumerate(steps):
        _remove_typed_text(index, step, typed, partial if fields[index] & secret_fields else typed)
    title = {"title": typed.hide(recording["title"])} if "title" in recording else {}
    return recording | title | {"steps": steps}


def _set_text(step: StoredJson, text: StoredJson) -> None:
    for name in ("secret", "totp", "digit"):
        step.pop(name, None)
    step.update(text)


def _find_code_steps(index: int, steps: list[StoredJson], fields: list[set[str]], name: str) -> dict[int, StoredJson]:
    """Return what each step of a one-time code types. If one field holds one digit, its neighbours hold the others."""

    def types_digit(step: StoredJson) -> bool:
        return "digit" in step or len(step.get("value") or "") == 1

    def continues_code(other: int) -> bool:
        is_emptied = steps[other].get("value") == ""
        return types_digit(steps[other]) or is_emptied or steps[other]["type"] in (*_KEY_STEPS, "click")

    changes = [at for at in _find_typing_steps(index, steps, fields) if steps[at]["type"] == "change"]
    if not types_digit(steps[changes[-1]]):
        return {index: {"totp": name}}
    digits: dict[str, int] = {}
    code_steps = {
        at: {"totp": name, "digit": digits.setdefault(min(fields[at]), len(digits) + 1)}
        for at in _extend_range(index, len(steps), continues_code)
        if types_digit(steps[at])
    }
    if not 6 <= len(digits) <= 8:
        raise _step_error(index, steps[index], f"It is one of {len(digits)} single digits, and a code has 6 to 8.")
    return code_steps


def _extend_range(index: int, length: int, belongs: Callable[[int], bool]) -> range:
    """Return the longest range around an index whose other members all belong."""
    start = end = index
    while start > 0 and belongs(start - 1):
        start -= 1
    while end + 1 < length and belongs(end + 1):
        end += 1
    return range(start, end + 1)


def _find_change_steps(key: str, steps: list[StoredJson]) -> list[int]:
    changes = {index: step["selectors"] for index, step in enumerate(steps) if step["type"] == "change"}
    keys = {index: [str(index + 1), *(chain[-1] for chain in chains)] for index, chains in changes.items()}
    if matching := [index for index in changes if key in keys[index]]:
        return matching
    # Do not quote the key: the user may have put the typed text there by mistake.
    numbers = ", ".join(str(index + 1) for index in list(changes)[:50]) or "none"
    raise Invalid(f"Each key is the number or a selector of a `change` step. Those steps are: {numbers}.", "secrets")


def _find_typing_steps(index: int, steps: list[StoredJson], fields: list[set[str]]) -> Iterator[int]:
    """Yield the indexes of the steps that filled in one field. Enter submits it, so later text is another value."""

    def goes_on(other: int) -> bool:
        if steps[other]["type"] in _KEY_STEPS:
            return (steps[other]["type"], steps[other]["key"]) != ("keyDown", "Enter")
        return bool(fields[other] & fields[index])

    yield from (typing := _extend_range(index, len(steps), goes_on))
    # A quick typist presses Enter before the last letter is released.
    for later in range(typing.stop, len(steps)):
        if steps[later]["type"] not in _KEY_STEPS:
            return
        if steps[later]["type"] == "keyUp":
            yield later


def _get_field_keys(step: StoredJson) -> set[str]:
    """Return the selectors that identify a step's element. Labels and texts may repeat, so they are a last resort."""
    chains = step.get("selectors") or []
    exact = [chain for chain in chains if not chain[-1].startswith(_TEXT_SELECTORS)]
    return {json.dumps([step.get("target", MAIN), step.get("frame", []), chain]) for chain in exact or chains}


def _remove_typed_text(index: int, step: StoredJson, typed: TypedText, in_selectors: TypedText) -> None:
    if chains := step.get("selectors"):
        step["selectors"] = [chain for chain in chains if not in_selectors.is_in_chain(chain)]
    if typed.is_in_query(step.get("target", "")):
        step["target"] = strip_query(step["target"])
    # Do not substitute the secret unasked: the recording may have used one dummy for both a name and a password.
    if typed.equals_typed_value(step.get("value") or ""):
        raise _step_error(index, step, "It types the same text as a step in `secrets`. Name it there too.")
    needed = [step.get(name) for name in ("expression", "properties", "attributes")]
    if (chains and not step["selectors"]) or typed.is_in(needed) or typed.is_in_query(step.get("url", "")):
        why = "It holds the text that `secrets` replaces, which would be stored. Take that out."
        raise _step_error(index, step, why)


def _step_error(index: int, step: StoredJson, why: str) -> Invalid:
    return Invalid(f"Step {index + 1} ({step['type']}): {why}", "recording", "steps", index)


def strip_query(url: str) -> str:
    return url.partition("#")[0].partition("?")[0]
