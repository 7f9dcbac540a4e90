"""Web sites on loopback for tests to point browsers at."""

import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    body: str | bytes = ""
    status: int = 200
    content_type: str = "text/html; charset=utf-8"
    headers: dict = field(default_factory=dict)


@dataclass
class Visit:
    method: str
    target: str
    headers: object
    body: bytes
    at: float
    handler: BaseHTTPRequestHandler

    @property
    def path(self):
        return self.target.partition("?")[0]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        visit = Visit(self.command, self.path, self.headers, body, time.monotonic(), self)
        self.server.visits.append(visit)
        reply = self.server.pages.get(visit.path, Reply("not found", 404))
        if callable(reply):
            reply = reply(visit)
        if reply is None:
            self.close_connection = True
            return
        if isinstance(reply, str):
            reply = Reply(reply)
        data = reply.body.encode() if isinstance(reply.body, str) else reply.body
        self.send_response(reply.status)
        for name, value in {"Content-Type": reply.content_type, "Content-Length": len(data), **reply.headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_OPTIONS = do_GET

    def log_message(self, *args):
        pass


class Site(ThreadingHTTPServer):
    """Serves `pages`, by path: HTML, a Reply, or a function of the Visit that gives either (None: it answered itself).

    A page that must never answer waits on `closing`.
    """

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.pages = {}
        self.visits = []
        self.connections = 0
        self.closing = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc):
        self.closing.set()
        self.shutdown()
        self.server_close()

    @property
    def address(self):
        return f"127.0.0.1:{self.server_port}"

    def url(self, path="/"):
        return f"http://{self.address}{path}"

    def add(self, path, page):
        self.pages[path] = page
        return self.url(path)

    def visits_to(self, path):
        return [visit for visit in self.visits if visit.path == path]

    def verify_request(self, request, client_address):
        self.connections += 1
        return True

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):  # browsers hang up as they close
            super().handle_error(request, client_address)
