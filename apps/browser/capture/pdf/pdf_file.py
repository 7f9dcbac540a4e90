"""Reads and changes single dictionaries of a PDF that Chromium has written, without parsing the rest of the file.

A general PDF library reads every object before it writes one, which takes seconds for a long tagged PDF. Chromium's
files have one cross-reference table and no object streams, so an object can be found by its number.
"""

import re

from apps.browser.failures import BrowserError

STRING = rb"(?:\((?:\\.|[^\\)])*+\)|<[0-9A-Fa-f]*+>)"
"""A pattern for a literal or a hexadecimal string. Chromium escapes every parenthesis in a literal."""

_TRAILER = re.compile(rb"trailer\s*<<(.*)>>\s*startxref\s+(\d+)\s+%%EOF\s*\Z", re.S)
_XREF = re.compile(rb"xref\s+0 \d+\s+")
_XREF_ENTRY_BYTES = 20
_DICTIONARY = re.compile(rb"\d+ 0 obj\s*<<(.*?)>>\nendobj\n", re.S)
_ESCAPE = re.compile(rb"\\([0-7]{1,3}|.)", re.S)
_UNKNOWN_STRUCTURE = "The browser's PDF has a structure that Loadline cannot update."


class PdfFile:
    def __init__(self, data: bytes) -> None:
        self._data = bytearray(data)
        trailer = _TRAILER.match(data, max(0, data.rfind(b"trailer")))
        if not trailer or not (xref := _XREF.match(data, int(trailer[2]))):
            raise BrowserError(_UNKNOWN_STRUCTURE)
        self.trailer = trailer[1]
        self._xref_offset, self._entries_offset = xref.span()
        self._updated: dict[int, bytes] = {}

    def read(self, number: int) -> bytes:
        """Return the entries of the dictionary that has this object number."""
        return self._updated[number] if number in self._updated else bytes(self._find(number)[1])

    def follow(self, dictionary: bytes, *keys: str) -> int:
        """Follow a path of references from a dictionary. Return the last object's number, or 0 if a key is missing."""
        entries = re.sub(STRING, b"", dictionary)
        if not (reference := re.search(rb"/%b (\d+) 0 R" % keys[0].encode(), entries)):
            return 0
        return self.follow(self.read(int(reference[1])), *keys[1:]) if keys[1:] else int(reference[1])

    def count_pages(self) -> int:
        count = re.search(rb"/Count (\d+)", self.read(self.follow(self.trailer, "Root", "Pages")))
        return int(count[1]) if count else 0

    def get_text(self, number: int, key: str) -> str:
        entry = _find_text(self.read(number), key)
        return decode_text(entry[2]) if entry else ""

    def set_text(self, number: int, key: str, text: str) -> None:
        """Set a text entry, or remove it if the text is empty. The previous text does not remain in the file."""
        if text == self.get_text(number, key):
            return
        original = self._find(number)
        if entry := _find_text(original[1], key):
            start, end = (original.start(1) + offset for offset in entry.span())
            self._data[start:end] = b" " * (end - start)  # the same length, so that every object keeps its offset
        if entry := _find_text(dictionary := self._updated.get(number, b""), key):
            self._updated[number] = dictionary[: entry.start()] + dictionary[entry.end() :]
        if text:
            self.add_entry(number, b"/%b %b" % (key.encode(), encode_text(text)))

    def add_entry(self, number: int, entry: bytes) -> None:
        self._updated[number] = self.read(number) + b"\n" + entry

    def to_bytes(self) -> bytes:
        """Return the file, with the changed dictionaries appended as an incremental update (ISO 32000-1, 7.5.6)."""
        if not self._updated:
            return bytes(self._data)
        objects, xref, offset = [], [b"xref\n0 1\n0000000000 65535 f \n"], len(self._data)
        for number, dictionary in sorted(self._updated.items()):
            xref.append(b"%d 1\n%010d 00000 n \n" % (number, offset))
            objects.append(b"%d 0 obj\n<<%b>>\nendobj\n" % (number, dictionary))
            offset += len(objects[-1])
        trailer = b"trailer\n<<%b\n/Prev %d>>\nstartxref\n%d\n%%%%EOF\n" % (self.trailer, self._xref_offset, offset)
        return b"".join([self._data, *objects, *xref, trailer])

    def _find(self, number: int) -> re.Match[bytes]:
        entry = self._entries_offset + number * _XREF_ENTRY_BYTES
        if not (number and (found := _DICTIONARY.match(self._data, int(self._data[entry : entry + 10])))):
            raise BrowserError(_UNKNOWN_STRUCTURE)
        return found


def _find_text(dictionary: bytes, key: str) -> re.Match[bytes] | None:
    # Each string is matched as a whole, so that nothing in one is taken for a key.
    entries = re.finditer(rb"/(\w+) (%b)" % STRING, dictionary, re.S)
    return next((entry for entry in entries if entry[1] == key.encode()), None)


def decode_text(string: bytes) -> str:
    """Decode a text string. Chromium writes ASCII as it is, and anything else as UTF-16."""
    if string.startswith(b"<"):
        data = bytes.fromhex(string[1:-1].decode())
    else:
        data = _ESCAPE.sub(lambda match: bytes([int(match[1], 8)]) if match[1].isdigit() else match[1], string[1:-1])
    return data.decode("utf-16" if data.startswith(b"\xfe\xff") else "utf-8", "replace")


def encode_text(text: str) -> bytes:
    """Encode a text as a hexadecimal UTF-16 string, in which no character is PDF syntax."""
    return b"<FEFF%b>" % text.encode("utf-16-be", "replace").hex().upper().encode()
