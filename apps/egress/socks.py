"""SOCKS5 (RFC 1928 and 1929): the server side for the browser, and the client side for a route's proxy."""

from enum import IntEnum
from ipaddress import ip_address

from apps.egress.guarded_socket import Stream
from apps.egress.proxy_url import Proxy
from apps.egress.url_parsing import Target

_VERSION = 5
_NO_LOGIN, _PASSWORD, _NO_METHOD = 0, 2, 0xFF
_CONNECT = 1
_IPV4, _NAME, _IPV6 = 1, 3, 4


class Reply(IntEnum):
    SUCCEEDED = 0
    FAILED = 1
    NOT_ALLOWED = 2
    CONNECTION_REFUSED = 5
    TIMED_OUT = 6
    COMMAND_NOT_SUPPORTED = 7


class ProtocolError(Exception):
    """The peer does not speak SOCKS5, or asks for something other than a TCP connection."""


class AuthenticationFailed(Exception):
    pass


async def read_request(browser: Stream) -> tuple[str, int]:
    """Do the server's handshake, and return the host and port that the client requests."""
    methods = await browser.read_exactly(await _read_after_version(browser))
    if _NO_LOGIN not in methods:
        await browser.write(bytes([_VERSION, _NO_METHOD]))
        raise ProtocolError
    await browser.write(bytes([_VERSION, _NO_LOGIN]))
    command = await _read_after_version(browser)
    destination = await _read_host_and_port(browser)
    if command != _CONNECT:
        await send_reply(browser, Reply.COMMAND_NOT_SUPPORTED)
        raise ProtocolError
    return destination


async def send_reply(browser: Stream, reply: Reply) -> None:
    await browser.write(bytes([_VERSION, reply, 0, _IPV4]) + bytes(6))


async def request_connection(sock: Stream, proxy: Proxy, target: Target) -> int:
    """Authenticate with a proxy and request a connection. Return the proxy's reply code."""
    methods = [_NO_LOGIN, _PASSWORD] if proxy.username else [_NO_LOGIN]
    await sock.write(bytes([_VERSION, len(methods), *methods]))
    method = await _read_after_version(sock)
    if method not in methods:
        raise AuthenticationFailed
    if method == _PASSWORD:
        await sock.write(b"\x01" + _length_prefixed(proxy.username) + _length_prefixed(proxy.password))
        if (await sock.read_exactly(2))[1]:
            raise AuthenticationFailed
    if isinstance(target.host, str):
        host = bytes([_NAME]) + _length_prefixed(target.host)
    else:
        host = bytes([_IPV4 if target.host.version == 4 else _IPV6]) + target.host.packed
    await sock.write(bytes([_VERSION, _CONNECT, 0]) + host + target.port.to_bytes(2))
    reply = await _read_after_version(sock)
    if reply == Reply.SUCCEEDED:
        await _read_host_and_port(sock)
    return reply


async def _read_after_version(sock: Stream) -> int:
    version, value = await sock.read_exactly(2)
    if version != _VERSION:
        raise ProtocolError
    return value


async def _read_host_and_port(sock: Stream) -> tuple[str, int]:
    _, address_type = await sock.read_exactly(2)
    if address_type == _NAME:
        [size] = await sock.read_exactly(1)
        host = (await sock.read_exactly(size)).decode(errors="replace")
    elif address_type in (_IPV4, _IPV6):
        host = str(ip_address(await sock.read_exactly(4 if address_type == _IPV4 else 16)))
    else:
        raise ProtocolError
    return host, int.from_bytes(await sock.read_exactly(2))


def _length_prefixed(text: str) -> bytes:
    data = text.encode()
    return bytes([len(data)]) + data
