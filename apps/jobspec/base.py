"""The base model and the field types that all parts of a job share."""

from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from apps.egress.url_parsing import parse_url


class FieldError(ValueError):
    """A model validator's error that is reported at one of the model's fields, and not at the model."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


class Model(BaseModel):
    """A strict model. A field that is parsed from text, such as a date, needs `Field(strict=False)`."""

    model_config = ConfigDict(
        extra="forbid", strict=True, allow_inf_nan=False, hide_input_in_errors=True, use_attribute_docstrings=True
    )

    def get_set_fields(self, *names: str) -> list[str]:
        return [name for name in names if (value := getattr(self, name)) is not None and value is not False]

    def require_one(self, *names: str) -> None:
        if len(self.get_set_fields(*names)) != 1:
            raise ValueError(f"Give exactly one of {_format_names(names)}.")

    def require_any(self, *names: str) -> None:
        if not self.get_set_fields(*names):
            raise ValueError(f"Give one of {_format_names(names)}.")

    def allow_one(self, *names: str) -> None:
        if len(set_fields := self.get_set_fields(*names)) > 1:
            raise FieldError(set_fields[-1], f"Give only one of {_format_names(set_fields)}.")


def field_check(check: Callable[..., None], *names: str) -> Any:
    """Return a model validator that applies a check, such as `Model.require_one`, to the named fields."""

    def validate(model: Model) -> Model:
        check(model, *names)
        return model

    return model_validator(mode="after")(validate)


def _format_names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _validate_file_name(name: str) -> str:
    if name.startswith(".") or not name.isprintable() or "/" in name or "\\" in name:
        raise ValueError("Must be a plain file name: no slash, no control character and no leading dot.")
    return name


Url = Annotated[str, Field(min_length=1, max_length=32_768), AfterValidator(parse_url)]
Selector = Annotated[str, Field(min_length=1, max_length=4096)]
Script = Annotated[str, Field(min_length=1, max_length=1_000_000)]
Text = Annotated[str, Field(max_length=1_000_000)]
Phrase = Annotated[str, Field(min_length=1, max_length=4096)]
Name = Annotated[str, Field(min_length=1, max_length=100)]
FileName = Annotated[Name, AfterValidator(_validate_file_name)]
Pixels = Annotated[float, Field(ge=0, le=10_000_000)]
LoadState = Literal["domcontentloaded", "load", "networkidle", "settled"]
