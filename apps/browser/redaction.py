"""Keeps secrets, and the private parts of URLs, out of what a job gives back."""

import base64
import re
from collections.abc import Iterable

MARK = "[secret]"

_ESCAPES = {
    "&": ("&amp;",),
    "<": ("&lt;",),
    ">": ("&gt;",),
    '"': ("&quot;", '\\"'),
    "'": ("&apos;", "\\'"),
    " ": ("+",),
    "\xa0": ("&nbsp;",),
    "\\": ("\\\\",),
    "/": ("\\/",),
    "\n": ("\\n", "\r\n", "%0D%0A"),
    "\r": ("\\r",),
    "\t": ("\\t",),
}
_URL = re.compile(r"\b((?:https?|wss?)://)(?:[^\s/?#]*@)?([^\s?#]*)(?:[?#]\S*?(?=[.,:;)'\"`]*(?:\s|$)))?", re.I)


def without_queries(text: str) -> str:
    """The text with no credentials, query or fragment in any URL."""
    return _URL.sub(r"\1\2", text)


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        # Longest first, or a secret that starts another would leave the other's end in sight.
        values = sorted({secret.strip() or secret for secret in secrets if secret}, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(_any_spelling, values)), re.I) if values else None

    def __bool__(self) -> bool:
        return self._pattern is not None

    def __call__(self, text: str) -> str:
        return self._pattern.sub(MARK, text) if self._pattern else text


def _any_spelling(secret: str) -> str:
    """Encoders differ in which characters they escape, so each character may be written in any way."""
    spelled = "".join(map(_any_character, secret))
    encoded = base64.b64encode(secret.encode()).decode().rstrip("=")
    return f"{spelled}|{re.escape(encoded)}=*" if len(encoded) >= 8 else spelled


def _any_character(character: str) -> str:
    point, units = ord(character), character.encode("utf-16-be").hex()
    forms = [
        "".join(f"%(?:25)?{byte:02x}" for byte in character.encode()),
        f"&(?:amp;)?#(?:0*{point}|x0*{point:x});",
        "".join(rf"\\u{units[at : at + 4]}" for at in range(0, len(units), 4)),
        *map(re.escape, (*_ESCAPES.get(character, ()), character)),
    ]
    return f"(?:{'|'.join(forms)})"
