"""Runs our JavaScript in an isolated world, where the page's scripts cannot have redefined anything."""

from typing import Any

from playwright.async_api import CDPSession
from playwright.async_api import Error as PlaywrightError


class IsolatedWorld:
    def __init__(self, session: CDPSession) -> None:
        self._session = session
        self._id: int | None = None

    def forget(self) -> None:
        """Forget the world's id. A world ends with its document, and another process may reuse the id."""
        self._id = None

    async def call(self, frame_id: str, function: str, *arguments: Any) -> Any:
        try:
            return await self._call(frame_id, function, arguments)
        except PlaywrightError as error:
            # A javascript: link replaces the document without any navigation.
            if "Cannot find context" not in error.message:
                raise
        self.forget()
        return await self._call(frame_id, function, arguments)

    async def _call(self, frame_id: str, function: str, arguments: tuple[Any, ...]) -> Any:
        if self._id is None:
            created = await self._session.send("Page.createIsolatedWorld", {"frameId": frame_id})
            self._id = created["executionContextId"]
        call = {"functionDeclaration": function, "arguments": [{"value": argument} for argument in arguments]}
        options = {"executionContextId": self._id, "awaitPromise": True, "returnByValue": True}
        response = await self._session.send("Runtime.callFunctionOn", call | options)
        if "exceptionDetails" in response:
            raise PlaywrightError(response["result"].get("description", "The page could not be read."))
        return response["result"].get("value")
