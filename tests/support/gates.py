"""A gate to test, and a bare SOCKS5 client for it."""

import asyncio
import contextlib
import socket
import time

import h11

from apps.core.local_lease import LocalLease
from apps.egress.gate import Gate
from apps.egress.route_rules import RouteRules


class Names:
    """A fake DNS resolver. For each name it has one list of addresses for each lookup in turn."""

    def __init__(self, answers=None):
        self.answers = answers or {}
        self.asked = []

    async def __call__(self, name):
        self.asked.append(name)
        answers = self.answers.get(name, [None])
        if answer := answers[min(self.asked.count(name), len(answers)) - 1]:
            return answer
        raise socket.gaierror(socket.EAI_NONAME, "unknown")


class Refused(Exception):
    pass


@contextlib.asynccontextmanager
async def gate_for(*allow_private, resolve=None, lease=None, listed_only=False, **rules):
    lease = lease or LocalLease(time.monotonic() + 600)
    gate = Gate(RouteRules(allow_private=allow_private, **rules), resolve or Names(), listed_only=listed_only)
    gate.admit(lease)
    try:
        yield gate
    finally:
        await gate.close()


def port_of(gate):
    return int(gate.proxy_url.rpartition(":")[2])


def socks_request(address, command=1):
    host, _, port = address.rpartition(":")
    name = host.strip("[]").encode()
    return bytes([5, 1, 0, 5, command, 0, 3, len(name)]) + name + int(port).to_bytes(2)


@contextlib.asynccontextmanager
async def tunnel(gate, address, command=1):
    reader, writer = await asyncio.open_connection("127.0.0.1", port_of(gate))
    try:
        writer.write(socks_request(address, command))
        if reply := (await reader.readexactly(12))[3]:
            raise Refused(reply)
        yield reader, writer
    finally:
        writer.transport.abort()


async def exchange(streams, address, path="/", body=b""):
    """Makes one HTTP request, and returns the status and the body."""
    reader, writer = streams
    http = h11.Connection(h11.CLIENT)
    headers = {"Host": address, "Content-Length": str(len(body))}
    request = h11.Request(method="POST" if body else "GET", target=path, headers=list(headers.items()))
    writer.write(http.send(request) + http.send(h11.Data(body)) + http.send(h11.EndOfMessage()))
    status, content = None, bytearray()
    while not isinstance(event := http.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            http.receive_data(await reader.read(1 << 20))
        elif isinstance(event, h11.Response):
            status = event.status_code
        else:
            content += event.data
    return status, bytes(content)


async def fetch(gate, address, path="/", body=b""):
    async with tunnel(gate, address) as streams:
        return await exchange(streams, address, path, body)


CUT = (ConnectionError, asyncio.IncompleteReadError, h11.RemoteProtocolError)


async def failure_of(gate, address, path="/"):
    """Makes a request that must get no answer, and returns the gate's reason."""
    with contextlib.suppress(Refused, *CUT):
        raise AssertionError(f"answered: {await fetch(gate, address, path)}")
    return gate.get_failure(f"http://{address}{path}")


async def rest_of(reader):
    """Whatever arrives until the connection ends, by a reset or otherwise."""
    data = bytearray()
    with contextlib.suppress(ConnectionError):
        while more := await reader.read(1 << 20):
            data += more
    return bytes(data)


@contextlib.asynccontextmanager
async def tcp_server(serve):
    """Gives the address of a server that runs `serve(reader, writer)` for each connection, and then hangs up."""

    async def serve_and_close(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(*CUT):
            await serve(reader, writer)

    with contextlib.closing(await asyncio.start_server(serve_and_close, "127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


@contextlib.contextmanager
def closed_port():
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        port = bound.getsockname()[1]
        # Held by a connection of its own: macOS ignores connections to a port that is merely bound.
        with socket.create_server(("127.0.0.1", 0)) as other:
            bound.connect(other.getsockname())
            yield f"127.0.0.1:{port}"
