"""The backup file format: two plain-text lines, then encrypted frames. Every released format must stay readable."""

import hashlib
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import IO, Any, Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from apps.configuration.backups.passphrases import EncryptedKeys
from apps.core.errors import Conflict, Invalid
from apps.fleet.encryption_keys import fingerprint

FORMAT = 1
CHUNK_BYTES = 2**20
_MAX_FRAME_BYTES = 2 * CHUNK_BYTES
_MAX_HEADER_BYTES = 2**16
_ENTRY_FRAME, _DATA_FRAME, _END_FRAME = b"E", b"D", b"Z"


class BackupDamaged(Invalid):
    code = "backup_damaged"

    def __init__(self, how: str) -> None:
        super().__init__(f"The backup is damaged: {how}. Copy it again, as binary, or use another.")


class BackupTooNew(Conflict):
    code = "backup_newer"


class KeysMissing(Conflict):
    code = "keys_missing"


class EntryType(Enum):
    """The types of archive entry, in the order in which they are written."""

    MANIFEST = "manifest"
    TABLE = "table"
    FILE = "file"
    FUNCTION = "function"
    BROWSER = "browser"


@dataclass(frozen=True)
class SystemKeys:
    secret: str = field(repr=False)
    encryption: list[str] = field(repr=False)
    """Newest first."""

    def encrypt(self, passphrase: str) -> EncryptedKeys:
        return EncryptedKeys.encrypt(json.dumps(asdict(self)).encode(), passphrase)

    @classmethod
    def decrypt(cls, encrypted: EncryptedKeys, passphrase: str) -> Self:
        return cls(**json.loads(encrypted.decrypt(passphrase)))


class BackupHeader(BaseModel):
    """The file's second line, which is not encrypted. Keys appear only as fingerprints."""

    loadline: str
    created_at: AwareDatetime
    secret_key: str
    encryption_keys: list[str] = Field(min_length=1)
    """The first one and the secret key encrypt the file. Stored values may be encrypted with any of them."""
    keys_were_in: list[str]
    salt: str = Field(default_factory=lambda: os.urandom(32).hex())
    encrypted_keys: EncryptedKeys | None = None
    """The system's keys, if the backup was made with a passphrase."""

    def find_missing_key(self, keys: SystemKeys) -> str | None:
        """Name the kind of key that the backup needs and `keys` lacks, if there is one."""
        if fingerprint(keys.secret) != self.secret_key:
            return "secret key"
        if not set(self.encryption_keys) <= {fingerprint(key) for key in [*keys.encryption, keys.secret]}:
            return "encryption keys"
        return None


def _derive_cipher(head: bytes, header: BackupHeader, keys: SystemKeys) -> AESGCM:
    if missing := header.find_missing_key(keys):
        raise _keys_missing_error(missing, header)
    by_fingerprint = {fingerprint(key): key for key in [*keys.encryption, keys.secret]}
    material = b"\0".join(key.encode() for key in (keys.secret, by_fingerprint[header.encryption_keys[0]]))
    # The salt is a hash of the plain-text lines, so each file has its own key, and editing them makes decryption fail.
    return AESGCM(HKDF(hashes.SHA256(), 32, hashlib.sha256(head).digest(), b"loadline backup").derive(material))


def _keys_missing_error(what: str, header: BackupHeader) -> KeysMissing:
    places = " and ".join(repr(place[:300]) for place in header.keys_were_in[:2])
    if header.encrypted_keys:
        advice = "It holds them under a passphrase: set LOADLINE_BACKUP_PASSPHRASE, or use a terminal. Or add"
    else:
        advice = "It was made without a passphrase. Add"
    return KeysMissing(
        f"This backup opens only with the {what} of the system that made it, which had its keys in {places}. "
        f"{advice} --keys FOLDER, with that system's data folder or a copy of its files secret-key and "
        "encryption-keys; or set LOADLINE_SECRET_KEY and LOADLINE_ENCRYPTION_KEYS as they were then."
    )


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


