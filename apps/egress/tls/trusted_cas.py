"""Reads a route's `trusted_cas`: certificates in PEM format, as people paste them."""

import base64
import hashlib
import re
import ssl
from collections.abc import Iterator

from apps.egress.tls.certificate_details import read_details

MAX_LENGTH = 500_000

_MARKER = re.compile(r"-----(BEGIN|END) ([A-Z0-9 #.]{1,40})-----")
# A line break may have become `\n` on its way through an environment variable or a YAML scalar.
_WHITESPACE = re.compile(r"\s|\\[nr]")
_CONVERSIONS = {
    "PKCS7": " Convert it with `openssl pkcs7 -print_certs -in FILE`.",
    "TRUSTED CERTIFICATE": " Convert it with `openssl x509 -in FILE`.",
}


def has_private_key(text: str) -> bool:
    return "PRIVATE KEY" in text


def normalize(text: str) -> str:
    """Return only the certificates, each once, in standard PEM. No error quotes the text, which may hold a key."""
    return "".join(map(ssl.DER_cert_to_PEM_cert, parse(text)))


def parse(text: str) -> list[bytes]:
    """Return the distinct certificates in DER format. Text between them, such as openssl prints, is ignored."""
    if has_private_key(text):
        raise ValueError("This contains a private key. Remove it, and give only certificates.")
    certificates = [_decode(number, body) for number, body in enumerate(_iter_bodies(text), 1)]
    if text.strip() and not certificates:
        raise ValueError(
            f"No certificate was found. Give the text of a PEM file, from {ssl.PEM_HEADER} to {ssl.PEM_FOOTER}, and "
            "not its name. Convert a binary file with `openssl x509 -inform der -in FILE`."
        )
    return list(dict.fromkeys(certificates))


def describe(text: str) -> list[str]:
    """Return a line for each certificate, with its subject, its expiry date and the start of its fingerprint."""
    lines = []
    for der in parse(text):
        facts = (
            f"{details.subject}, valid until {details.not_after:%Y-%m-%d}, " if (details := read_details(der)) else ""
        )
        lines.append(f"{facts}SHA-256 {hashlib.sha256(der).digest()[:8].hex(':').upper()}")
    return lines


def _iter_bodies(text: str) -> Iterator[str]:
    markers = list(_MARKER.finditer(text))
    for number, index in enumerate(range(0, len(markers), 2), 1):
        begin, end = markers[index], markers[index + 1] if index + 1 < len(markers) else None
        if (label := begin[2]) != "CERTIFICATE":
            raise ValueError(f"Block {number} is a {label}, not a CERTIFICATE.{_CONVERSIONS.get(label, '')}")
        if begin[0] != ssl.PEM_HEADER:
            raise ValueError(f"Certificate {number} does not begin with {ssl.PEM_HEADER}.")
        if end is None or end[0] != ssl.PEM_FOOTER:
            raise ValueError(f"Certificate {number} does not end with {ssl.PEM_FOOTER}. It may have been cut off.")
        yield text[begin.end() : end.start()]
    # A certificate with two damaged markers would otherwise be skipped like a comment.
    if re.search(r"(BEGIN|END)\s+CERTIFICATE", _MARKER.sub("", text)):
        raise ValueError(f"A BEGIN or END line is damaged. Each has five hyphens on both sides: {ssl.PEM_HEADER}.")


def _decode(number: int, body: str) -> bytes:
    try:
        der = base64.b64decode(_WHITESPACE.sub("", body), validate=True)
    except ValueError:
        raise ValueError(f"Certificate {number} is not valid base64. Characters are missing or were changed.") from None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=der)
    except (ssl.SSLError, ValueError):
        raise ValueError(f"Certificate {number} is not an X.509 certificate. Lines may be missing.") from None
    return der
