"""Removes secrets, and the credentials and queries of URLs, from a job's output."""

import base64
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache

PLACEHOLDER = "[secret]"
MIN_SUBSTRING_LENGTH = 8
"""A shorter secret is matched only as a whole word, since it occurs inside other words and numbers by chance."""
MIN_PARTIAL_LENGTH = 12
"""A prefix or suffix of a secret that is this long does not occur by chance."""

_MAX_ESCAPE_LENGTH = 24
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
    "\n": ("\\n", "\r\n", "%0D%0A", "%0d%0a"),
    "\r": ("\\r",),
    "\t": ("\\t",),
}
# Thai and the scripts of East Asia put no space around a word.
_LETTER = r"[^\W\u0e00-\u0eff\u2e80-\U0010ffff]"
_AFTER_ESCAPE = r"(?i:(?<=%[0-9a-f]{2})|(?<=%25[0-9a-f]{2})|(?<=\\u[0-9a-f]{4}))|(?<=\\[nrt])"
_URL = re.compile(r"\b((?:https?|wss?)://)(?:[^\s/?#]*@)?([^\s?#]*)(?:[?#]\S*?(?=[.,:;)'\"`]*(?:\s|$)))?", re.I)


def strip_url_queries(text: str) -> str:
    """Remove the credentials, query and fragment of every URL in the text."""
    return _URL.sub(r"\1\2", text)


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        # Longest first, or a secret that is a prefix of another would leave the other's end visible.
        values = sorted({secret.strip() or secret for secret in secrets if secret}, key=len, reverse=True)
        self._values = values
        self._pattern = _compile_alternatives(
            _word_pattern(value) if len(value) < MIN_SUBSTRING_LENGTH else _secret_pattern(value) for value in values
        )
        self._long_words = _compile_alternatives(
            _word_pattern(value) for value in values if len(value) >= MIN_SUBSTRING_LENGTH
        )

    def __bool__(self) -> bool:
        return self._pattern is not None

    def __call__(self, text: str) -> str:
        return self._pattern.sub(PLACEHOLDER, text) if self._pattern else text

    def redact_including_partial(self, text: str) -> str:
        """Also redact a long prefix or suffix of a secret: pages truncate logs, and V8 drops a long string's middle."""
        text = self(text)
        for partial in self._partial_redactors:
            text = partial.hide(text)
        return text

    @cached_property
    def _partial_redactors(self) -> list["_PartialRedactor"]:
        return [_PartialRedactor(value) for value in self._values if len(value) > MIN_PARTIAL_LENGTH]

    def without_whitespace(self) -> "Redactor":
        """Return a redactor of the long secrets, for a text from which all white space has been removed."""
        values = ("".join(value.split()) for value in self._values)
        return Redactor(value for value in values if len(value) >= MIN_SUBSTRING_LENGTH)

    def find_spans(self, text: str) -> list[tuple[int, int]]:
        return [match.span() for match in self._pattern.finditer(text)] if self._pattern else []

    def is_secret(self, text: str) -> bool:
        return bool(self._pattern and self._pattern.fullmatch(text))

    def key(self, text: str) -> str:
        """Redact a JSON key. Programs look values up by key, so it changes only if the match cannot be chance."""
        if self.is_secret(text):
            return PLACEHOLDER
        return self._long_words.sub(PLACEHOLDER, text) if self._long_words else text


class _PartialRedactor:
    def __init__(self, secret: str) -> None:
        # The domain of an e-mail address is often in every URL of the job.
        domain = re.search(r".@[\w.-]+\.\w+$", secret)
        end = max(MIN_PARTIAL_LENGTH, len(domain[0]) if domain else 0)
        self._start = re.compile(_text_pattern(secret[:MIN_PARTIAL_LENGTH]))
        self._after_start = secret[MIN_PARTIAL_LENGTH:]
        self._end, self._before_end = re.compile(_text_pattern(secret[-end:])), secret[:-end]

    def hide(self, text: str) -> str:
        kept, position = [], 0
        while match := self._start.search(text, position):
            kept.append(text[position : match.start()])
            position = match.end()
            for character in self._after_start:
                if not (more := _compile_character(character).match(text, position)):
                    break
                position = more.end()
        *befores, rest = self._end.split(PLACEHOLDER.join([*kept, text[position:]]))
        return PLACEHOLDER.join([*map(self._strip_rest_of_suffix, befores), rest])

    def _strip_rest_of_suffix(self, text: str) -> str:
        position = len(text)
        for character in reversed(self._before_end):
            start = max(0, position - _MAX_ESCAPE_LENGTH)
            if not (more := _compile_character(character, r"\Z").search(text, start, position)):
                break
            position = more.start()
        return text[:position]


@lru_cache(maxsize=1024)
def _compile_character(character: str, then: str = "") -> re.Pattern[str]:
    return re.compile(_character_pattern(character) + then)


def _compile_alternatives(patterns: Iterable[str]) -> re.Pattern[str] | None:
    return re.compile(joined) if (joined := "|".join(patterns)) else None


def _word_pattern(secret: str) -> str:
    before = f"(?:(?<!{_LETTER})|{_AFTER_ESCAPE})" if re.match(_LETTER, secret[0]) else ""
    after = f"(?!{_LETTER})" if re.match(_LETTER, secret[-1]) else ""
    if secret.isdecimal():  # nor match one side of a decimal point
        before, after = before + r"(?<!\d\.)", after + r"(?!\.\d)"
    return f"{before}(?:{_secret_pattern(secret)}){after}"


def _secret_pattern(secret: str) -> str:
    """Return a pattern for the secret in base64, or with any characters escaped. Encoders escape different ones."""
    spelled = _text_pattern(secret)
    encoded = base64.b64encode(secret.encode()).decode().rstrip("=")
    return f"{spelled}|{re.escape(encoded)}=*" if len(encoded) >= 8 else spelled


def _text_pattern(text: str) -> str:
    return "".join(map(_character_pattern, text))


def _character_pattern(character: str) -> str:
    point, units = ord(character), character.encode("utf-16-be").hex()
    in_hex = [
        "".join(f"%(?:25)?{byte:02x}" for byte in character.encode()),
        f"&(?:amp;)?#(?:0*{point}|x0*{point:x});",
        "".join(rf"\\u{units[position : position + 4]}" for position in range(0, len(units), 4)),
    ]
    forms = [f"(?i:{'|'.join(in_hex)})", *map(re.escape, (*_ESCAPES.get(character, ()), character))]
    return f"(?:{'|'.join(forms)})"
