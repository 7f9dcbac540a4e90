"""Checks whether a field's value is the typed text, reformatted by the page."""

import re
import unicodedata

_COUNTRY = re.compile(r"^\+\d{1,3}\b")
_UNIT = re.compile(r"^[A-Z]{3}\s|\s[^\W\d]{1,3}$")
_AMOUNT = re.compile(r"(-?)\D{0,4}?(\d[\d\s.,']*?)(?:[.,](\d{1,2}))?\D{0,4}")
_PLAIN_AMOUNT = re.compile(r"-?\d+([.,]\d{1,2})?")


def is_formatted(typed: str, actual: str) -> bool:
    """Allow changes of case, spaces and punctuation, and an added country code, unit or zero decimals."""
    if not _normalize(typed):
        return typed.strip() == actual.strip() or not (typed or _normalize(_COUNTRY.sub("", actual)))
    if _PLAIN_AMOUNT.fullmatch(typed):
        if _parse_amount(typed) == _parse_amount(actual):
            return True
        if not typed.isdecimal():  # without its sign or its point, it is another number
            return False
    return _normalize(typed) in map(_normalize, (actual, _COUNTRY.sub("", actual), _UNIT.sub("", actual)))


def _normalize(text: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKC", text).casefold()))


def _parse_amount(text: str) -> tuple[str, str, str] | None:
    match = _AMOUNT.fullmatch(text) if len(text) < 50 else None
    return (match[1], _normalize(match[2]).lstrip("0"), (match[3] or "").rstrip("0")) if match else None
