"""Web as a server, and how commands on the same data folder find it."""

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
from apps.core.system.processes import ProcessRef
from apps.jobs.waiters import job_waiters
from controlplane import files
from controlplane.config.data_folder import DataFolder
from controlplane.config.listen_address import ListenAddress
from controlplane.web import thread_pools
from controlplane.web.protocol import HttpProtocol

_GRACE_S = 5
_REFUSE_AFTER_S = 3
"""Thousands of requests cannot all get a thread within the grace, after which uvicorn would answer them with 500."""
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
            proxy_headers=False,  # forwarding.py reads them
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
    """One that it answers to. Its address may not be among LOADLINE_ALLOWED_HOSTS."""

    @classmethod
    def on(cls, listener: socket.socket) -> "WebAddress":
        host, port = listener.getsockname()[:2]
        name = next(iter(settings.ALLOWED_HOSTS), "*").removeprefix(".").replace("*", "localhost")
        return cls(f"http://{ListenAddress(_LOOPBACK_OF.get(host, host), port)}", name)


@contextlib.contextmanager
def advertise(folder: DataFolder, listener: socket.socket) -> Iterator[None]:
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
            # The port of a web that was killed may be a stranger's by now, who must not get a token.
            if ProcessRef(*process).find():
                return WebAddress(*web)
    return None


@contextlib.contextmanager
def run_in_process() -> Iterator[WebAddress]:
    """A web inside this process, on loopback, for a machine that has the database but runs none."""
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
