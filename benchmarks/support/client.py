"""An HTTP client that uses little CPU: one thread, keep-alive connections and plain h11."""

import asyncio
import json
from typing import Any, NamedTuple, Self

import h11

from tests.support.system import System

_TIMEOUT_S = 180
_SIGNATURES = {"screenshot": b"\x89PNG", "pdf": b"%PDF"}


class Response(NamedTuple):
    status: int
    body: bytes
    headers: dict[bytes, bytes]
    """By name, in lower case."""


def _has_output(response: Response, output: str) -> bool:
    return response.status == 200 and response.body.startswith(_SIGNATURES[output])


class Client:
    def __init__(self, system: System) -> None:
        self._port = system.port
        self._headers = {"Host": "127.0.0.1", "Authorization": system.api.headers["Authorization"]}
        self._idle: list[tuple[asyncio.StreamReader, asyncio.StreamWriter, h11.Connection]] = []

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for _reader, writer, _http in self._idle:
            writer.close()

    async def post(self, path: str, job: dict[str, Any], **headers: str) -> Response:
        body = json.dumps(job).encode()
        headers |= {"Content-Type": "application/json", "Content-Length": str(len(body))}
        return await self._request("POST", path, headers, body)

    async def screenshot(self, url: str, workload_class: str = "default") -> bool:
        return bool(await self.capture("screenshot", url, workload_class))

    async def capture(self, output: str, url: str, workload_class: str) -> bytes | None:
        """Return the PNG of a `screenshot` or the file of a `pdf`, or None if the job failed."""
        response = await self.post(output, {"url": url, "class": workload_class})
        return response.body if _has_output(response, output) else None

    async def result_with_screenshot(self, job: dict[str, Any]) -> dict[str, Any] | None:
        """Run a job and download its screenshot. Return the job's `result`, or None if either failed."""
        response = await self.post("jobs", job, Prefer=f"wait={_TIMEOUT_S}")
        if response.status != 200 or (finished := json.loads(response.body))["state"] != "succeeded":
            return None
        path = f"jobs/{finished['id']}/artifacts/{finished['artifacts'][0]['name']}"
        return finished["result"] if _has_output(await self._request("GET", path, {}), "screenshot") else None

    async def _request(self, method: str, path: str, headers: dict[str, str], body: bytes = b"") -> Response:
        request = h11.Request(method=method, target=f"/api/v1/{path}", headers=list((headers | self._headers).items()))
        async with asyncio.timeout(_TIMEOUT_S):
            reader, writer, http = await self._connection()
            writer.write(b"".join(http.send(part) for part in (request, h11.Data(body), h11.EndOfMessage())))
            status, response_headers, parts = 0, {}, []
            while not isinstance(event := http.next_event(), h11.EndOfMessage):
                if event is h11.NEED_DATA:
                    http.receive_data(await reader.read(1 << 18))
                elif isinstance(event, h11.Response):
                    status, response_headers = event.status_code, dict(event.headers)
                else:
                    parts.append(event.data)
        if http.their_state is h11.DONE:
            http.start_next_cycle()
            self._idle.append((reader, writer, http))
        else:
            writer.close()
        return Response(status, b"".join(parts), response_headers)

    async def _connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter, h11.Connection]:
        while self._idle:
            reader, writer, http = self._idle.pop()
            if not reader.at_eof():
                return reader, writer, http
            writer.close()
        return *await asyncio.open_connection("127.0.0.1", self._port), h11.Connection(h11.CLIENT)
