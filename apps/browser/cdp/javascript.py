"""Calls JavaScript functions in a page, and refers to the objects that they return."""

from typing import Any

from apps.browser.cdp.connection import CdpSession, Command, Params
from apps.browser.failures import BrowserError

PING: Command = ("Runtime.evaluate", {"expression": "0"})
"""Its response comes from the thread that runs the target's scripts, after the events that this has sent so far."""


class RemoteObject:
    """A JavaScript object in a page. Each function that is evaluated on it gets it as its first argument."""

    def __init__(self, session: CdpSession, object_id: str) -> None:
        self.session = session
        self.id = object_id

    async def evaluate(self, function: str, *arguments: Any) -> Any:
        return (await self.call(function, [self, *arguments], by_value=True)).get("value")

    async def evaluate_handle(self, function: str, *arguments: Any) -> "RemoteObject":
        return RemoteObject(self.session, (await self.call(function, [self, *arguments], by_value=False))["objectId"])

    async def call(self, function: str, arguments: list[Any], by_value: bool) -> Params:
        return await call_function(self.session, {"objectId": self.id}, function, arguments, by_value)

    def dispose(self) -> None:
        self.session.post("Runtime.releaseObject", {"objectId": self.id})


async def call_function(
    session: CdpSession, world: Params, function: str, arguments: list[Any], by_value: bool
) -> Params:
    """Call a function and await its result. `world` names an execution context, or an object in one."""
    values = [{"objectId": value.id} if isinstance(value, RemoteObject) else {"value": value} for value in arguments]
    call = {"functionDeclaration": function, "arguments": values, "awaitPromise": True, "returnByValue": by_value}
    return get_result(await session.send("Runtime.callFunctionOn", call | world))


def get_result(response: Params) -> Params:
    """Return the result of an evaluation, or raise the exception that the script threw."""
    if details := response.get("exceptionDetails"):
        raise BrowserError(describe_exception(details).partition("\n    at ")[0].removeprefix("Error: "))
    result: Params = response["result"]
    return result


def describe_exception(details: Params) -> str:
    """Return an exception's name, message and stack, or the value that was thrown."""
    exception = details.get("exception", {})
    return str(exception.get("description", exception.get("value", details["text"])))
