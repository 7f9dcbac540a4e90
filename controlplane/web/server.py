"""The uvicorn server, and how a command runs its own if no web is running."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator

import uvicorn
from django.db import connection

from apps.core.errors import Unavailable
from apps.jobs.waiters import job_waiters
from controlplane.web import thread_pools
from controlplane.web.address import WebAddress
from controlplane.web.protocol import HttpProtocol

_GRACE_S = 5
_REFUSE_AFTER_S = 3
"""When a stopping server sends 503 to requests that wait for a thread. After the grace, uvicorn would send 500."""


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
