"""Builds the `ssl` contexts that verify sites and proxies. Loading certificates is slow, so call these in a thread."""

import os
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache

import certifi

from apps.egress.tls.client_certificate import ClientCertificate

# Chromium's cipher suites for TLS 1.2. Python's defaults leave out the older ones, which many appliances still need.
_CIPHERS = "@SECLEVEL=2:ECDHE+AESGCM:ECDHE+CHACHA20:ECDHE+AES+SHA1:kRSA+AESGCM:AES128-SHA:AES256-SHA"
_OP_LEGACY_SERVER_CONNECT = 0x4  # `ssl` names it from Python 3.12


@lru_cache(maxsize=16)
def get_client_context(
    trusted_cas: str, certificate: ClientCertificate | None = None, *, with_public_cas: bool = False
) -> ssl.SSLContext:
    """Return a context that checks a server's chain, dates and name, and otherwise accepts what Chromium does."""
    context = _create_context()
    if with_public_cas:
        context.load_verify_locations(certifi.where())
    add_trusted_cas(context, trusted_cas)
    if certificate:
        context.post_handshake_auth = True
        load_key_pair(context, certificate.chain_pem.encode(), certificate.key_pem.encode())
    return context


@cache
def get_inspection_context() -> ssl.SSLContext:
    """Return a context that verifies nothing, to read a certificate for a message. No data may be sent with it."""
    context = _create_context()
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def _create_context() -> ssl.SSLContext:
    # `create_default_context` would trust the machine's authorities, and refuses many private ones from Python 3.13.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.hostname_checks_common_name = False
    context.set_ciphers(_CIPHERS)
    context.options |= _OP_LEGACY_SERVER_CONNECT  # for servers, and proxies that inspect TLS, without RFC 5746
    return context


def add_trusted_cas(context: ssl.SSLContext, trusted_cas: str) -> None:
    """Trust each certificate by itself, whether it is a root, an intermediate or a server's own."""
    if trusted_cas:
        context.load_verify_locations(cadata=trusted_cas)
        context.verify_flags = (context.verify_flags | ssl.VERIFY_X509_PARTIAL_CHAIN) & ~ssl.VERIFY_X509_STRICT


def load_key_pair(context: ssl.SSLContext, chain_pem: bytes, key_pem: bytes) -> None:
    """Load a certificate and its key without writing them to disk. `ssl` takes only paths, so it is given pipes."""
    with _pipe_with(chain_pem) as chain_path, _pipe_with(key_pem) as key_path:
        context.load_cert_chain(chain_path, key_path, password=b"")  # without a password OpenSSL might prompt for one


@contextmanager
def _pipe_with(data: bytes) -> Iterator[str]:
    """Yield the path of a pipe that gives this data. A thread writes it, since it may not fit in the pipe's buffer."""

    def write() -> None:
        with suppress(BrokenPipeError), writer:
            writer.write(data)

    read_end, write_end = os.pipe()
    with os.fdopen(read_end, "rb"):
        writer = os.fdopen(write_end, "wb")
        threading.Thread(target=write, daemon=True).start()
        yield f"/dev/fd/{read_end}"
