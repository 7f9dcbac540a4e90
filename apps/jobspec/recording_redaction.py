"""Keeps what was typed during a recording out of sight. All of this works on a recording as it is stored.

Recorder saves typed text in more places than one step's `value`: a step for each stretch of it, the keys that were
released meanwhile, and a `text/` selector that finds the field by what it holds.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus

from apps.core.errors import Invalid
from apps.jobspec.recording import MAIN

StoredJson = dict[str, Any]

HIDDEN = "***"
NO_KEY = "Unidentified"

_MIN_LENGTH = 3
"""Anything shorter turns up everywhere by chance."""
_MIN_SUBSTRING_LENGTH = 8
"""Anything shorter counts only as a word of its own."""
_MAX_LENGTH = 200
"""Of a longer text, only the start is looked for."""
_KEY_STEPS = ("keyDown", "keyUp")
_TEXT_SELECTORS = ("text/", "aria/")


class TypedText:
    """Finds typed texts in other text, also as a URL spells them."""

    def __init__(self, values: Collection[str]) -> None:
        self._values = {value[:_MAX_LENGTH].strip() for value in values} - {""}
        spellings = {it for value in self._values for it in (value, quote(value, safe=""), quote_plus(value))}
        self._spellings = sorted((it for it in spellings if len(it) >= _MIN_LENGTH), key=len, reverse=True)

    @classmethod
    def of(cls, *recordings: StoredJson) -> "TypedText":
        return cls([step["value"] for it in recordings for step in it["steps"] if step.get("value")])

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
        """A `text/` selector has as much of the start of a text as tells it from others."""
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
    """The recording for people to read."""
    typed = TypedText.of(recording)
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


def restore_typed_text(given: StoredJson, stored: StoredJson | None) -> StoredJson:
    """Takes back from the stored recording each step that is given just as `hidden` shows it."""
    originals: dict[str, list[StoredJson]] = defaultdict(list)
    if stored:
        for shown, original in zip(hide_typed_text(stored)["steps"], stored["steps"], strict=True):
            originals[_to_json(shown)].append(original)
    steps = []
    for at, step in enumerate(given["steps"]):
        if same := originals[_to_json(step)]:
            step = same.pop(0)
        elif HIDDEN in (step.get("value"), step.get("key")) or _has_hidden_part(step):
            raise _step_error(at, step, f"{HIDDEN} keeps what is stored, and no such step is stored. Give it in full.")
        steps.append(step)
    keeps_title = stored and "title" in stored and given.get("title") == TypedText.of(stored).hide(stored["title"])
    return given | {"steps": steps} | ({"title": stored["title"]} if stored and keeps_title else {})


def _has_hidden_part(step: StoredJson) -> bool:
    return (
        [HIDDEN] in (step.get("selectors") or ())
        or any(step.get(name, "").endswith(f"?{HIDDEN}") for name in ("url", "target"))
        or any(HIDDEN in step.get(name, {}).values() for name in ("properties", "attributes"))
        or HIDDEN in step.get("expression", "")
    )


def _to_json(step: StoredJson) -> str:
    return json.dumps(step, sort_keys=True)


def substitute_secrets(recording: StoredJson, secrets: Mapping[str, str]) -> StoredJson:
    """Puts a secret's name in place of what each of the named steps typed, and leaves no trace of the text."""
    steps = [dict(step) for step in recording["steps"]]
    named = {at: name for which, name in secrets.items() for at in _find_change_steps(which, steps)}
    fields = [_get_field_keys(step) for step in steps]
    whole: list[str] = []
    stretches: list[str] = []
    for at, name in named.items():
        typing = list(_find_typing_steps(at, steps, fields))
        values = [steps[it].pop("value", None) or "" for it in typing if steps[it]["type"] == "change"]
        whole += values[-1:]
        stretches += values
        for it in typing:
            if steps[it]["type"] == "change":
                steps[it]["secret"] = named.get(it, name)
            elif len(steps[it].get("key", "")) == 1:
                steps[it]["key"] = NO_KEY
    typed, partly = TypedText(whole), TypedText(stretches)
    secret_fields = {mark for at in named for mark in fields[at]}
    for at, step in enumerate(steps):
        _remove_typed_text(at, step, typed, partly if fields[at] & secret_fields else typed)
    title = {"title": typed.hide(recording["title"])} if "title" in recording else {}
    return recording | title | {"steps": steps}


def _find_change_steps(which: str, steps: list[StoredJson]) -> list[int]:
    typing = [at for at, step in enumerate(steps) if step["type"] == "change"]
    if found := [at for at in typing if which == str(at + 1) or which in (it[-1] for it in steps[at]["selectors"])]:
        return found
    # The key is not repeated: someone may have taken it for the place of the typed text.
    numbers = ", ".join(str(at + 1) for at in typing[:50]) or "none"
    raise Invalid(f"Each key is the number or a selector of a `change` step. Those steps are: {numbers}.", "secrets")


def _find_typing_steps(at: int, steps: list[StoredJson], fields: list[set[str]]) -> Iterator[int]:
    """The steps in which one field was filled in, in order. Enter sends it, so what comes after is another text."""

    def goes_on(other: int) -> bool:
        if steps[other]["type"] in _KEY_STEPS:
            return (steps[other]["type"], steps[other]["key"]) != ("keyDown", "Enter")
        return bool(fields[other] & fields[at])

    start = end = at
    while start > 0 and goes_on(start - 1):
        start -= 1
    while end + 1 < len(steps) and goes_on(end + 1):
        end += 1
    yield from range(start, end + 1)
    # A quick typist presses Enter before the last letter is released.
    for later in range(end + 1, len(steps)):
        if steps[later]["type"] not in _KEY_STEPS:
            return
        if steps[later]["type"] == "keyUp":
            yield later


def _get_field_keys(step: StoredJson) -> set[str]:
    """What marks the step's element. Two may have one label or text, so those count only where there is no more."""
    chains = step.get("selectors") or []
    exact = [chain for chain in chains if not chain[-1].startswith(_TEXT_SELECTORS)]
    return {json.dumps([step.get("target", MAIN), step.get("frame", []), chain]) for chain in exact or chains}


def _remove_typed_text(at: int, step: StoredJson, typed: TypedText, in_selectors: TypedText) -> None:
    if chains := step.get("selectors"):
        step["selectors"] = [chain for chain in chains if not in_selectors.is_in_chain(chain)]
    if typed.is_in_query(step.get("target", "")):
        step["target"] = strip_query(step["target"])
    # The secret is not typed here unasked: the recording may have had one dummy for both a name and a password.
    if typed.equals_typed_value(step.get("value") or ""):
        raise _step_error(at, step, "It types the same text as a step in `secrets`. Name it there too.")
    needed = [step.get(name) for name in ("expression", "properties", "attributes")]
    if (chains and not step["selectors"]) or typed.is_in(needed) or typed.is_in_query(step.get("url", "")):
        raise _step_error(at, step, "It holds the text that `secrets` replaces, which would be stored. Take that out.")


def _step_error(at: int, step: StoredJson, why: str) -> Invalid:
    return Invalid(f"Step {at + 1} ({step['type']}): {why}", "recording", "steps", at)


def strip_query(url: str) -> str:
    return url.partition("#")[0].partition("?")[0]
