"""Load the certificates and private keys in a PEM, PKCS #12 or DER file."""

import base64
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from cryptography import x509
from cryptography.exceptions import InternalError, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import pkcs12

from apps.core.errors import Invalid
from apps.identities.certificate_files.reader import PassphraseRequired

PARSE_ERRORS = (ValueError, UnsupportedAlgorithm, InternalError, x509.InvalidVersion)

_BEGIN = "-----BEGIN "
_PEM_BLOCK = re.compile(r"(?P<label>[A-Z0-9 ]{1,40})-----(?P<body>.*?)-----END (?P=label)-----", re.DOTALL)
_ENCRYPTION_HEADERS = re.compile(r"\s*(Proc-Type: *4,ENCRYPTED)\s+(DEK-Info: *\S+)")
_PKCS12_START = re.compile(rb"\x30(\x80|\x81.|\x82..|\x83...|[\0-\x7f])\x02\x01\x03", re.DOTALL)
"""A SEQUENCE of any length, whose first member is the version, 3."""
_PKCS12_KEY_BAG = bytes.fromhex("060b2a864886f70d010c0a0102")
"""The object identifier of pkcs8ShroudedKeyBag."""


@dataclass
class FileContents:
    certificates: list[x509.Certificate] = field(default_factory=list)
    keys: list[PrivateKeyTypes] = field(default_factory=list)


def load_file(data: bytes, passphrase: bytes) -> FileContents:
    """Load a file, which may also be in base64. Raise ValueError if it is malformed, and Invalid for the passphrase."""
    with suppress(ValueError):
        data = _decode_base64(_decode_text(data))
    if not data:
        raise ValueError("The file is empty.")
    if _PKCS12_START.match(data):
        return _load_pkcs12(data, passphrase)
    if _BEGIN in (text := _decode_text(data)):
        return _load_pem(text, passphrase)
    with suppress(*PARSE_ERRORS):
        return FileContents(certificates=[x509.load_der_x509_certificate(data)])
    with suppress(ValueError):
        return FileContents(keys=[_load_key(serialization.load_der_private_key, data, passphrase)])
    raise ValueError("The file is not PEM, which has a line such as -----BEGIN CERTIFICATE-----, or PKCS #12.")


def _decode_text(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), "replace")  # Windows PowerShell redirects output as UTF-16


def _decode_base64(text: str) -> bytes:
    return base64.b64decode("".join(text.split()), validate=True)


def _load_pem(text: str, passphrase: bytes) -> FileContents:
    """Skip the text between blocks, and other kinds of block. Line breaks may have become spaces or `\\n`."""
    contents = FileContents()
    preamble, *parts = re.sub(r"\\[rn]", "\n", text).split(_BEGIN)
    _reject_stray_end(preamble, 1)
    for number, part in enumerate(parts, 1):
        if not (block := _PEM_BLOCK.match(part)):
            raise ValueError(f"PEM block {number} has no END line that matches its BEGIN line. It may be cut short.")
        _reject_stray_end(part[block.end() :], number + 1)
        label, body = block.groups()
        try:
            if label in ("CERTIFICATE", "X509 CERTIFICATE"):
                contents.certificates.append(x509.load_der_x509_certificate(_decode_base64(body)))
            elif label.endswith("PRIVATE KEY"):
                pem = _format_key_block(label, body)
                contents.keys.append(_load_key(serialization.load_pem_private_key, pem, passphrase))
        except PARSE_ERRORS:
            raise ValueError(
                f"PEM block {number} ({label}) is damaged, or in a format that is not supported."
            ) from None
    return contents


def _reject_stray_end(text: str, number: int) -> None:
    if "-----END " in text:
        raise ValueError(f"PEM block {number} has no BEGIN line, or that line does not start with five hyphens.")


def _format_key_block(label: str, body: str) -> bytes:
    headers = ""
    if match := _ENCRYPTION_HEADERS.match(body):
        headers, body = f"{match[1]}\n{match[2]}\n\n", body[match.end() :]
    return f"{_BEGIN}{label}-----\n{headers}{''.join(body.split())}\n-----END {label}-----\n".encode()


def _load_key(
    load: Callable[[bytes, bytes | None], PrivateKeyTypes], data: bytes, passphrase: bytes
) -> PrivateKeyTypes:
    """Load a private key. The passphrase is ignored if the key is not encrypted."""
    try:
        return load(data, None)
    except TypeError:  # the key is encrypted
        pass
    except PARSE_ERRORS as error:
        raise ValueError from error
    try:
        return load(data, passphrase)
    except (TypeError, *PARSE_ERRORS):
        raise _build_passphrase_error("private key", passphrase) from None


def _load_pkcs12(data: bytes, passphrase: bytes) -> FileContents:
    if data.count(_PKCS12_KEY_BAG) > 1:  # the library would return the first key alone
        raise ValueError("The PKCS #12 file has several private keys. Export only the one to use.")
    for password in dict.fromkeys([passphrase, b""]):
        try:
            key, certificate, others = pkcs12.load_key_and_certificates(data, password)
        except PARSE_ERRORS as error:
            if "deserialize" in str(error):
                raise ValueError("The PKCS #12 file is damaged or cut short.") from None
        else:
            return FileContents([certificate, *others] if certificate else others, [key] if key else [])
    raise _build_passphrase_error("PKCS #12 file", passphrase)


def _build_passphrase_error(what: str, passphrase: bytes) -> Invalid:
    if passphrase:
        return Invalid(f"The passphrase is wrong, or the {what} is damaged or uses a rare cipher.", "passphrase")
    return PassphraseRequired(f"The {what} is encrypted. Give its passphrase.", "passphrase")