class ArchiveWriter:
    def __init__(self, out: IO[bytes], header: BackupHeader, keys: SystemKeys) -> None:
        head = f"Loadline backup, format {FORMAT}\n{header.model_dump_json(exclude_none=True)}\n".encode()
        if len(head) > _MAX_HEADER_BYTES:
            raise Invalid("There are too many encryption keys to fit in a backup. Remove those that are not in use.")
        self._out, self._cipher, self._numbers = out, _derive_cipher(head, header, keys), itertools.count()
        out.write(head)
        self.bytes = len(head)

    def add(self, entry_type: EntryType, name: str, content: Iterable[bytes], **metadata: Any) -> None:
        self._write_frame(_ENTRY_FRAME, json.dumps({"part": entry_type.value, "name": name, **metadata}).encode())
        for data in content:
            for offset in range(0, len(data), CHUNK_BYTES):
                self._write_frame(_DATA_FRAME, data[offset : offset + CHUNK_BYTES])

    def finish(self) -> None:
        self._write_frame(_END_FRAME, b"")
        self._out.flush()

    def _write_frame(self, frame_type: bytes, payload: bytes) -> None:
        encrypted = self._cipher.encrypt(next(self._numbers).to_bytes(12), frame_type + payload, None)
        self._out.write(len(encrypted).to_bytes(4) + encrypted)
        self.bytes += 4 + len(encrypted)


@dataclass(frozen=True)
class ArchiveEntry:
    type: EntryType
    name: str
    metadata: dict[str, Any]
    content: Iterator[bytes]
    """Read it before requesting the next entry, which skips whatever is left."""


def read_header(source: IO[bytes]) -> tuple[BackupHeader, bytes]:
    """Read the two plain lines. Return the header, which is not yet authenticated, and the lines' bytes."""
    first = source.readline(100)
    if not (match := re.match(rb"Loadline backup, format (\d+)", first)):
        raise Invalid(
            f"This is not a backup that `loadline backup` wrote{'' if first else ': it is empty'}. "
            "If it has been compressed or encoded since, undo that first."
        )
    if (number := int(match[1])) > FORMAT:
        raise BackupTooNew(f"The backup has format {number}, and this Loadline reads up to {FORMAT}. Upgrade Loadline.")
    second = source.readline(_MAX_HEADER_BYTES)
    try:
        return BackupHeader.model_validate_json(second), first + second
    except ValidationError:
        raise BackupDamaged("its second line cannot be read") from None


class ArchiveReader:
    """Read an archive, authenticating each frame. The file is known to be complete only once `entries` is exhausted."""

    def __init__(self, source: IO[bytes], keys: SystemKeys | Callable[[BackupHeader], SystemKeys]) -> None:
        """`keys` may be a function that finds them from the header, because a pipe can be read only once."""
        self.header, head = read_header(source)
        self.keys = keys(self.header) if callable(keys) else keys
        self._source, self._cipher = source, _derive_cipher(head, self.header, self.keys)
        self._numbers, self._offset = itertools.count(), len(head)
        self._read_frame()

    def entries(self) -> Iterator[ArchiveEntry]:
        while self._frame_type == _ENTRY_FRAME:
            metadata = json.loads(self._payload)
            self._read_frame()
            try:
                entry_type = EntryType(metadata.pop("part"))
            except ValueError:
                raise BackupTooNew(
                    "The backup holds something that this Loadline does not know. Upgrade Loadline."
                ) from None
            yield ArchiveEntry(entry_type, validate_entry_name(metadata.pop("name")), metadata, self._iter_content())
            while self._frame_type == _DATA_FRAME:
                self._read_frame()
        if self._frame_type != _END_FRAME or self._source.read(1):
            raise BackupDamaged("something follows its end")

    def _iter_content(self) -> Iterator[bytes]:
        while self._frame_type == _DATA_FRAME:
            payload = self._payload
            self._read_frame()
            yield payload

    def _read_frame(self) -> None:
        altered = BackupDamaged(f"it has been altered near byte {self._offset:,}")
        if (length := int.from_bytes(self._read(4))) > _MAX_FRAME_BYTES:
            raise altered
        try:
            frame = self._cipher.decrypt(next(self._numbers).to_bytes(12), self._read(length), None)
        except InvalidTag:
            raise altered from None
        self._frame_type, self._payload = frame[:1], frame[1:]

    def _read(self, count: int) -> bytes:
        data = self._source.read(count)
        self._offset += len(data)
        if len(data) < count:
            raise BackupDamaged(f"it is cut short, after {self._offset:,} bytes")
        return data


def validate_entry_name(name: str) -> str:
    """Return the name, or raise Invalid if it could escape its folder when used as a path."""
    if {"", ".", ".."} & set(name.replace("\\", "/").split("/")) or "\0" in name:
        raise Invalid(f"A backup cannot hold {name[:200]!r}, which is not a path inside its folder.")
    return name
