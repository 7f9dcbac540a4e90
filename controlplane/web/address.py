"""How a command on the same data folder finds a running web."""

import contextlib
import json
import os
import socket
from collections.abc import Iterator
from typing import NamedTuple

from django.conf import settings

from apps.core.system import files
from apps.core.system.processes import ProcessRef
from controlplane.config.data_folder import DataFolder
from controlplane.config.listen_address import ListenAddress

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "::1"}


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
