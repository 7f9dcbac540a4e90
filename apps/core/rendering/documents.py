"""Build the pydantic documents of the API and `--json` from model instances and other objects."""

from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator

D = TypeVar("D", bound=BaseModel)
RowName = Annotated[str, BeforeValidator(str)]
"""A related row, shown by its name."""


def build_document(schema: type[D], *sources: object, **values: Any) -> D:
    """Read each field that is not in `values` from the first source that has it. `class_` reads `workload_class`."""
    for source in sources:
        for name in schema.model_fields:
            attribute = "workload_class" if name == "class_" else name
            if name not in values and hasattr(source, attribute):
                values[name] = getattr(source, attribute)
    return schema.model_validate(values, from_attributes=True)


def serialize(schema: type[BaseModel], *sources: object, **values: Any) -> dict[str, Any]:
    """Build a document, and return it as JSON data."""
    return build_document(schema, *sources, **values).model_dump(mode="json", by_alias=True)
