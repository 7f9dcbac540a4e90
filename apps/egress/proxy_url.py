"""Parses the URL of a route's proxy."""

import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from apps.egress.url_parsing import bracket_ipv6, parse_host, parse_port

_DEFAULT_PORTS = {"http": "80", "https": "443", "socks5": "1080"}
_AUTHORITY = re.compile(r"(?:(?P<login>[^/?#]*)@)?(?P<host>\[[^\]/?#@]*\]|[^/?#@:]*)(?::(?P<port>[^/?#@]*))?/?")


@dataclass(frozen=True)
class Proxy:
    scheme: str
    host: str
    """A name or an address, without brackets."""
    port: int
    username: str = field(default="", repr=False)
    """Kept as secret as the password: some providers put the whole token here."""
    password: str = field(default="", repr=False)

    @property
    def address(self) -> str:
        """Return the URL without credentials, which is safe to show."""
        return f"{self.scheme}://{bracket_ipv6(self.host)}:{self.port}"

    @property
    def url(self) -> str:
        if not self.username:
            return self.address
        login = f"{quote(self.username, safe='')}:{quote(self.password, safe='')}".removesuffix(":")
        return self.address.replace("://", f"://{login}@")


def parse_proxy(text: str) -> Proxy:
    """Parse a proxy's URL. Errors quote none of it, since any part of a mistyped URL may be the password."""
    scheme, _, rest = text.strip().partition("://")
    scheme = scheme.lower()
    if scheme == "socks5h":
        raise ValueError("Write socks5:// for the proxy, and set proxy_resolves to have it look names up.")
    if scheme not in _DEFAULT_PORTS:
        raise ValueError("A proxy's URL must begin with http://, https:// or socks5://.")
    match = _AUTHORITY.fullmatch(rest)
    if match is None:
        raise ValueError("A proxy's URL ends after the port. In a password, write / as %2F, ? as %3F and # as %23.")
    try:
        host = parse_host(match["host"])
    except ValueError:
        raise ValueError("The proxy's host is not a host name or an IP address.") from None
    port = parse_port(_DEFAULT_PORTS[scheme] if match["port"] is None else match["port"])
    return Proxy(scheme, str(host), port, *_parse_credentials(scheme, match["login"] or ""))


def _parse_credentials(scheme: str, text: str) -> tuple[str, str]:
    try:
        username, password = (unquote(part, errors="strict") for part in text.partition(":")[::2])
        longest = max(len(username.encode()), len(password.encode()))
    except UnicodeError:
        raise ValueError("The proxy's user name and password must be UTF-8. Write % as %25.") from None
    if password and not username:
        raise ValueError("The proxy has a password but no user name.")
    if scheme != "socks5" and ":" in username:
        raise ValueError("The user name for an HTTP proxy cannot hold a colon.")
    if scheme == "socks5" and longest > 255:
        raise ValueError("SOCKS5 takes a user name and a password of at most 255 bytes each.")
    return username, password
