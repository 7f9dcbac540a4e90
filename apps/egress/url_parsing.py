"""Parses URLs and hosts as a browser does, so that the URL that is checked is the one that is opened."""

import fnmatch
import glob
import re
from dataclasses import dataclass
from functools import lru_cache
from urllib.parse import unquote

from ada_url import URL, HostType

from apps.egress.ip_ranges import LOOPBACKS, Address, parse_address

_PADDING = "".join(map(chr, range(0x21))) + "\u00a0\u200b\u3000\ufeff"
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]*):([0-9]+(?:[/\\?#]|$))?", re.IGNORECASE | re.ASCII)
# `redis:6379` is a host and a port, but `javascript:1` and `tel:911` are not.
_NEVER_HOSTS = {"about", "blob", "chrome", "data", "file", "javascript", "mailto", "sms", "tel", "view-source"}
_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")
_BARE_HOST = re.compile(r"\[[0-9a-fA-F:.]+\]|[^\x00-\x20/\\?#@:]+")
_DEFAULT_PORTS = {"http:": 80, "ws:": 80, "https:": 443, "wss:": 443}

Host = str | Address


@dataclass(frozen=True)
class Target:
    """The host and port of a connection."""

    host: Host
    """An address, or a name in lower-case ASCII without a final dot."""
    port: int

    def __str__(self) -> str:
        return f"{bracket_ipv6(self.host)}:{self.port}"

    @property
    def fixed_addresses(self) -> tuple[Address, ...]:
        """Return the addresses that are known without a DNS lookup. An ordinary name has none."""
        if not isinstance(self.host, str):
            return (self.host,)
        return LOOPBACKS if is_localhost(self.host) else ()


def is_localhost(host: Host) -> bool:
    return isinstance(host, str) and host.rpartition(".")[2] == "localhost"


def bracket_ipv6(host: Host) -> str:
    return f"[{host}]" if ":" in str(host) else str(host)


@lru_cache(maxsize=64)  # a job's checks and its connections parse the same host several times
def parse_host(text: str) -> Host:
    """Parse a host. Every spelling (case, Unicode, a final dot, octal or decimal IPv4) gives the same value."""
    if text.count(":") > 1 and not text.startswith("["):
        text = f"[{text}]"
    if _BARE_HOST.fullmatch(text) and (url := _try_parse(f"http://{text}/")):
        if url.host_type != HostType.DEFAULT:
            return parse_address(url.hostname.strip("[]"))
        name = url.hostname.removesuffix(".")
        if len(name) <= 253 and _NAME.fullmatch(name):
            return name
    raise ValueError(f"{text[:80]!r} is not a host name or an IP address.")


def parse_port(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536):
        raise ValueError("The port must be a number from 1 to 65535.")
    return int(text)


def get_target(url: str) -> Target:
    """Return the host and port of an absolute http, https, ws or wss URL."""
    parsed = _try_parse(url)
    if parsed is None or parsed.protocol not in _DEFAULT_PORTS:
        raise ValueError("Only http and https URLs can be opened.")
    return Target(parse_host(parsed.hostname), parse_port(parsed.port or str(_DEFAULT_PORTS[parsed.protocol])))


def parse_url(text: str) -> str:
    """Normalize a URL as an address bar does. Errors never quote it whole, since it may hold a password or a token."""
    # Browsers drop these characters anywhere in a URL, so "fi\nle:" is a scheme.
    text = re.sub(r"[\t\r\n]", "", text).strip(_PADDING)
    if not text:
        raise ValueError("The URL is empty.")
    match = _SCHEME.match(text)
    scheme = match[1].lower() if match else ""
    if scheme in ("http", "https"):
        url = _try_parse(text)
    elif match and (not match[2] or scheme in _NEVER_HOSTS):
        raise ValueError(f"Only http and https URLs can be opened, and this one begins with '{scheme[:40]}:'.")
    elif re.match(r"(?!//[^/\\])[/\\.~?#]", text):
        raise ValueError("The URL has no host. Write it in full, as in https://example.com/page.")
    else:
        url = _add_scheme(text.removeprefix("//"))
    if url is None:
        raise ValueError("The URL is not valid: its host or its port cannot be read.")
    get_target(url.href)
    return url.href


def _add_scheme(text: str) -> URL | None:
    plain, secure = _try_parse(f"http://{text}"), _try_parse(f"https://{text}")
    if plain is None or secure is None:
        return None
    if plain.port == "443":
        return secure
    return plain if secure.port or get_target(plain.href).fixed_addresses else secure


def _try_parse(text: str) -> URL | None:
    try:
        return URL(text)
    except ValueError:
        return None


def url_matches(url: str, pattern: str) -> bool:
    """Match a URL against a substring, or against a pattern with `*`.

    A pattern matches from the scheme, the host or the path to the end. The query counts only if the pattern has one.
    """
    if "*" not in pattern:
        return unquote(pattern) in unquote(url)
    address, mark, fragment = url.partition("#")
    if not re.search("[?&=]", pattern):
        address, fragment = address.partition("?")[0], fragment.partition("?")[0]
    from_host = address.partition("://")[2]
    starts = (address, from_host, "/" + from_host.partition("/")[2])
    glob_pattern = "*".join(glob.escape(unquote(part)) for part in pattern.split("*"))
    return any(
        fnmatch.fnmatchcase(unquote(start + end), glob_pattern) for start in starts for end in ("", mark + fragment)
    )
