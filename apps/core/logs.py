"""Format log lines as JSON or text, with context fields, and without text from pages, users or secrets."""

import json
import logging
import re
import traceback
from contextvars import ContextVar
from datetime import UTC, datetime

_process_fields: dict[str, object] = {}
_task_fields: ContextVar[dict[str, object]] = ContextVar("ids")
_TRUNCATED_LOGGERS = ("asyncio", "django-q")
"""Loggers whose messages go on to quote an exception's message or a task's result."""
_SAFE_EXCEPTIONS = ("LaunchFailed", "StorageUnavailable", "OperationalError", "ReadOnlyServer")
"""Exceptions whose messages may be logged: they describe a browser launch, the storage or the database, not a job."""
_FRAME = re.compile(r'^[ |]+(File "[\w/.-]+\.py", line \d+, in [\w<>]+)$', re.MULTILINE)


def set_process_fields(**ids: object) -> None:
    """Add fields to every later log line of this process."""
    _process_fields.update(ids)


def set_task_fields(**ids: object) -> None:
    """Add fields to every later log line of this asyncio task, and of the tasks that it starts."""
    _task_fields.set(ids)


def _describe_exception(error: BaseException) -> str:
    reason = f": {error.strerror}" if isinstance(error, OSError) and error.strerror else ""
    return f"{type(error).__module__}.{type(error).__qualname__}{reason}"


def _redact_exception(value: object) -> object:
    is_unsafe = type(value).__name__ not in _SAFE_EXCEPTIONS
    return _describe_exception(value) if isinstance(value, BaseException) and is_unsafe else value


def format_traceback(error: BaseException | None) -> list[str]:
    """Return the types and stack frames of an exception chain, without messages, which may quote a page or a URL."""
    lines: list[str] = []
    seen = set()
    while error and id(error) not in seen:
        seen.add(id(error))
        frames = reversed(traceback.extract_tb(error.__traceback__))
        lines += [_describe_exception(error), *(f"{frame.filename}:{frame.lineno} in {frame.name}" for frame in frames)]
        inner = error.exceptions[0] if isinstance(error, BaseExceptionGroup) else None
        error = inner or error.__cause__ or error.__context__
    return lines


class RedactingFormatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        message = str(_redact_exception(record.msg))
        if record.args:
            message %= tuple(map(_redact_exception, record.args)) if isinstance(record.args, tuple) else record.args
        if record.name in _TRUNCATED_LOGGERS:
            message = _truncate_message(message)
        ids = _process_fields | _task_fields.get({})
        stack = format_traceback(record.exc_info[1] if record.exc_info else None)
        at = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        if self._as_json:
            line = {"at": at, "level": record.levelname.lower(), "logger": record.name, "message": message, **ids}
            return json.dumps(line | ({"traceback": stack} if stack else {}), default=str)
        context = "".join(f" {name}={value}" for name, value in ids.items())
        return "\n    ".join([f"{at} {record.levelname} {record.name}{context}: {message}", *stack])


def _truncate_message(message: str) -> str:
    """Return the first words of a message, and the last frames of any traceback that django-q2 has put into it."""
    return " ".join([re.split(r" - |[(<\n]", message, maxsplit=1)[0].strip(), *_FRAME.findall(message)[-5:]])
