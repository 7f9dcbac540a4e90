"""A person in the console, without a browser: signing in, finding pages, and keeping one open."""

import time
from html.parser import HTMLParser
from typing import NamedTuple
from urllib.parse import urlencode

import httpx
from websockets.asyncio.client import connect

from tests.support.system import PATIENCE_S, System

PASSWORD = "a long and rare password"


class Page(HTMLParser):
    """Where one can go from a page."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self.sidebar: list[str] = []
        self.links: list[str] = []
        self.choices: list[tuple[str, str]] = []
        self.search = ""
        self.is_live = "console/live.js" in html
        self._links: list[str] = []
        self._select, self._in_query = "", False
        self.feed(html)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        it = {name: value or "" for name, value in attrs}
        if it.get("class") == "ll-sidebar":
            self._links = self.sidebar
        elif tag == "main":
            self._links = self.links
        elif tag == "a" and it.get("href", "").startswith(("/admin/", "?")):
            self._links.append(it["href"])
        elif tag == "form":
            self._in_query = it.get("role") == "search"
        elif tag == "select":
            self._select = it.get("name", "")
        elif tag == "option" and self._in_query and it.get("value"):
            self.choices.append((self._select, it["value"]))
        elif tag == "input" and self._in_query and it.get("type") == "search":
            self.search = it["name"]

    def handle_endtag(self, tag: str) -> None:
        if tag == ("main" if self._links is self.links else "nav"):
            self._links = []


class Arrival(NamedTuple):
    at: float
    packed: bytes


class Visitor:
    def __init__(self, system: System, username: str) -> None:
        self._system = system
        limits = httpx.Limits(max_keepalive_connections=0)
        self.http = httpx.Client(base_url=system.url, timeout=PATIENCE_S, limits=limits, trust_env=False)
        token = self.http.get("/admin/login/").cookies["loadline_csrf"]
        typed = {"username": username, "password": PASSWORD, "csrfmiddlewaretoken": token}
        assert self.http.post("/admin/login/", data=typed).is_redirect, f"{username} could not sign in"

    def open(self, address: str) -> Page:
        return Page(self.http.get(address).raise_for_status().text)

    def sidebar(self) -> list[str]:
        return list(dict.fromkeys(self.open("/admin/").sidebar))

    async def keep_open(self, address: str, arrivals: list[Arrival]) -> None:
        """Does on the socket what the page's script does, but keeps each rendering instead of showing it."""
        async with connect(
            f"ws://127.0.0.1:{self._system.port}/admin/live?{urlencode({'page': address})}",
            origin=self._system.url,
            additional_headers={"Cookie": f"loadline_session={self.http.cookies['loadline_session']}"},
            proxy=None,
            open_timeout=PATIENCE_S,
            ping_interval=None,
        ) as socket:
            while True:
                if isinstance(message := await socket.recv(), bytes):
                    arrivals.append(Arrival(time.time(), message))
                await socket.send("")
