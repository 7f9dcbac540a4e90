"""Parse LOADLINE_PUBLIC_URL, LOADLINE_ALLOWED_HOSTS and LOADLINE_TRUSTED_PROXIES."""

import ipaddress
import re

from django.core.exceptions import ImproperlyConfigured
from django.http.request import split_domain_port

_ORIGIN = re.compile(r"(https?)://([a-z0-9-]+(?:\.[a-z0-9-]+)*|\[[0-9a-f:]+\])(?::([1-9][0-9]{0,4}))?/?")
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def parse(text: str) -> str:
    """Return the URL as a browser writes it in `Origin`, or an empty string if it is not set."""
    if not (text := text.strip().lower()):
        return ""
    if not (match := _ORIGIN.fullmatch(text)) or int(match[3] or 0) > 65535:
        raise ImproperlyConfigured(
            "LOADLINE_PUBLIC_URL must look like https://loadline.example or https://loadline.example:8443, "
            "in ASCII, with no path, query or login. Loadline needs a name of its own."
        )
    scheme, name, port = match.groups()
    return f"{scheme}://{name}" if port in (None, _DEFAULT_PORTS[scheme]) else f"{scheme}://{name}:{port}"


def get_hostname(url: str) -> str:
    return split_domain_port(url.partition("://")[2])[0]


def parse_allowed_hosts(text: str, url: str) -> list[str]:
    return [*_split_commas(text), get_hostname(url)] if url else _split_commas(text)


def parse_trusted_proxies(text: str) -> list[str]:
    """Return the proxies as networks. An invalid entry is an error, since it would silently match nothing."""
    networks = []
    for entry in _split_commas(text):
        try:
            network = ipaddress.ip_network(entry, strict=False)
        except ValueError:
            raise ImproperlyConfigured(
                f"LOADLINE_TRUSTED_PROXIES takes addresses and networks, such as 10.0.0.5,10.2.0.0/16, not {entry!r}."
            ) from None
        if network.prefixlen == 0:
            raise ImproperlyConfigured(f"With {entry} in LOADLINE_TRUSTED_PROXIES, any client could claim any address.")
        networks.append(str(network))
    return networks


def _split_commas(text: str) -> list[str]:
    return [entry for part in text.split(",") if (entry := part.strip())]
