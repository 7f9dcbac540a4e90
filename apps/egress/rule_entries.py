"""Parses and matches one entry of a route's `allow_private`, `allow` or `deny` list."""

import re
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from apps.egress.ip_ranges import LOOPBACKS, MAPPED, Address, Network, get_effective_address
from apps.egress.url_parsing import Host, bracket_ipv6, get_target, parse_host, parse_port, parse_url

_ENTRY = re.compile(r"(?P<host>\[[^\]]*\]|[^/]*:[^/]*:[^/]*|[^/:]*)(?:/(?P<bits>[0-9]{1,3}))?(?::(?P<port>[^/]*))?/?")
_BRACKETED_RANGE = re.compile(r"^\[([^\]/]*)(/[0-9]+)\]")


@dataclass(frozen=True)
class RuleEntry:
    name: str = ""
    """A name or `*.suffix`; empty for an address or a range."""
    networks: tuple[Network, ...] = ()
    port: int | None = None

    def __str__(self) -> str:
        host = self.name
        if not host:
            [network] = self.networks
            first = network.network_address
            host = bracket_ipv6(first) if self.port else str(first)
            if network.num_addresses > 1:
                host += f"/{network.prefixlen}"
        return f"{host}:{self.port}" if self.port else host

    def has_name(self, host: Host) -> bool:
        if not isinstance(host, str):
            return False
        return host.endswith(self.name[1:]) if self.name.startswith("*.") else host == self.name

    def has_address(self, address: Address) -> bool:
        return any(address in network for network in self.networks)

    def covers(self, address: Address) -> bool:
        """Return true if the entry has the address, or the IPv4 address that it is translated to."""
        return self.has_address(address) or self.has_address(get_effective_address(address))


def parse_rule_entry(text: str) -> RuleEntry:
    text = text.strip()
    if not text:
        raise ValueError("The destination is empty.")
    if "@" in text:
        raise ValueError("A destination takes no user name or password.")
    if "://" in text:
        return _parse_url_entry(text)
    match = _ENTRY.fullmatch(_BRACKETED_RANGE.sub(r"[\1]\2", text))
    if match is None:
        raise ValueError(f"{text[:80]!r} is not a destination. Write HOST, HOST:PORT, *.SUFFIX or a range; no path.")
    port = None if match["port"] is None else parse_port(match["port"])
    if match["host"].startswith("*."):
        suffix = parse_host(match["host"][2:])
        if match["bits"] or not isinstance(suffix, str):
            raise ValueError("`*.` goes before a name. For addresses write a range, such as 10.2.0.0/16.")
        return RuleEntry(f"*.{suffix}", port=port)
    if "*" in match["host"]:
        raise ValueError("`*` can only begin a name, as in *.example.com. For addresses write a range: 10.2.0.0/16.")
    if match["host"].startswith("."):
        raise ValueError(f"For the names under a domain write *{match['host'][:80]}.")
    host = parse_host(match["host"])
    if not isinstance(host, str):
        return RuleEntry(networks=(_parse_network(match["host"].strip("[]"), match["bits"]),), port=port)
    if match["bits"]:
        raise ValueError(f"A range begins with an IP address, and {host!r} is a name.")
    return _build_host_entry(host, port)


def _parse_url_entry(text: str) -> RuleEntry:
    url = parse_url(text)
    if url.split("/", 3)[3]:
        raise ValueError(f"A destination covers a whole host and port, so it takes no path. Write {get_target(url)}.")
    target = get_target(url)
    return _build_host_entry(target.host, target.port)


def _build_host_entry(host: Host, port: int | None) -> RuleEntry:
    if not isinstance(host, str):
        return RuleEntry(networks=(ip_network(host),), port=port)
    return RuleEntry(host, tuple(map(ip_network, LOOPBACKS)) if host == "localhost" else (), port)


def _parse_network(text: str, bits: str | None) -> Network:
    try:
        # Stricter than a URL: whoever writes 10.2 or 010.0.0.1 in a policy does not mean 10.0.0.2 or 8.0.0.1.
        address = ip_address(text)
    except ValueError:
        raise ValueError(f"Write {text[:80]!r} as four decimal numbers, without leading zeros.") from None
    length = address.max_prefixlen if bits is None else int(bits)
    if length > address.max_prefixlen:
        raise ValueError(f"An IPv{address.version} range has at most /{address.max_prefixlen}.")
    network = ip_network((address, length), strict=False)
    if network.network_address != address:
        raise ValueError(f"{address}/{length} is not the start of its range. Write {network}, or {address} alone.")
    return ip_network((address.packed[-4:], length - 96)) if address in MAPPED else network
