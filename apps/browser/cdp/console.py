"""Limits how much pages and workers can log, and reads what they log."""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from apps.browser.cdp.connection import Command, Params
from apps.browser.cdp.events import EventEmitter
from apps.browser.cdp.javascript import describe_exception
from apps.browser.cdp.target import Target

MAX_TEXT_CHARACTERS = 20_000

_WRAPPER = "quietConsole"
# The browser keeps all that a page logs, even with no listener.
_LIMIT_CONSOLE = f"""(errors, others) => {{
  const short = value => typeof value === "string" ? value.slice(0, {MAX_TEXT_CHARACTERS}) : value;
  for (const [name, native] of Object.entries(console)) {{
    if (typeof native !== "function" || name === "createTask") continue;
    console[name] = name === "context" ? () => console : function {_WRAPPER}(...values) {{
      if (name === "assert" && values[0]) return;
      if ((name === "error" ? errors-- : others--) > 0) native(...values.slice(0, 10).map(short));
    }};
  }}
  let room = 5e6;
  for (const type of ["error", "unhandledrejection"]) globalThis.addEventListener?.(type, event => {{
    if (room < 0) event.preventDefault();
    room -= 1000 + ((event.message ?? event.reason?.message ?? event.reason)?.length || 0);
  }});
}}"""


class ConsoleMessage(NamedTuple):
    level: str
    """`log`, `warning`, `error` and so on, or `uncaught` for an exception."""
    text: str
    url: str = ""
    line: int = 0


def build_limit_script(errors: int, others: int) -> str:
    """Return a script after which a document or a worker can log only that many messages."""
    return f"({_LIMIT_CONSOLE})({errors}, {others})"


def get_callers(event: Params) -> list[Params]:
    """Return the stack of a `Runtime.consoleAPICalled` event, without our wrapper around the console's method."""
    calls: list[Params] = event.get("stackTrace", {}).get("callFrames", [])
    return list(itertools.dropwhile(lambda call: call["functionName"] == _WRAPPER, calls))


def iter_enable_commands(target: Target) -> Iterator[Command]:
    yield "Runtime.enable", {}
    if target.has_documents:
        yield "Log.enable", {}


def listen(context: EventEmitter, on_message: Callable[[ConsoleMessage], None]) -> None:
    """Report the messages of a context whose targets have been sent `iter_enable_commands`."""

    def on_called(_: Target, event: Params) -> None:
        caller: Params = next(iter(get_callers(event)), {"url": "", "lineNumber": 0})
        text = " ".join(map(_format_value, event["args"]))
        on_message(ConsoleMessage(event["type"], text, caller["url"], caller["lineNumber"] + 1))

    def on_thrown(_: Target, event: Params) -> None:
        on_message(ConsoleMessage("uncaught", describe_exception(event["exceptionDetails"])))

    def on_logged(_: Target, event: Params) -> None:
        entry = event["entry"]
        if entry["source"] != "worker":  # a copy of what the worker's own session reports
            line = entry.get("lineNumber", 0) + 1
            on_message(ConsoleMessage(entry["level"], entry["text"], entry.get("url", ""), line))

    context.on("Runtime.consoleAPICalled", on_called)
    context.on("Runtime.exceptionThrown", on_thrown)
    context.on("Log.entryAdded", on_logged)


def _format_value(value: Params) -> str:
    if "value" in value:
        primitive = value["value"]
        return {"None": "null", "True": "true", "False": "false"}.get(repr(primitive), str(primitive))
    properties = value.get("preview", {}).get("properties")
    if properties is not None and value.get("subtype") == "array":
        return f"[{', '.join(item.get('value', '') for item in properties)}]"
    if properties is not None and value.get("description") == "Object":
        pairs = (f"{item['name']}: {item.get('value', '')}" for item in properties)
        return f"{{{', '.join(pairs)}}}"
    return str(value.get("description", value["type"]))
