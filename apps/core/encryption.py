"""Encryption at rest, with AES-256-GCM.

`place` describes where a value is stored. It is the associated data, so a value copied elsewhere does not decrypt.
"""

import functools
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import zstandard
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from django.conf import settings

from apps.core.errors import Refusal

Binary = bytes | memoryview

_FORMAT = b"\x01"
_NONCE_BYTES = 12


class CannotDecrypt(Refusal):
    status, code = 409, "cannot_decrypt"


def encrypt(text: str, place: str) -> bytes:
    return _encrypt(_system_ciphers()[0], text.encode(), place)


def decrypt(encrypted: Binary, place: str) -> str:
    return _decrypt(_system_ciphers(), encrypted, place).decode()


def reencrypt(encrypted: Binary, place: str) -> bytes:
    """Return the same content, encrypted with the system's newest key."""
    ciphers = _system_ciphers()
    return _encrypt(ciphers[0], _decrypt(ciphers, encrypted, place), place)


class DataKey:
    """A random key for one record, which is stored beside it, encrypted with the system's key.

    This is envelope encryption: a key rotation rewrites this small key, and not the record's content.
    """

    def __init__(self, key: bytes) -> None:
        self._key, self._cipher = key, AESGCM(key)

    @classmethod
    def generate(cls) -> Self:
        return cls(AESGCM.generate_key(256))

    @classmethod
    def unwrap(cls, wrapped: Binary, place: str) -> Self:
        return cls(_decrypt(_system_ciphers(), wrapped, place))

    def wrap(self, place: str) -> bytes:
        """Return this key, encrypted with the system's newest key."""
        return self.wrap_all([self], place)[0]

    @staticmethod
    def wrap_all(keys: Sequence["DataKey"], place: str) -> list[bytes]:
        """Wrap several keys, with one read of the system's keys."""
        cipher = _system_ciphers()[0]
        return [_encrypt(cipher, key._key, place) for key in keys]

    def encrypt(self, content: Binary, place: str) -> bytes:
        """Compress the content and encrypt it. PostgreSQL cannot compress it afterwards."""
        return _encrypt(self._cipher, zstandard.compress(content, level=1), place)

    def decrypt(self, encrypted: Binary, place: str) -> bytes:
        return zstandard.decompress(_decrypt([self._cipher], encrypted, place))


def _system_ciphers() -> list[AESGCM]:
    """Return the system's keys, newest first. The secret key is the oldest, and the only one before a rotation."""
    return [_derive_cipher(key) for key in [*settings.ENCRYPTION_KEYS(), settings.SECRET_KEY]]


@functools.cache
def _derive_cipher(key: str) -> AESGCM:
    return AESGCM(HKDF(hashes.SHA256(), 32, None, b"loadline at rest").derive(key.encode()))


def _encrypt(cipher: AESGCM, content: bytes, place: str) -> bytes:
    nonce = os.urandom(_NONCE_BYTES)
    return _FORMAT + nonce + cipher.encrypt(nonce, content, place.encode())


def _decrypt(ciphers: list[AESGCM], encrypted: Binary, place: str) -> bytes:
    body = memoryview(encrypted)[len(_FORMAT) :]
    for cipher in ciphers:
        with suppress(InvalidTag):
            return cipher.decrypt(body[:_NONCE_BYTES], body[_NONCE_BYTES:], place.encode())
    raise CannotDecrypt(f"No encryption key here opens the stored {place}. Every host needs the same keys.")
