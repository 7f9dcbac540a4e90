"""Encryption at rest. A value is sealed for one place, and does not open if it is copied to another."""

import os
from contextlib import suppress

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from django.conf import settings

from apps.core.errors import Refusal

_FORMAT = b"\x01"
_NONCE_BYTES = 12


class CannotDecrypt(Refusal):
    status, code = 409, "cannot_decrypt"


def _ciphers() -> list[AESGCM]:
    """Newest first. The secret key is the oldest, and the only one until the first rotation."""
    return [
        AESGCM(HKDF(hashes.SHA256(), 32, None, b"loadline at rest").derive(key.encode()))
        for key in [*settings.ENCRYPTION_KEYS(), settings.SECRET_KEY]
    ]


def seal(text: str, place: str) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return _FORMAT + nonce + _ciphers()[0].encrypt(nonce, text.encode(), place.encode())


def unseal(sealed: bytes | memoryview, place: str) -> str:
    body = bytes(sealed).removeprefix(_FORMAT)
    for cipher in _ciphers():
        with suppress(InvalidTag):
            return cipher.decrypt(body[:_NONCE_BYTES], body[_NONCE_BYTES:], place.encode()).decode()
    raise CannotDecrypt(f"No encryption key here opens the stored {place}. Every host needs the same keys.")
