"""Runs a job's scripts and `extract` steps in the page, and returns their values as strict JSON."""

import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Protocol

from apps.browser.cdp.frame import Frame
from apps.browser.cdp.javascript import RemoteObject, call_function
from apps.browser.failures import BrowserError, job_failed, limit_exceeded
from apps.browser.outcome_builder import OutcomeBuilder
from apps.jobspec.steps import Evaluate, Extract

# A value is measured in the page, so that one too large never reaches the worker.
_PACK = """(value, room, depth) => {
  const path = [];
  let size = 0, problem;
  const refuse = name => { problem = name; throw new RangeError(name); };
  function plain(key, converted) {
    while (path.length && path.at(-1).shown !== this) path.pop();
    const original = Array.isArray(this[key]) ? this[key] : converted;
    size += (Array.isArray(this) ? 0 : key.length) + (typeof original === "string" ? original.length : 1);
    if (size + (Array.isArray(original) ? original.length : 0) > room) refuse("size");
    if (original === undefined) return null;
    if (typeof original === "bigint") return String(original);
    if (typeof original !== "object" || original === null) return original;
    if (original instanceof Node || original instanceof Window) refuse("node");
    if (path.some(outer => outer.original === original)) refuse("cycle");
    if (path.length >= depth) refuse("depth");
    const shown = original instanceof Map ? Object.fromEntries(original)
      : original instanceof Error ? {name: original.name, message: original.message}
      : original instanceof RegExp ? String(original)
      : !Array.isArray(original) && original[Symbol.iterator] ? [...original] : original;
    path.push({original, shown});
    return shown;
  }
  try {
    const text = JSON.stringify(value, plain) ?? "null";
    return text.length > room ? {problem: "size"} : {text};
  } catch (error) {
    if (problem) return {problem};
    throw error;
  }
}"""
# A script is read as an expression, as statements, or as either with `await` or `return`, whichever parses first.
# The page's content security policy lets `eval` pass only until the first `await`.
# A function is called if it is all that the source has, and not if the source only assigns or names it.
_RUN = r"""(script, arg) => {
  const parses = source => {
    try { (0, eval)(`throw 0; ${source}`); } catch (thrown) { return thrown === 0; }
  };
  const bare = script.trimEnd().endsWith(";") ? script.trimEnd().slice(0, -1) : script;
  const readings = [`(${bare}\n)`, script, `async arg => (${bare}\n)`, `async arg => {${script}\n}`];
  const source = readings.find(parses) ?? script, value = (0, eval)(source);
  if (typeof value !== "function") return value;
  const around = source.replace(Function.prototype.toString.call(value), "");
  return around.replace(/\/\*[^]*?\*\/|\/\/.*|[\s();]/g, "") ? value : value(arg);
}"""
_EVALUATE = f"""async ([script, arg, keep, room, depth]) => {{
  const value = await ({_RUN})(script, JSON.parse(arg.text));
  return keep && ({_PACK})(value, room, depth);
}}"""
_CALL_THIS = "function (argument) { return this(argument); }"
_STALE_OBJECT_ERRORS = ("Cannot find context with specified id", "Could not find object with given id")
"""The object's document has been replaced, so the call has not begun."""
_IS_TRUTHY = f"async script => !!await ({_RUN})(script)"
_READ = """(element, property, attribute) => {
  if (attribute) return element.getAttribute(attribute);
  if (property === "html") return element.innerHTML;
  return property === "value" ? element.value : (element.innerText ?? element.textContent).trim();
}"""
_EXTRACT = f"""(found, [property, attribute, all, room]) => {{
  if (!all && !found.length) return null;
  const read = element => ({_READ})(element, property, attribute);
  return ({_PACK})(all ? found.map(read) : read(found[0]), room, 2);
}}"""


class ScriptableFrame(Protocol):
    """What Loadline's frames and Playwright's have in common."""

    @property
    def url(self) -> str: ...

    async def evaluate(self, function: str, argument: Any = None, /) -> Any: ...


async def evaluate(frame: ScriptableFrame, step: Evaluate, arg: object, builder: OutcomeBuilder) -> None:
    """`arg` is, or refers to, an object whose `text` is the step's argument as JSON."""
    await _run_step(partial(frame.evaluate, _EVALUATE), step, arg, builder)


class ScriptRunner:
    """Runs `evaluate` steps over CDP. It compiles the code around their scripts once for each document."""

    def __init__(self) -> None:
        self._functions: dict[Frame, RemoteObject] = {}

    async def evaluate(self, frame: Frame, step: Evaluate, arg_json: str, builder: OutcomeBuilder) -> None:
        await _run_step(partial(self._call, frame), step, {"text": arg_json}, builder)

    async def _call(self, frame: Frame, argument: list[Any]) -> Any:
        while True:
            if not (function := self._functions.get(frame)):
                function = self._functions[frame] = await frame.evaluate_handle(f"() => {_EVALUATE}")
            target = {"objectId": function.id, "userGesture": True}
            try:
                return (await call_function(frame.session, target, _CALL_THIS, [argument], by_value=True)).get("value")
            except BrowserError as error:
                if not (error.refused_method and error.message in _STALE_OBJECT_ERRORS):
                    raise
            del self._functions[frame]


async def _run_step(
    call: Callable[[list[Any]], Awaitable[Any]], step: Evaluate, arg: object, builder: OutcomeBuilder
) -> None:
    packed = await call([step.script, arg, bool(step.as_), builder.result_bytes_left, builder.limits.json_depth])
    if step.as_:
        builder.add_value(step.as_, _unpack(packed, builder))


async def is_truthy(frame: ScriptableFrame, script: str) -> bool:
    return bool(await frame.evaluate(_IS_TRUTHY, script))


async def extract(evaluate_all: Callable[[str, Any], Awaitable[Any]], step: Extract, builder: OutcomeBuilder) -> bool:
    """`evaluate_all` calls a function with the step's elements. Return false if the step needs one and has none."""
    if packed := await evaluate_all(_EXTRACT, [step.property, step.attribute, step.all, builder.result_bytes_left]):
        builder.add_value(step.as_, _unpack(packed, builder))
    return bool(packed)


def _unpack(packed: dict[str, str], builder: OutcomeBuilder) -> Any:
    match packed.get("problem"):
        case "size":
            builder.check_result_size(builder.result_bytes_left + 1)
        case "depth":
            raise limit_exceeded("json_depth", builder.limits.json_depth, "The value is nested too deeply")
        case "cycle":
            raise job_failed("result_invalid", "The value refers to itself, which JSON cannot express.")
        case "node":
            raise job_failed("result_invalid", "The value holds an element or a window. Return its text or properties.")
    try:
        value = json.loads(packed["text"])
        json.dumps(value, allow_nan=False)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise job_failed("result_invalid", "The page's own JSON.stringify did not give JSON.") from None
    return value
