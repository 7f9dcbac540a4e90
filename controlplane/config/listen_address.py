"""Parse and bind a HOST:PORT address, as given to --bind, --port and --probe."""

import errno
import os
import socket
from typing import NamedTuple

from apps.core.errors import Conflict, Invalid


class ListenAddress(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, option: str) -> "ListenAddress":
        host, _, port = text.rpartition(":")
        if not host:
            raise Invalid(f"{text!r} is not HOST:PORT, such as 127.0.0.1:8000 or [::1]:8000.", option)
        if not (port.isdecimal() and len(port) <= 5 and 0 < int(port) < 65536):
            raise Invalid(f"{port!r} is not a port from 1 to 65535.", option)
        return cls(host.removeprefix("[").removesuffix("]"), int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def listen(self, option: str) -> socket.socket:
        try:
            return socket.create_server(self, family=socket.AF_INET6 if ":" in self.host else socket.AF_INET)
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise Conflict(f"Port {self.port} is in use. Choose another with {option}.") from error
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such address"
            raise Invalid(f"Cannot listen on {self}: {cause}.") from error
