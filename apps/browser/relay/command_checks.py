"""Decides whether a client may send a command: its form, every id in it, and the files and URLs that it names."""

import json
import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from ada_url import URL

from apps.browser.cdp.connection import Message, Params

MAX_DEPTH = 290
"""Chromium cannot parse a command that is nested 300 deep, and so never responds to it."""

_WEB_SCHEMES = ("http:", "https:", "about:", "data:", "blob:")
_LOADS_URL = ("Page.navigate", "Target.createTarget", "Fetch.continueRequest", "Network.loadNetworkResource")
_NO_HOST_FILES = "The files of the browser's host are not available."


class CommandRefused(Exception):
    """The message is sent to the client as a CDP error."""


@dataclass(frozen=True)
class OwnIds:
    """What a client may refer to."""

    contexts: Container[str]
    targets: Container[str]
    sessions: Container[str]
    windows: Container[Any]
    streams: Container[str]
    downloads: Container[str]


def parse_command(text: str | bytes) -> Message | None:
    """Return None for anything but a CDP command, and for one with a number that Chromium cannot parse."""
    try:
        command = json.loads(text, parse_constant=_parse_finite, parse_float=_parse_finite, parse_int=_parse_integer)
    except (ValueError, RecursionError):
        return None
    match command:
        case {"id": int(), "method": str()} if isinstance(command.get("params") or {}, dict):
            return command if isinstance(command.get("sessionId") or "", str) else None
    return None


def check_ids(method: str, params: Params, own: OwnIds) -> None:
    """Refuse another client's id in the same words as one that does not exist."""
    checks: dict[str, tuple[str, Container[Any]]] = {
        "browserContextId": ("browser context", own.contexts),
        "targetId": ("target", own.targets),
        "windowId": ("window", own.windows),
        "handle": ("stream", own.streams),
        "guid": ("download", own.downloads),
    }
    if method.startswith("Target."):  # elsewhere a `sessionId` is the number of a screencast
        checks["sessionId"] = "session", own.sessions
    for name, (noun, known) in checks.items():
        if name in params and not (isinstance(params[name], str | int) and params[name] in known):
            raise CommandRefused(f"No {noun} with the given id was found.")


def check_params(method: str, params: Params, may_read_host_files: bool) -> None:
    if _is_too_deep(params):
        raise CommandRefused(f"The parameters are nested more than {MAX_DEPTH} deep.")
    if method == "Target.createTarget" and (params.get("hidden") or params.get("forTab")):
        # The worker configures, monitors and counts only targets of the type `page`.
        raise CommandRefused("Only a page can be opened. Leave out `hidden` and `forTab`.")
    if method in ("Target.attachToTarget", "Target.setAutoAttach") and params.get("flatten") is not True:
        raise CommandRefused("Only flat sessions are supported. Pass `flatten: true`.")
    if method in _LOADS_URL and (url := params.get("url")):
        scheme = URL(url).protocol if isinstance(url, str) and _is_valid_url(url) else None
        if scheme is None:
            raise CommandRefused("Cannot navigate to invalid URL")
        if scheme == "file:" and not may_read_host_files:
            raise CommandRefused(_NO_HOST_FILES)
        if scheme not in (*_WEB_SCHEMES, "file:") or (scheme == "about:" and URL(url).pathname != "blank"):
            raise CommandRefused(f"A {scheme} URL cannot be opened.")
    if not may_read_host_files and _names_files(method, params):
        raise CommandRefused(_NO_HOST_FILES)


def _parse_finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(text)
    return number


def _parse_integer(text: str) -> int:
    _parse_finite(text)
    return int(text)


def _is_too_deep(params: Params) -> bool:
    level: list[Any] = [params]
    for _ in range(MAX_DEPTH):
        values = (value for parent in level for value in (parent.values() if isinstance(parent, dict) else parent))
        if not (level := [value for value in values if isinstance(value, dict | list)]):
            return False
    return True


def _is_valid_url(url: str) -> bool:
    try:
        return URL.can_parse(url)
    except UnicodeError:  # a lone surrogate
        return False


def _names_files(method: str, params: Params) -> bool:
    if method == "Input.dispatchDragEvent":
        return isinstance(data := params.get("data"), dict) and bool(data.get("files"))
    return method == "DOM.setFileInputFiles" and bool(params.get("files"))
