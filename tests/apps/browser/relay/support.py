"""A CDP client that talks to the relay over a plain WebSocket."""

import asyncio
import contextlib
import itertools
import json

from websockets.exceptions import ConnectionClosed

WAIT_S = 30


class RawClient:
    def __init__(self, websocket, relay_client):
        self.websocket = websocket
        self.relay_client = relay_client
        self.context = relay_client.context
        self.target_id = self.context.pages[0].id
        self.page = None
        """The id of its session with the context's first page."""
        self.received = []
        self._ids = itertools.count(1)

    async def wait_for(self, matches):
        """Return the first message that matches, reading more until one does."""
        found = next(filter(matches, self.received), None)
        async with asyncio.timeout(WAIT_S):
            while found is None:
                self.received.append(message := json.loads(await self.websocket.recv()))
                found = message if matches(message) else None
        return found

    async def event(self, method):
        return (await self.wait_for(lambda message: message.get("method") == method))["params"]

    async def post(self, method, session=None, /, **params):
        command = {"id": next(self._ids), "method": method, "params": params}
        await self.websocket.send(json.dumps(command | ({"sessionId": session} if session else {})))
        return command["id"]

    async def response(self, command_id):
        return await self.wait_for(lambda message: message.get("id") == command_id)

    async def call(self, method, session=None, /, **params):
        response = await self.response(await self.post(method, session, **params))
        assert "result" in response, response
        return response["result"]

    async def refusal(self, method, session=None, /, **params):
        response = await self.response(await self.post(method, session, **params))
        assert "error" in response, (method, response)
        return response["error"]["message"]

    async def evaluate(self, expression):
        options = {"returnByValue": True, "awaitPromise": True, "userGesture": True}
        return (await self.call("Runtime.evaluate", self.page, expression=expression, **options))["result"].get("value")

    async def goto(self, url):
        await self.call("Page.enable", self.page)
        self.received.clear()
        await self.call("Page.navigate", self.page, url=url)
        await self.event("Page.loadEventFired")

    async def open_each_kind_of_session(self):
        """Return the connection's own session, a second session with the browser, and the one with the page."""
        return None, (await self.call("Target.attachToBrowserTarget"))["sessionId"], self.page

    async def is_disconnected(self):
        """Return true once the relay has closed the connection."""
        with contextlib.suppress(ConnectionClosed):
            await self.wait_for(lambda _: False)
        return await asyncio.wait_for(self.relay_client.closed.wait(), WAIT_S)
