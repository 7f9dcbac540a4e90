"""Validate cookies by Chromium's rules. It drops some invalid ones silently, and others stop a context opening."""

import re
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from publicsuffixlist import PublicSuffixList
from pydantic.alias_generators import to_camel

from apps.egress.url_parsing import bracket_ipv6, parse_host, parse_url

SESSION_EXPIRY = -1
MAX_BYTES = 4096
MAX_PATH_BYTES = 1024
MAX_PER_SITE = 180
MAX_COOKIES = 3300
_MAX_EXPIRY = 253_402_300_799  # the end of the year 9999, past which Playwright refuses
_SAME_SITE = {"strict": "Strict", "lax": "Lax", "none": "None", "no_restriction": "None", "unspecified": "Lax"}
_FORBIDDEN = re.compile(r"[\x00-\x1f\x7f;\ud800-\udfff]")
_PREFIXES = ("__secure-", "__host-", "__http-")
_get_public_suffixes = cache(PublicSuffixList)  # loaded on first use


class InvalidCookie(Exception):
    """Chromium would not store the cookie. The message never quotes its value."""


@dataclass(frozen=True)
class Cookie:
    name: str
    value: str
    domain: str
    """With a leading dot if subdomains get it too."""
    path: str
    expires: float
    http_only: bool
    secure: bool
    same_site: str
    partition: str
    cross_site_ancestor: bool

    @property
    def key(self) -> tuple[object, ...]:
        """Return the cookie's identity. A later cookie with the same key replaces an earlier one."""
        return self.name, self.domain, self.path, self.partition, self.cross_site_ancestor

    @property
    def site(self) -> str:
        """Return the registrable domain, by which Chromium limits the number of cookies."""
        host = self.domain.lstrip(".")
        return (isinstance(parse_host(host), str) and _get_public_suffixes().privatesuffix(host)) or host

    def to_playwright(self) -> dict[str, Any]:
        fields = {to_camel(name): value for name, value in asdict(self).items()}
        site, has_ancestor = fields.pop("partition"), fields.pop("crossSiteAncestor")
        return fields | ({"partitionKey": site, "_crHasCrossSiteAncestor": has_ancestor} if site else {})


def parse_cookie(fields: dict[str, Any], now: float) -> Cookie:
    """Parse a cookie in Playwright's or a browser extension's format. Raise InvalidCookie if Chromium would drop it."""
    partition, cross_site_ancestor = _parse_partition(fields)
    if fields.get("value") is None:
        raise InvalidCookie("It has no `value`.")
    cookie = Cookie(
        # Chromium trims these in a Set-Cookie header, but rejects untrimmed ones from any other source.
        name=_get_text(fields, "name").strip(" \t"),
        value=_get_text(fields, "value").strip(" \t"),
        domain=_parse_domain(fields),
        path=_get_text(fields, "path").strip(" \t") or "/",
        expires=_parse_expiry(fields),
        http_only=_get_flag(fields, "httpOnly"),
        secure=_get_flag(fields, "secure"),
        same_site=_parse_same_site(fields),
        partition=partition,
        cross_site_ancestor=cross_site_ancestor,
    )
    if cookie.expires != SESSION_EXPIRY and cookie.expires <= now:
        raise InvalidCookie("It has expired.")
    _check_text(cookie)
    _check_attributes(cookie)
    return cookie


def _check_text(cookie: Cookie) -> None:
    for part, text in (("name", cookie.name), ("value", cookie.value), ("path", cookie.path)):
        if _FORBIDDEN.search(text):
            raise InvalidCookie(f"Its {part} holds a semicolon, a control character or broken Unicode.")
    if "=" in cookie.name:
        raise InvalidCookie("Its name holds an equals sign.")
    if not cookie.name and (not cookie.value or "=" in cookie.value or cookie.value.lower().startswith(_PREFIXES)):
        raise InvalidCookie("It has no name, and its value is empty or would be read as one.")
    if len(f"{cookie.name}{cookie.value}".encode()) > MAX_BYTES:
        raise InvalidCookie(f"Its name and value are over {MAX_BYTES} bytes together.")
    if not cookie.path.startswith("/"):
        raise InvalidCookie("Its path does not begin with a slash.")
    # Chromium measures the path once it has percent-encoded it.
    if sum(3 if byte > 126 or byte in b' "#<>?^`{|}' else 1 for byte in cookie.path.encode()) > MAX_PATH_BYTES:
        raise InvalidCookie(f"Its path is over {MAX_PATH_BYTES} bytes.")


