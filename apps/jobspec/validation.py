"""Converts pydantic's errors into plain messages, located in the user's JSON. No input value is quoted."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from apps.core.errors import ErrorDetail, FieldPath, Invalid
from apps.jobspec.base import FieldError

M = TypeVar("M", bound=BaseModel)

_MAX_FAULTS = 20
_TAGS = ("do", "type")
_WORD = r"[A-Za-z_-]{1,24}"
_MESSAGES = {
    "missing": "This field is required.",
    "string_type": "Must be text.",
    "string_unicode": "Must be valid Unicode.",
    "int_type": "Must be a whole number.",
    "float_type": "Must be a number.",
    "finite_number": "Must be a finite number.",
    "bool_type": "Must be true or false.",
    "list_type": "Must be a list.",
    "dict_type": "Must be an object.",
    "model_type": "Must be an object.",
    "model_attributes_type": "Must be an object.",
    "literal_error": "Must be {expected}.",
    "enum": "Must be {expected}.",
    "greater_than": "Must be more than {gt}.",
    "greater_than_equal": "Must be at least {ge}.",
    "less_than": "Must be less than {lt}.",
    "less_than_equal": "Must be at most {le}.",
    "string_too_long": "Must have at most {max_length} characters.",
    "too_long": "Must have at most {max_length} items.",
    "value_error": "{error}",
}
# Other tools' names for our fields and steps, where the spelling is too different to suggest.
_SYNONYMS = {
    "paper": "format",
    "type": "format",
    "element": "selector",
    "expression": "script",
    "device_scale_factor": "scale",
    "navigate": "goto",
    "open": "goto",
    "sleep": "wait_for",
}


def validate_model(model: type[M], data: Any) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise Invalid.of(list_faults(error, data)) from None


def list_faults(error: ValidationError, data: Any) -> list[ErrorDetail]:
    """Convert the error that a model raised for `data` into faults."""
    details = error.errors(include_url=False)[:_MAX_FAULTS]
    return list(dict.fromkeys(_add_step_number(_build_fault(detail, data, error.title), data) for detail in details))


def _add_step_number(fault: ErrorDetail, data: Any) -> ErrorDetail:
    """Add the step's number and type for a recording. Nobody wrote its steps, so an index alone says little."""
    match fault.place:
        case ("recording", "steps", int(index), *_):
            step = _get_at(data, fault.place[:3])
            kind = step.get("type") if isinstance(step, Mapping) else None
            label = f" ({kind})" if isinstance(kind, str) and re.fullmatch(_WORD, kind) else ""
            return ErrorDetail(fault.place, f"Step {index + 1}{label}: {fault.message}")
    return fault


def _build_fault(detail: ErrorDetails, data: Any, title: str) -> ErrorDetail:
    kind, context = detail["type"], detail.get("ctx", {})
    place = _resolve_location(detail["loc"], data, missing=kind == "missing")
    if isinstance(error := context.get("error"), FieldError):
        return ErrorDetail((*place, error.field), str(error))
    if kind == "extra_forbidden":
        allowed = _get_allowed_fields(title, detail["loc"][:-1])
        return ErrorDetail(place, "Unknown field." + _suggest(str(detail["loc"][-1]), allowed))
    if kind == "union_tag_not_found":
        return ErrorDetail((*place, context["discriminator"].strip("'")), _MESSAGES["missing"])
    if kind == "union_tag_invalid":
        return _build_unknown_tag_fault(place, context, written_out=isinstance(_get_at(data, place), Mapping))
    if kind in ("too_short", "string_too_short") and context["min_length"] == 1:
        return ErrorDetail(place, "Must not be empty.")
    if kind in _MESSAGES:
        values = {
            key: int(value) if isinstance(value, float) and value.is_integer() else value
            for key, value in context.items()
        }
        return ErrorDetail(place, _MESSAGES[kind].format(**values))
    return ErrorDetail(place, re.sub(r"^\w+ should", "Must", detail["msg"]).rstrip(".") + ".")


def _build_unknown_tag_fault(place: FieldPath, context: Mapping[str, Any], written_out: bool) -> ErrorDetail:
    key, tag = context["discriminator"].strip("'"), context["tag"]
    known = re.findall(r"'([^']+)'", context["expected_tags"])
    if place[:1] == ("recording",):
        close = difflib.get_close_matches(tag[:100], known, 1, 0.75)
        hint = f" Did you mean `{close[0]}`?" if close else ""
        return ErrorDetail((*place, key), f"This type of step cannot be replayed.{hint}")
    label = f" `{tag}`" if re.fullmatch(_WORD, tag) else ""
    hint = _suggest(tag, known) or f" Use one of {', '.join(known)}."
    message = f"Unknown {'step' if key == 'do' else key}{label}.{hint}"
    return ErrorDetail((*place, key) if written_out else place, message)


def _resolve_location(location: FieldPath, data: Any, missing: bool) -> FieldPath:
    """Return an error's location in the data, without the names of union members that pydantic adds."""
    place: list[str | int] = []
    tag_passed = False
    for index, part in enumerate(location):
        last = index == len(location) - 1
        if isinstance(data, Mapping) and not tag_passed and any(data.get(key) == part for key in _TAGS):
            tag_passed = True
            if not (last and part in data):
                continue
        if (isinstance(data, Mapping) and part in data) or (isinstance(data, list) and part in range(len(data))):
            data, tag_passed = _get_at(data, (part,)), False
        elif not (last and missing):
            continue
        place.append(part[:100] + "…" if isinstance(part, str) and len(part) > 100 else part)
    return tuple(place)


def _get_at(data: Any, place: FieldPath) -> Any:
    for part in place:
        data = data.get(part) if isinstance(data, Mapping) else data[part]
    return data


def _suggest(word: str, known: Iterable[str]) -> str:
    word, known = re.sub(r"(?<=[a-z])(?=[A-Z])|-", "_", word[:100]).lower(), list(known)
    close = [_SYNONYMS[word]] if _SYNONYMS.get(word) in known else difflib.get_close_matches(word, known, 1, 0.65)
    return f" Did you mean `{close[0]}`?" if close else ""


def _get_allowed_fields(title: str, location: FieldPath) -> set[str]:
    """Return the fields that are allowed at a location. An error has only the name of its model."""
    models = [model for model in _iter_subclasses(BaseModel) if model.__name__ == title]
    for part in location:
        fields = [
            field for model in models for name, field in model.model_fields.items() if (field.alias or name) == part
        ]
        tagged = [model for model in models if part in _get_tags(model)]
        models = tagged or [model for field in fields for model in _iter_models(field.annotation)] or models
    return {field.alias or name for model in models for name, field in model.model_fields.items()}


def _iter_subclasses(base: type[BaseModel]) -> Iterator[type[BaseModel]]:
    for model in base.__subclasses__():
        yield model
        yield from _iter_subclasses(model)


def _get_tags(model: type[BaseModel]) -> list[Any]:
    return [tag for key in _TAGS if key in model.model_fields for tag in get_args(model.model_fields[key].annotation)]


def _iter_models(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_models(argument)
