"""The web server of the HTML pages: their files, libraries, data, map tiles, event stream and WebSocket."""

import io
import json
import mimetypes
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw
from websockets.exceptions import ConnectionClosed
from websockets.sync.server import ServerConnection, serve

from benchmarks.corpus import datasets, libraries
from tests.support.servers.sites import Reply, Site, Visit

PAGES_FOLDER = Path(__file__).parent / "pages"
# Each response, with the seconds that the server takes to give it.
_API: dict[str, tuple[Any, float]] = {
    "/api/account": ({"fleet": "the northern fleet"}, 0.15),
    "/api/months": (datasets.MONTHS, 0.4),
    "/api/ports": (datasets.PORTS, 0.25),
    "/api/ports.geojson": (datasets.PORTS_GEOJSON, 0.2),
    "/api/sailings": (datasets.SAILINGS, 1.0),
    "/api/status": (datasets.TOTALS, 0.1),
    "/api/totals": (datasets.TOTALS, 0.3),
    "/api/voyages": (datasets.VOYAGES, 0.6),
}
_FILE_DELAYS_S = {"fragments": 0.3, "modules": 0.2}
_SHORT_DELAY_S = 0.05
_TILE_DELAY_S = 0.1
_SOCKET_DELAY_S = 0.3
_EVENT_INTERVAL_S = 0.1
_KEEP_ALIVE_S = 2


@contextmanager
def serving() -> Iterator[tuple[str, str]]:
    """Yield the addresses of the HTTP server and of the WebSocket server."""
    with Site() as site, serve(_feed_socket, "127.0.0.1", 0) as sockets:
        threading.Thread(target=sockets.serve_forever, daemon=True).start()
        socket_address = f"127.0.0.1:{sockets.socket.getsockname()[1]}"
        site.pages = _Router(_API | {"/api/config": ({"socketUrl": f"ws://{socket_address}/"}, _SHORT_DELAY_S)})
        yield site.address, socket_address


class _Router:
    """Replaces the dictionary of a Site's pages, since tiles and library files are too many to list."""

    def __init__(self, api: dict[str, tuple[Any, float]]) -> None:
        self._api = api

    def get(self, path: str, default: Reply) -> Any:
        return _stream_events if path == "/events" else self._respond(path) or default

    def _respond(self, path: str) -> Reply | None:
        if path in self._api:
            document, delay_s = self._api[path]
            time.sleep(delay_s)
            return Reply(json.dumps(document), content_type="application/json")
        if tile := re.fullmatch(r"/tiles/(\d+)/(\d+)/(\d+)\.png", path):
            time.sleep(_TILE_DELAY_S)
            return Reply(_draw_tile(*map(int, tile.groups())), content_type="image/png")
        if path.startswith("/lib/"):
            return _read_file(libraries.NODE_MODULES, path.removeprefix("/lib/"))
        time.sleep(_FILE_DELAYS_S.get(path.split("/")[1], 0))
        return _read_file(PAGES_FOLDER, path[1:] if "." in path else f"{path[1:]}.html")


def _read_file(folder: Path, name: str) -> Reply | None:
    file = (folder / name).resolve()
    if not (file.is_relative_to(folder.resolve()) and file.is_file()):
        return None
    return Reply(file.read_bytes(), content_type=mimetypes.guess_type(file)[0] or "application/octet-stream")


@cache
def _draw_tile(zoom: int, x: int, y: int) -> bytes:
    image = Image.new("RGB", (256, 256), (110 + x * 37 % 70, 160 + y * 23 % 60, 140 + zoom * 41 % 90))
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 255, 255), outline="white")
    draw.text((128, 128), f"{zoom}/{x}/{y}", fill="black", anchor="mm", font_size=28)
    png = io.BytesIO()
    image.save(png, "PNG")
    return png.getvalue()


def _stream_events(visit: Visit) -> None:
    """Send an event for each port, and then keep the stream open."""
    handler = visit.handler
    handler.send_response(200)
    handler.send_header("Content-Type", "text/event-stream")
    handler.end_headers()
    for port in datasets.PORTS:
        time.sleep(_EVENT_INTERVAL_S)
        handler.wfile.write(f"data: {json.dumps(port)}\n\n".encode())
    while not handler.server.closing.wait(_KEEP_ALIVE_S):
        handler.wfile.write(b": keep-alive\n\n")


def _feed_socket(socket: ServerConnection) -> None:
    with suppress(ConnectionClosed):
        for _subscription in socket:
            time.sleep(_SOCKET_DELAY_S)
            socket.send(json.dumps(datasets.PORTS))