def _check_attributes(cookie: Cookie) -> None:
    name = cookie.name.lower()
    if not cookie.secure:
        if name.startswith(_PREFIXES):
            raise InvalidCookie("A name with this prefix needs Secure.")
        if cookie.same_site == "None":
            raise InvalidCookie("It has SameSite=None without Secure.")
        if cookie.partition:
            raise InvalidCookie("It is partitioned without Secure.")
    if name.startswith("__host-") and (cookie.domain.startswith(".") or cookie.path != "/"):
        raise InvalidCookie("A __Host- cookie must be for one host only, with the path /.")
    if name.startswith(("__http-", "__host-http-")) and not cookie.http_only:
        raise InvalidCookie("A name with this prefix needs HttpOnly.")


def _parse_domain(fields: dict[str, Any]) -> str:
    text = _get_text(fields, "domain").strip()
    try:
        # Some tools write the port, which cookies ignore.
        bare = re.sub(r"^([^:]*|\[.*\]):[0-9]+$", r"\1", text.removeprefix("."))
        host = parse_host(bare)
    except ValueError:
        raise InvalidCookie("Its domain is missing, or is not a host name.") from None
    if not isinstance(host, str):
        return bracket_ipv6(host)
    name = f"{host}." if bare.endswith(".") else host  # to a cookie jar, these are two hosts
    if not (text.startswith(".") if fields.get("hostOnly") is None else not _get_flag(fields, "hostOnly")):
        return name
    if _get_public_suffixes().is_public(host, accept_unknown=False):
        raise InvalidCookie(f"Its domain, {host}, is a public suffix, so no site under it would get the cookie.")
    return f".{name}" if "." in host else name  # `.localhost` is for localhost alone


def _parse_expiry(fields: dict[str, Any]) -> float:
    expiry = next((fields[key] for key in ("expires", "expirationDate", "expiry") if fields.get(key) is not None), "")
    if _get_flag(fields, "session") or expiry == "":
        return SESSION_EXPIRY
    if not re.fullmatch(r"-?[0-9]+(\.[0-9]*)?(e\+[0-9]+)?", str(expiry)):
        raise InvalidCookie("Its expiry is not a number of seconds since 1970.")
    seconds = float(str(expiry))
    if seconds in (0, SESSION_EXPIRY):
        return SESSION_EXPIRY
    # Thirteen digits are milliseconds.
    return min(seconds / 1000 if seconds >= 1e12 else seconds, _MAX_EXPIRY)


def _parse_same_site(fields: dict[str, Any]) -> str:
    if same_site := _SAME_SITE.get(_get_text(fields, "sameSite").lower() or "unspecified"):
        return same_site
    raise InvalidCookie("Its `sameSite` is not Strict, Lax, None, no_restriction or unspecified.")


def _parse_partition(fields: dict[str, Any]) -> tuple[str, bool]:
    key = fields.get("partitionKey")
    if not isinstance(key, dict):
        key = {"topLevelSite": key, "hasCrossSiteAncestor": fields.get("_crHasCrossSiteAncestor")}
    if not (site := _get_text(key, "topLevelSite")):
        return "", False
    try:
        return get_origin(site), key.get("hasCrossSiteAncestor") is not False
    except ValueError:
        raise InvalidCookie("Its partition key is not an http or https site.") from None


def get_origin(url: str) -> str:
    scheme, _, authority = parse_url(url).split("/")[:3]
    return f"{scheme}//{authority.rpartition('@')[2]}"


def _get_text(fields: dict[str, Any], key: str) -> str:
    if not isinstance(text := fields.get(key), str | None):
        raise InvalidCookie(f"Its `{key}` is not text.")
    return text or ""


def _get_flag(fields: dict[str, Any], key: str) -> bool:
    if (flag := fields.get(key)) not in (True, False, None):
        raise InvalidCookie(f"Its `{key}` is not true or false.")
    return bool(flag)
