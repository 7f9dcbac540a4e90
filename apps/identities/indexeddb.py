"""Validate the IndexedDB databases in an imported session, by the rules that the browser applies when it loads them."""

import base64
import re
from collections.abc import Hashable, Iterable
from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

_ITEM_BYTES = {"i8": 1, "ui8": 1, "ui8c": 1, "i16": 2, "ui16": 2, "i32": 4, "ui32": 4, "f32": 4}
_ITEM_BYTES |= {"f64": 8, "bi64": 8, "bui64": 8}
_NUMBERS = {"Infinity": float("inf"), "-Infinity": float("-inf"), "-0": 0}
_ABSENT = object()


class StorageModel(BaseModel):
    """A part of Playwright's storage state. It is validated on import, so that it cannot fail each job's context."""

    model_config = ConfigDict(strict=True, alias_generator=to_camel)


def require_distinct(items: Iterable[Hashable], message: str) -> None:
    if len(values := list(items)) != len(set(values)):
        raise ValueError(message)


class _WithKeyPath(StorageModel):
    name: str
    key_path: str = ""
    key_path_array: list[str] = Field([], min_length=1)

    @property
    def path(self) -> str | list[str] | None:
        return self.key_path_array or (self.key_path if "key_path" in self.model_fields_set else None)

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        for path in filter(None, self.key_path_array or [self.key_path]):
            if not all(part.replace("$", "_").isidentifier() for part in path.split(".")):
                raise ValueError("A key path must be JavaScript names with dots between them.")
        return self


class _Index(_WithKeyPath):
    multi_entry: bool
    unique: bool

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.path is None or (self.multi_entry and self.key_path_array):
            raise ValueError("An index needs a key path, and with `multiEntry` only one.")
        return self

    def get_keys(self, value: Any) -> set[Hashable]:
        resolved = _resolve_key_path(value, self.path or "")
        items = resolved if self.multi_entry and isinstance(resolved, list) else [resolved]
        return set(map(_to_key, items)) - {None}


class _ObjectStore(_WithKeyPath):
    auto_increment: bool
    records: list[dict[str, Any]]
    indexes: list[_Index]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.auto_increment and (self.path == "" or self.key_path_array):
            raise ValueError("With `autoIncrement`, a key path must be one path that is not empty.")
        require_distinct((index.name for index in self.indexes), "Two indexes have the same name.")
        values = [_get_field(record, "value") for record in self.records]
        keys = map(self._get_record_key, self.records, values)
        require_distinct(filter(None, keys), "Two records have the same key.")
        for index in self.indexes:
            if index.unique:
                indexed = (key for value in values for key in index.get_keys(value))
                require_distinct(indexed, "Two records have the same key in a unique index.")
        return self

    def _get_record_key(self, record: dict[str, Any], value: Any) -> Hashable:
        """Return the record's key, or None if the browser will generate one."""
        raw_key = _get_field(record, "key")
        if self.path is not None:
            if raw_key is not _ABSENT:
                raise ValueError("A record has a `key`, though the store has a key path.")
            raw_key = _resolve_key_path(value, self.path)
        if raw_key is _ABSENT and self.auto_increment and (self.path is None or isinstance(value, dict)):
            return None
        if (key := _to_key(raw_key)) is None:
            raise ValueError("A record has no key that is a number, text, a date, bytes or a list of those.")
        return key


class Database(StorageModel):
    name: str = Field(min_length=1)
    version: int = Field(ge=1, le=2**53 - 1)
    stores: list[_ObjectStore]

    @model_validator(mode="after")
    def _check(self) -> Self:
        require_distinct((store.name for store in self.stores), "Two stores have the same name.")
        return self


def _get_field(record: dict[str, Any], name: str) -> Any:
    if name in record or f"{name}Encoded" not in record:
        return record.get(name, _ABSENT)
    try:
        return _decode(record[f"{name}Encoded"], [])
    except (ValueError, TypeError, LookupError, RecursionError):
        raise ValueError(f"A record's `{name}Encoded` is not as Playwright writes it.") from None


def _decode(value: Any, seen: list[Any]) -> Any:
    """Decode as much of Playwright's value encoding as keys need. Older versions encode containers as objects."""
    match value:
        case ["a", *items] | {"a": [*items]}:
            elements: list[Any] = []
            seen.append(elements)
            elements.extend(_decode(item, seen) for item in items)
            return elements
        case ["o", *items]:
            fields: dict[str, Any] = {}
            seen.append(fields)
            fields.update((name, _decode(item, seen)) for name, item in zip(items[::2], items[1::2], strict=True))
            return fields
        case {"o": [*pairs]}:
            return _decode(["o", *(part for pair in pairs for part in (pair["k"], pair.get("v")))], seen)
        case {"m": [*pairs]}:
            _decode(["m", *(part for pair in pairs for part in (pair["k"], pair.get("v")))], seen)
        case ["m" | "s", *items] | {"s": [*items]}:
            seen.append(None)
            for item in items:
                _decode(item, seen)
        case {"ref": int(number)}:
            return seen[number - 1]
        case {"v": name}:
            return _ABSENT if name == "undefined" else _NUMBERS.get(name)
        case {"d": text}:
            return datetime.fromisoformat(text) if re.match(r"(?!0000)\d{4}-", text or "") else None
        case {"ab": array} | {"ta": array}:
            data = base64.b64decode(array["b"], validate=True)
            if "ta" in value and len(data) % _ITEM_BYTES[array["k"]]:
                raise ValueError
            return data
        case {"bi": text}:
            int(text)
        case {"r": {"p": str(), "f": flags}} if re.fullmatch("d?g?i?m?s?[uv]?y?", flags):
            pass
        case {"e": dict()}:
            pass
        case dict() | list():
            raise ValueError
        case _:
            return value
    return None


def _resolve_key_path(value: Any, path: str | list[str]) -> Any:
    if isinstance(path, list):
        return [_resolve_key_path(value, item) for item in path]
    for name in filter(None, path.split(".")):
        if name == "length" and isinstance(value, str | list):
            value = len(value)
        else:
            value = value.get(name, _ABSENT) if isinstance(value, dict) else _ABSENT
    return value


def _to_key(value: Any, parent_ids: tuple[int, ...] = ()) -> Hashable:
    """Return a truthy, hashable form of an IndexedDB key, or None if the value is not a valid key."""
    if isinstance(value, list) and id(value) not in parent_ids and len(parent_ids) < 100:
        parts = [_to_key(item, (*parent_ids, id(value))) for item in value]
        return ("list", *parts) if all(parts) else None
    return ("one", value) if type(value) in (int, float, str, bytes, datetime) else None
