"""Classifies IP addresses as public, private or special, since the ranges of `ipaddress` vary by Python version."""

from collections.abc import Iterable
from enum import Enum, auto
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

LOOPBACKS: tuple[Address, ...] = (IPv4Address("127.0.0.1"), IPv6Address("::1"))
MAPPED = IPv6Network("::ffff:0:0/96")
_NAT64 = IPv6Network("64:ff9b::/96")
_GLOBAL_UNICAST = IPv6Network("2000::/3")

_SPECIAL = [
    ip_network(text)
    for text in (
        "0.0.0.0/8",  # connecting to 0.0.0.0 reaches this machine
        "169.254.0.0/16",  # link-local, with most clouds' metadata services
        "100.100.100.200/32",  # Alibaba's metadata service
        "168.63.129.16/32",  # Azure's host agent, at an address that looks public
        "192.0.0.0/24",  # protocol assignments, with Oracle's metadata service
        "192.88.99.0/24",  # 6to4 relays
        "224.0.0.0/4",  # multicast
        "255.255.255.255/32",
        "64:ff9b:1::/48",  # local NAT64: the IPv4 address can sit at any of several offsets
        "2001::/23",  # protocol assignments, with Teredo
        "2002::/16",  # 6to4
        "fd00:ec2::/32",  # Amazon's metadata service
        "fd20:ce::254/128",  # Google's
    )
]
_PRIVATE = [
    ip_network(text)
    for text in (
        "10.0.0.0/8",
        "100.64.0.0/10",  # carrier-grade NAT
        "127.0.0.0/8",
        "172.16.0.0/12",
        "192.0.2.0/24",  # documentation
        "192.168.0.0/16",
        "198.18.0.0/15",  # benchmarking
        "198.51.100.0/24",  # documentation
        "203.0.113.0/24",  # documentation
        "240.0.0.0/4",  # reserved, and used inside some clusters
        "::1/128",
        "2001:db8::/32",  # documentation
        "3fff::/20",  # documentation
        "fc00::/7",
        "fec0::/10",
    )
]


class AddressScope(Enum):
    PUBLIC = auto()
    PRIVATE = auto()
    SPECIAL = auto()
    """No site is hosted here. A name that resolves here is a mistake or an attack, so listing it does not allow it."""


def parse_address(text: str) -> Address:
    """Parse an IP address. An IPv4-mapped address is returned as the IPv4 address that a socket would reach."""
    address = ip_address(text.partition("%")[0])
    return _last_32_bits(address) if address in MAPPED else address


def get_scope(address: Address) -> AddressScope:
    if address in _NAT64:
        # On an IPv6-only network this is how every IPv4 site resolves.
        return AddressScope.PUBLIC if get_scope(_last_32_bits(address)) is AddressScope.PUBLIC else AddressScope.SPECIAL
    if _is_in_any(address, _SPECIAL):
        return AddressScope.SPECIAL
    if _is_in_any(address, _PRIVATE):
        return AddressScope.PRIVATE
    return AddressScope.PUBLIC if address.version == 4 or address in _GLOBAL_UNICAST else AddressScope.SPECIAL


def get_effective_address(address: Address) -> Address:
    """Return where a connection really goes: the IPv4 address in a NAT64 or tunnel address, or loopback for zeros."""
    if int(address) == 0:
        return LOOPBACKS[address.version == 6]
    if isinstance(address, IPv4Address):
        return address
    if address in _NAT64:
        return _last_32_bits(address)
    return address.teredo[1] if address.teredo else address.sixtofour or address


def _last_32_bits(address: Address) -> IPv4Address:
    return IPv4Address(address.packed[-4:])


def _is_in_any(address: Address, networks: Iterable[Network]) -> bool:
    return any(address in network for network in networks)
