"""The site that the demo's jobs visit: a catalogue that can hang, slow invoices, and reports behind a login."""

import random
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.cookies import SimpleCookie
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from string import Template
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qsl

INVOICES_AT_ONCE = 2
"""Low enough that the site, not a busy machine, limits the class, and that a measurement finds it in three steps."""
INVOICE_S = 0.8
LAST_INVOICE = 9999
DEPOTS = ("north", "south", "west")

_MAX_BODY_BYTES = 65536
_PAGES = resources.files("controlplane.demo") / "pages"
_FONTS = resources.files("unfold") / "static/unfold/fonts/inter"
_FILES = {
    "/style.css": (_PAGES / "style.css", "text/css"),
    **{f"/{name}": (_FONTS / name, "font/woff2") for name in ("Inter-Regular.woff2", "Inter-Bold.woff2")},
}
_PRICES = {"Stock anchor": 184, "Lifebuoy": 62.5, "Steering compass": 129, "Riding light": 47.9}


class Account(NamedTuple):
    """A login. The field names are the names of an identity's secrets."""

    account: str
    password: str


class DemoSite(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.accounts = {depot: Account(f"{depot}@harbour.example", secrets.token_urlsafe(12)) for depot in DEPOTS}
        self.sessions: dict[str, str] = {}
        self.invoicing = threading.Semaphore(INVOICES_AT_ONCE)
        self.is_responding = threading.Event()
        self.is_responding.set()

    def __enter__(self) -> Self:
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()
        self.server_close()

    def url(self, path: str) -> str:
        return f"http://{self.address}{path}"

    @contextmanager
    def hanging(self) -> Iterator[None]:
        """Make the catalogue accept requests and not respond to them, until the block ends."""
        self.is_responding.clear()
        try:
            yield
        finally:
            self.is_responding.set()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a job that ends closes its connections
            super().handle_error(request, client_address)


class _RequestHandler(BaseHTTPRequestHandler):
    server: DemoSite
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        number = _parse_number(dict(parse_qsl(query)).get("number", ""))
        cookie = SimpleCookie(self.headers.get("Cookie", "")).get("harbour")
        depot = self.server.sessions.get(cookie.value) if cookie else None
        if path in _FILES:
            file, content_type = _FILES[path]
            self._respond(HTTPStatus.OK, {"Content-Type": content_type}, file.read_bytes())
        elif path == "/":
            self.server.is_responding.wait()
            self._send_page("Catalogue", _render("catalogue"))
        elif path == "/invoice" and 0 < number <= LAST_INVOICE:
            with self.server.invoicing:
                time.sleep(INVOICE_S)
            self._send_page(f"Invoice {number}", _render_invoice(number))
        elif path == "/report" and depot:
            self._send_page("Orders", _render_report(depot))
        elif path == "/login" and not depot:
            self._send_page("Sign in", _render("login"))
        elif path in ("/report", "/login"):
            self._respond(HTTPStatus.SEE_OTHER, {"Location": "/report" if depot else "/login"})
        else:
            self._send_page("Not found", "<h1>There is no such page</h1>", HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        body = self.rfile.read(min(_parse_number(self.headers.get("Content-Length", "")), _MAX_BODY_BYTES))
        form = dict(parse_qsl(body.decode(errors="replace")))
        if self.path == "/pager":
            self._respond(HTTPStatus.OK, {})
        elif depot := next((name for name, login in self.server.accounts.items() if login._asdict() == form), None):
            self.server.sessions[session := secrets.token_hex(16)] = depot
            self._respond(HTTPStatus.SEE_OTHER, {"Location": "/report", "Set-Cookie": f"harbour={session}; HttpOnly"})
        else:
            self._send_page("Sign in", _render("login"), HTTPStatus.FORBIDDEN)

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since the tour is printed on the terminal."""

    def _send_page(self, title: str, content: str, status: HTTPStatus = HTTPStatus.OK) -> None:
        page = _render("frame", title=title, content=content)
        self._respond(status, {"Content-Type": "text/html; charset=utf-8"}, page.encode())

    def _respond(self, status: HTTPStatus, headers: dict[str, str], body: bytes = b"") -> None:
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


def _parse_number(text: str) -> int:
    return int(text) if text.isdecimal() and len(text) < 10 else 0


def _render(page: str, **values: object) -> str:
    """Render a page's template. No value comes from a request, so none is escaped."""
    return Template((_PAGES / f"{page}.html").read_text(encoding="utf-8")).substitute(values)


def _render_invoice(number: int) -> str:
    rng = random.Random(number)
    bought = [(name, rng.randint(1, 9), price) for name, price in _PRICES.items()]
    lines = (f"<tr><td>{name}<td>{count}<td>€{price:.2f}<td>€{count * price:,.2f}" for name, count, price in bought)
    total = sum(count * price for _, count, price in bought)
    return _render("invoice", number=number, berth=rng.randint(1, 40), lines="".join(lines), total=f"€{total:,.2f}")


def _render_report(depot: str) -> str:
    weeks = random.Random(depot).choices(range(30, 100), k=12)
    bars = "".join(f'<li style="height: {orders}%">{orders}' for orders in weeks)
    return _render("report", depot=f"{depot.title()} depot", orders=sum(weeks), bars=bars)
