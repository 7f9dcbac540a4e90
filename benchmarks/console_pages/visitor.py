"""A console user without a browser: signs in, finds pages, and keeps one open over its WebSocket."""

import time
from html.parser import HTMLParser
from typing import NamedTuple
from urllib.parse import urlencode

import httpx
from websockets.asyncio.client import connect

from tests.support.system import PATIENCE_S, System

PASSWORD = "a long and rare password"


class Page(HTMLParser):
    """The links, filters and search field of a console page."""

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
        attributes = {name: value or "" for name, value in attrs}
        if attributes.get("class") == "ll-sidebar":
            self._links = self.sidebar
        elif tag == "main":
            self._links = self.links
        elif tag == "a" and attributes.get("href", "").startswith(("/admin/", "?")):
            self._links.append(attributes["href"])
        elif tag == "form":
            self._in_query = attributes.get("role") == "search"
        elif tag == "select":
            self._select = attributes.get("name", "")
        elif tag == "option" and self._in_query and attributes.get("value"):
            self.choices.append((self._select, attributes["value"]))
        elif tag == "input" and self._in_query and attributes.get("type") == "search":
            self.search = attributes["name"]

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
        """Use the WebSocket as the page's script does, but record each rendering instead of showing it."""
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
