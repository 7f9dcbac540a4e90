"""Parse a policy file into plain data, with the line and column of every value. Errors never quote the file."""

import re
import warnings
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLWarning
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.reader import ReaderError

from apps.configuration.entries.fields import NumberWithText
from apps.configuration.policy_file import variables
from apps.core.errors import ErrorDetail, FieldPath, Invalid, Refusal
from apps.core.rendering.formats import escape_unprintable
from apps.core.units import MB

MAX_FILE_BYTES = 5 * MB
_MAX_VALUES = 300_000
_MAX_DEPTH = 100
_TAG = "tag:yaml.org,2002:"
_NUMBER = re.compile(r"-?[0-9]{1,18}(\.[0-9]{1,18})?")


class _IntWithText(int, NumberWithText):
    pass


class _FloatWithText(float, NumberWithText):
    pass


def _with_source_text(number: float, text: str) -> NumberWithText:
    result = _IntWithText(number) if isinstance(number, int) else _FloatWithText(number)
    result.text = text
    return result


class PolicyFile:
    def __init__(self, source: str, content: bytes, environment: Mapping[str, str]) -> None:
        self.source = source
        self.faults: list[ErrorDetail] = []
        """The faults that do not stop the rest of the file from being parsed."""
        self._environment = environment
        self._positions: dict[FieldPath, tuple[int, int]] = {(): (1, 1)}
        self._yaml = YAML(typ="safe", pure=True)
        self._values = self._characters = 0
        root = self._compose(content)
        self.data = None if root is None else self._read(root, (), 0)

    def position(self, place: FieldPath) -> tuple[int, int]:
        """Return the line and column of the value, or of its nearest parent that is in the file."""
        while place not in self._positions:
            place = place[:-1]
        return self._positions[place]

    def format_fault(self, fault: ErrorDetail) -> str:
        line, column = self.position(fault.place)
        return escape_unprintable(f"{self.source}:{line}:{column}: {fault}")

    def _error_at(self, where: Node | tuple[int, int], message: str) -> Refusal:
        line, column = _get_start(where) if isinstance(where, Node) else where
        return Invalid(f"{self.source}:{line}:{column}: {message}")

    def _compose(self, content: bytes) -> Node | None:
        if len(content) > MAX_FILE_BYTES:
            raise self._error_at((1, 1), f"The file is past the limit of {MAX_FILE_BYTES // MB} MB.")
        try:
            text = content.decode("utf-8-sig")
            with warnings.catch_warnings(action="ignore", category=YAMLWarning):  # they quote the file
                root: Node | None = self._yaml.compose(text)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode()
            raise self._error_at(_get_end(before), "The file is not UTF-8 text. Save it as UTF-8.") from None
        except ReaderError as error:
            raise self._error_at(_get_end(text[: error.position]), "YAML does not allow this character.") from None
        except MarkedYAMLError as error:
            mark = error.problem_mark or error.context_mark
            raise self._error_at((mark.line + 1, mark.column + 1), _describe_syntax_error(error, text)) from None
        except RecursionError:
            raise self._error_at((1, 1), f"The file is nested past the limit of {_MAX_DEPTH} levels.") from None
        except (ValueError, OverflowError, AssertionError):
            raise self._error_at((1, 1), "This is not valid YAML: an escape or a directive is out of range.") from None
        return root

    def _read(self, node: Node, place: FieldPath, depth: int) -> Any:
        self._check_limits(node, depth)
        self._positions.setdefault(place, _get_start(node))
        match node, str(node.tag).removeprefix(_TAG):
            case MappingNode(), "map":
                return self._read_mapping(node, place, depth)
            case SequenceNode(), "seq":
                return [self._read(item, (*place, index), depth + 1) for index, item in enumerate(node.value)]
            case ScalarNode(), "str" | "timestamp" | "value" | "merge":
                return self._read_text(node, place)
            case ScalarNode(value=""), "null" if len(place) > 1:
                # An empty value is usually an editing mistake, and as null it would remove a proxy or every approval.
                self.faults.append(ErrorDetail(place, "This has no value. Give one, remove the key, or write `null`."))
                return None
            case ScalarNode(), "null" | "bool" | "int" | "float" as tag:
                try:
                    value = self._yaml.constructor.construct_object(node)
                except (ValueError, LookupError):
                    raise self._error_at(node, "Cannot read this value. Put text in quotes.") from None
                return _with_source_text(value, node.value) if tag in ("int", "float") else value
        raise self._error_at(node, "A policy file takes no YAML tags. Put text that begins with ! in quotes.")

    def _check_limits(self, node: Node, depth: int) -> None:
        """Enforce the size limits. An alias counts each time it is used, since a few lines can expand to gigabytes."""
        self._values += 1
        self._characters += len(node.value) if isinstance(node, ScalarNode) else 0
        if depth > _MAX_DEPTH:
            raise self._error_at(node, f"The file is nested past the limit of {_MAX_DEPTH} levels.")
        if self._values > _MAX_VALUES or self._characters > MAX_FILE_BYTES:
            limit = f"{_MAX_VALUES} values or {MAX_FILE_BYTES // MB} MB"
            raise self._error_at(node, f"With its aliases written out, the file is past the limit of {limit}.")

    def _read_mapping(self, node: Node, place: FieldPath, depth: int) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        merged: list[Node] = []
        for key, value in node.value:
            self._check_limits(key, depth)
            if not isinstance(key, ScalarNode):
                raise self._error_at(key, "A key must be plain text.")
            key_place = (*place, key.value)
            if str(key.tag) == f"{_TAG}merge":
                merged += value.value if isinstance(value, SequenceNode) else [value]
            elif key.value in mapping:
                first_line = self._positions[key_place][0]
                message = str(ErrorDetail(key_place, f"This key is given twice: first on line {first_line}."))
                raise self._error_at(key, message)
            else:
                self._positions.setdefault(key_place, _get_start(key))
                mapping[key.value] = self._read(value, key_place, depth + 1)
        for other in merged:
            if not isinstance(other, MappingNode):
                raise self._error_at(other, "`<<` takes a mapping, or a list of them.")
            for name, item in self._read_mapping(other, place, depth + 1).items():
                mapping.setdefault(name, item)
        return mapping

    def _read_text(self, node: ScalarNode, place: FieldPath) -> Any:
        if not node.style and re.search("(^|^-|:)\xa0", node.value):
            raise self._error_at(node, "This has a no-break space, where YAML needs an ordinary one.")
        try:
            text = variables.substitute(node.value, place, self._environment)
        except ValueError as error:
            self.faults.append(ErrorDetail(place, str(error)))
            return node.value
        # Convert quoted numbers too, since a variable inside `{...}` needs quotes. Text fields get the original text.
        if text != node.value and _NUMBER.fullmatch(text) and not variables.is_in_job(place):
            return _with_source_text(float(text) if "." in text else int(text), text)
        return text


def _get_start(node: Node) -> tuple[int, int]:
    return node.start_mark.line + 1, node.start_mark.column + 1


def _get_end(text: str) -> tuple[int, int]:
    return text.count("\n") + 1, len(text.rpartition("\n")[2]) + 1


def _describe_syntax_error(error: MarkedYAMLError, text: str) -> str:
    index = (error.problem_mark or error.context_mark).index
    hint = ""
    if text[index : index + 1] == "\t":
        hint = " Indent with spaces, not tabs."
    elif text[index - 1 : index + 1] == "${" or "alias" in f"{error.problem}{error.context}":
        hint = " Put text with `*` or `${` in quotes."
    return f"This is not valid YAML: {', '.join(filter(None, [error.context, error.problem]))}.{hint}"
