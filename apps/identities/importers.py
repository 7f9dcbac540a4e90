"""Parse Playwright's storage state, an extension's JSON or cookies.txt. Values are secret, so no error quotes one."""

import json
import math
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field, field_validator

from apps.core.errors import Invalid
from apps.identities.cookies import MAX_COOKIES, MAX_PER_SITE, Cookie, InvalidCookie, get_origin, parse_cookie
from apps.identities.indexeddb import Database, StorageModel, require_distinct
from apps.jobspec.validation import validate_model

_FORMATS = "Playwright's storage state, a cookie extension's JSON or a cookies.txt"
_HTTP_ONLY = "#HttpOnly_"
_QUOTA_BYTES = 10 * 1024 * 1024
_FLAGS = {"TRUE": True, "FALSE": False}


@dataclass(frozen=True)
class DroppedItem:
    name: str
    reason: str


@dataclass(frozen=True)
class ImportedSession:
    state: dict[str, Any] = field(repr=False)
    """Playwright's storage state, with `sessionStorage` beside `localStorage` where the file had it."""
    dropped: list[DroppedItem]


class _StorageItem(StorageModel):
    name: str
    value: str


class _OriginStorage(StorageModel):
    origin: str
    local_storage: list[_StorageItem] = []
    session_storage: list[_StorageItem] = []
    indexed_db: list[Database] = Field([], alias="indexedDB")
    opfs: list[Any] = Field([], exclude=True)

    @field_validator("local_storage", "session_storage")
    @classmethod
    def _check_quota(cls, items: list[_StorageItem]) -> list[_StorageItem]:
        if sum(len((item.name + item.value).encode("utf-16-le", "surrogatepass")) for item in items) > _QUOTA_BYTES:
            raise ValueError(f"Chromium keeps at most {_QUOTA_BYTES // 2:,} characters for an origin.")
        return items

    @field_validator("indexed_db")
    @classmethod
    def _check_unique_names(cls, databases: list[Database]) -> list[Database]:
        require_distinct((database.name for database in databases), "Two databases have the same name.")
        return databases


class _StorageState(StorageModel):
    cookies: list[dict[str, Any]] = []
    origins: list[_OriginStorage] = []


def parse_session(data: bytes) -> ImportedSession:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise Invalid("The file is not UTF-8 text. Save it as UTF-8.") from None
    state = _parse_json(text) if text.lstrip().startswith(("{", "[")) else _parse_cookies_txt(text)
    dropped: list[DroppedItem] = []
    cookies = _filter_cookies(state.cookies, dropped)
    origins = list(_filter_origins(state.origins, dropped))
    return ImportedSession({"cookies": [cookie.to_playwright() for cookie in cookies], "origins": origins}, dropped)


def _parse_json(text: str) -> _StorageState:
    try:
        document = json.loads(text, parse_constant=_parse_finite_float, parse_float=_parse_finite_float)
    except json.JSONDecodeError as error:
        raise Invalid(f"The file is not valid JSON: {error.msg}, line {error.lineno}, column {error.colno}.") from None
    except (ValueError, RecursionError):
        raise Invalid("The file's JSON is nested too deeply, or holds a number that is out of range.") from None
    if isinstance(document, list):
        document = {"cookies": document}
    if not document.keys() & {"cookies", "origins"}:
        raise Invalid(f"The file has neither `cookies` nor `origins`. It must be {_FORMATS}.")
    return validate_model(_StorageState, document)


def _parse_finite_float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


def _parse_cookies_txt(text: str) -> _StorageState:
    cookies = []
    # Not splitlines(): it also breaks at characters that a value may hold.
    for number, padded in enumerate(re.split(r"\r\n?|\n", text), 1):
        line = padded.lstrip()
        if not line or (line.startswith("#") and not line.startswith(_HTTP_ONLY)):
            continue
        columns = line.removeprefix(_HTTP_ONLY).split("\t", 6)
        if len(columns) == 6:
            columns.append("")  # an editor trimmed the tab before an empty value
        if len(columns) < 7 or not {columns[1].upper(), columns[3].upper()} <= _FLAGS.keys():
            raise Invalid(
                f"Line {number} is not a cookie. The file must be {_FORMATS}, whose lines have seven fields with tabs "
                "between them: domain, TRUE or FALSE, path, TRUE or FALSE, expiry, name and value."
            )
        domain, subdomains, path, secure, expires, name, value = columns
        cookie = {"name": name, "value": value, "domain": domain, "path": path, "expires": expires}
        flags = {"hostOnly": not _FLAGS[subdomains.upper()], "secure": _FLAGS[secure.upper()]}
        cookies.append({**cookie, **flags, "httpOnly": line.startswith(_HTTP_ONLY)})
    if not cookies:
        raise Invalid(f"The file holds no cookies. It must be {_FORMATS}.")
    return _StorageState(cookies=cookies)


def _filter_cookies(raw_cookies: list[dict[str, Any]], dropped: list[DroppedItem]) -> list[Cookie]:
    now = time.time()
    latest: dict[object, tuple[str, Cookie]] = {}
    for number, fields in enumerate(raw_cookies, 1):
        label = _safe_label(fields.get("name"), f"cookie {number}")
        try:
            cookie = parse_cookie(fields, now)
        except InvalidCookie as error:
            dropped.append(DroppedItem(label, str(error)))
            continue
        if cookie.key in latest and latest[cookie.key][1].value != cookie.value:
            dropped.append(DroppedItem(label, "A later cookie with the same name, domain and path replaces it."))
        latest[cookie.key] = label, cookie
    # Past either limit, Chromium would evict a whole batch of cookies that it chooses itself.
    kept: list[Cookie] = []
    per_site: Counter[tuple[str, str]] = Counter()
    for label, cookie in latest.values():
        site = cookie.site
        per_site[site, cookie.partition] += 1
        if per_site[site, cookie.partition] > MAX_PER_SITE:
            dropped.append(DroppedItem(label, f"Chromium keeps at most {MAX_PER_SITE} cookies for {site}."))
        elif len(kept) >= MAX_COOKIES:
            dropped.append(DroppedItem(label, f"Chromium keeps at most {MAX_COOKIES} cookies."))
        else:
            kept.append(cookie)
    return kept


def _filter_origins(origins: list[_OriginStorage], dropped: list[DroppedItem]) -> Iterator[dict[str, Any]]:
    for number, storage in enumerate(origins, 1):
        try:
            origin = get_origin(storage.origin)
        except ValueError:
            label = _safe_label(storage.origin, f"origin {number}")
            dropped.append(DroppedItem(label, "It is not an http or https origin."))
        else:
            if storage.opfs:
                dropped.append(DroppedItem(origin, "Its files (`opfs`) are not part of a session."))
            yield {"localStorage": [], **storage.model_dump(by_alias=True, exclude_unset=True), "origin": origin}


def _safe_label(name: object, default: str) -> str:
    """Return a name that is safe to show. In a malformed name, the text after `=`, `;` or a tab may be the value."""
    label = re.split(r"[=;\t]", name.strip())[0][:100] if isinstance(name, str) else ""
    return "".join(letter if letter.isprintable() else "\ufffd" for letter in label) or default
