"""The uvicorn server, and how a command on the same data folder finds a running web or starts its own."""

import asyncio
import contextlib
import json
import os
import socket
import threading
from collections.abc import Iterator
from typing import NamedTuple

import uvicorn
from django.conf import settings
from django.db import connection

from apps.core.errors import Unavailable
from apps.core.system import files
from apps.core.system.processes import ProcessRef
from apps.jobs.waiters import job_waiters
from controlplane.config.data_folder import DataFolder
from controlplane.config.listen_address import ListenAddress
from controlplane.web import thread_pools
from controlplane.web.protocol import HttpProtocol

_GRACE_S = 5
_REFUSE_AFTER_S = 3
"""When a stopping server sends 503 to requests that wait for a thread. After the grace, uvicorn would send 500."""
_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Server(uvicorn.Server):
    def __init__(self) -> None:
        config = uvicorn.Config(
            "controlplane.asgi:application",
            http=HttpProtocol,
            backlog=8192,  # connections that have yet to be accepted; the kernel may allow fewer
            lifespan="on",
            access_log=False,
            log_config=None,
            server_header=False,
            proxy_headers=False,  # PublicUrlMiddleware reads them
            timeout_graceful_shutdown=_GRACE_S,
            # Longer than clients and load balancers keep an idle connection, so that they close it and never race us.
            timeout_keep_alive=75,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        job_waiters.close()
        asyncio.get_running_loop().call_later(_REFUSE_AFTER_S, thread_pools.refuse_queued)
        await super().shutdown(sockets)


class WebAddress(NamedTuple):
    url: str
    name: str
    """A Host header that web accepts. Its IP address may not be in LOADLINE_ALLOWED_HOSTS."""

    @classmethod
    def on(cls, listener: socket.socket) -> "WebAddress":
        host, port = listener.getsockname()[:2]
        name = next(iter(settings.ALLOWED_HOSTS), "*").removeprefix(".").replace("*", "localhost")
        return cls(f"http://{ListenAddress(_LOOPBACK_OF.get(host, host), port)}", name)


@contextlib.contextmanager
def advertise(folder: DataFolder, listener: socket.socket) -> Iterator[None]:
    """Keep a file in the data folder that tells commands this web's address."""
    host, port = listener.getsockname()[:2]
    record = folder.run / f"web-{host}-{port}.json"
    files.write_private(record, json.dumps([ProcessRef.of(os.getpid()), WebAddress.on(listener)]).encode())
    try:
        yield
    finally:
        record.unlink(missing_ok=True)


def find_running(folder: DataFolder) -> WebAddress | None:
    for record in sorted(folder.run.glob("web-*.json")):
        with contextlib.suppress(FileNotFoundError):
            process, web = json.loads(record.read_bytes())
            # If that web was killed, another program may have its port now, and must not be sent a token.
            if ProcessRef(*process).find():
                return WebAddress(*web)
    return None


@contextlib.contextmanager
def run_in_process() -> Iterator[WebAddress]:
    """Run web in a thread of this process, on loopback, for a machine that has database access but runs no web."""
    connection.close()  # web turns on the pool
    server = Server()
    server.config.load()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        web = WebAddress.on(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            while not server.started:
                thread.join(0.02)
                if not thread.is_alive():
                    raise Unavailable("Web could not start.")
            yield web
        finally:
            server.should_exit = True
            thread.join(2 * _GRACE_S)
