"""Small proxies on loopback, for a route to go through. They connect to loopback only, and look no name up."""

import contextlib
import http.client
import ipaddress
import select
import socket
import socketserver
import ssl
import sys
import threading
from base64 import b64encode
from urllib.parse import quote, urlsplit

from tests.support.servers.tls import server_context

PASSWORD = "p@ss:/#%25 x"


class _Proxy(socketserver.ThreadingTCPServer):
    """`asked` holds each (command, target). `names` are those that only the proxy can resolve, all to 127.0.0.1."""

    daemon_threads = True
    request_queue_size = 128

    def __init__(self, handler, login, names):
        super().__init__(("127.0.0.1", 0), handler)
        self.login = login
        self.names = {"localhost", *names}
        self.asked = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc):
        self.shutdown()
        self.server_close()

    def url(self, password=None):
        login = f"{self.login[0]}:{quote(password or self.login[1], safe='')}@" if self.login else ""
        return f"{self.scheme}://{login}127.0.0.1:{self.server_address[1]}"

    def reach(self, host, port):
        """Raises ValueError for a name that it does not know."""
        address = ipaddress.ip_address("127.0.0.1" if host in self.names else host)
        assert address.is_loopback, f"a test asked for {address}"
        return socket.create_connection((str(address), port))

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError | ssl.SSLError):
            super().handle_error(request, client_address)


def _splice(one, other):
    with other:
        while True:
            for source in select.select([one, other], [], [])[0]:
                if not (data := source.recv(65536)):
                    return
                (other if source is one else one).sendall(data)


class _HttpHandler(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        self.server.connections += 1
        while (line := self.rfile.readline()) and self.serve(*line.decode().split()[:2]):
            pass

    def serve(self, method, target):
        self.headers = http.client.parse_headers(self.rfile)
        self.server.asked.append((method, target))
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        ports = self.server.connect_ports
        if method == "CONNECT" and ports is not None and url.port not in ports:
            return self.refuse(403, "ERR_ACCESS_DENIED 0")
        if self.server.login:
            expected = "Basic " + b64encode(":".join(self.server.login).encode()).decode()
            if self.headers["Proxy-Authorization"] != expected:
                return self.refuse(407, "ERR_CACHE_ACCESS_DENIED 0")
        if url.path in self.server.forbidden_paths:
            return self.refuse(403, "ERR_ACCESS_DENIED 0")
        try:
            site = self.server.reach(url.hostname, url.port)
        except ValueError:
            return self.refuse(503, "ERR_DNS_FAIL 0")
        except OSError:
            return self.refuse(503, "ERR_CONNECT_FAIL 111")
        if method == "CONNECT":
            self.request.sendall(b"HTTP/1.1 200 Connection established\r\n\r\n")
            return self.server.tunnel(self.request, site)
        return self.forward(method, url, site)

    def forward(self, method, url, site):
        # As every real proxy does, this takes Host from the URL.
        headers = [(name, value) for name, value in self.headers.items() if name not in ("Host", "Proxy-Authorization")]
        lines = [f"{method} {url._replace(scheme='', netloc='').geturl()} HTTP/1.1", f"Host: {url.netloc}"]
        site.sendall("\r\n".join([*lines, *map(": ".join, headers), "", ""]).encode("latin-1"))
        if "Upgrade" in self.headers:
            return _splice(self.request, site)
        with site:
            left = int(self.headers.get("Content-Length", 0))
            while left and (data := self.request.recv(min(left, 65536))):
                site.sendall(data)
                left -= len(data)
            site.shutdown(socket.SHUT_WR)
            while data := site.recv(65536):
                self.request.sendall(data)
        return True

    def refuse(self, status, error):
        """Like Squid's, the page quotes the request, credentials and all."""
        page = str(self.headers).encode()
        head = f"HTTP/1.1 {status} No\r\nX-Squid-Error: {error}\r\nContent-Length: {len(page)}\r\n\r\n"
        self.request.sendall(head.encode() + page)


class HttpProxy(_Proxy):
    """`connect_ports` limits CONNECT, as Squid's default of {443} does."""

    scheme = "http"

    def __init__(self, login=None, names=(), connect_ports=None):
        super().__init__(_HttpHandler, login, names)
        self.connect_ports = connect_ports
        self.forbidden_paths = set()
        self.connections = 0

    def tunnel(self, client, site):
        _splice(client, site)


class HttpsProxy(HttpProxy):
    """A proxy that is itself reached over TLS."""

    scheme = "https"

    def __init__(self, certificate, **options):
        super().__init__(**options)
        self.context = server_context(certificate)

    def finish_request(self, request, client_address):
        with self.context.wrap_socket(request, server_side=True) as secured:
            super().finish_request(secured, client_address)


class InspectingProxy(HttpProxy):
    """Decrypts each tunnel under its own certificate. It speaks plain HTTP to the site."""

    def __init__(self, certificate, **options):
        super().__init__(**options)
        self.context = server_context(certificate)

    def tunnel(self, client, site):
        with site, self.context.wrap_socket(client, server_side=True) as secured:
            _splice(secured, site)


class _SocksHandler(socketserver.BaseRequestHandler):
    def take(self, size):
        data = self.request.recv(size, socket.MSG_WAITALL) if size else b""
        if len(data) < size:
            raise ConnectionResetError
        return data

    def counted(self):
        return self.take(self.take(1)[0])

    def logged_in(self):
        self.take(1)
        method = 2 if self.server.login else 0
        offered = method in self.counted()
        self.request.sendall(bytes([5, method if offered else 0xFF]))
        if not (offered and method):
            return offered
        self.take(1)
        right = (self.counted().decode(), self.counted().decode()) == self.server.login
        self.request.sendall(bytes([1, not right]))
        return right

    def handle(self):
        if not self.logged_in():
            return
        kind = self.take(4)[3]
        host = self.counted().decode() if kind == 3 else str(ipaddress.ip_address(self.take(4 if kind == 1 else 16)))
        port = int.from_bytes(self.take(2))
        self.server.asked.append(("CONNECT", f"{host}:{port}"))
        site = None
        with contextlib.suppress(OSError, ValueError):
            site = self.server.reach(host, port)
        self.request.sendall(bytes([5, 0 if site else 5, 0, 1]) + bytes(6))
        if site:
            _splice(self.request, site)


class SocksProxy(_Proxy):
    scheme = "socks5"

    def __init__(self, login=None, names=()):
        super().__init__(_SocksHandler, login, names)
