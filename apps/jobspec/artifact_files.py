"""The content of a large artifact, which stays in a file until it is stored."""

import io
import os
import weakref
from typing import IO, Any

IN_MEMORY_BYTES = 1024 * 1024
"""A file of up to this size is read into memory, so that a job with many small downloads holds no descriptors."""


class ArtifactFile:
    """An open file that has been unlinked. Its disk space is freed when it is closed or the worker exits."""

    def __init__(self, file: IO[bytes], size: int) -> None:
        self._file = file
        self._size = size
        self.close = weakref.finalize(self, file.close)

    def __len__(self) -> int:
        return self._size

    def read_at(self, offset: int, size: int) -> bytes:
        size = min(size, self._size - offset)
        if size <= 0:
            return b""
        if not (data := os.pread(self._file.fileno(), size, offset)):
            raise OSError("The artifact's file was truncated before it was stored")
        return data


ArtifactContent = bytes | ArtifactFile


def take_content(file: IO[bytes], size: int) -> ArtifactContent:
    """Take over an open file, and return its first `size` bytes as an artifact's content."""
    if size > IN_MEMORY_BYTES:
        return ArtifactFile(file, size)
    with file:
        return file.read(size)


def open_content(content: ArtifactContent) -> IO[bytes]:
    """Return a seekable reader with a position of its own, so that a failed upload can be tried again."""
    return io.BytesIO(content) if isinstance(content, bytes) else io.BufferedReader(_ArtifactReader(content))


class _ArtifactReader(io.RawIOBase):
    def __init__(self, file: ArtifactFile) -> None:
        self._file = file
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: len(self._file)}[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._file.read_at(self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
