"""Time-based one-time passwords (RFC 6238): reading a seed, and choosing the code to use."""

import base64
import re
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlsplit

from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.twofactor.totp import TOTP

MIN_SEED_CHARACTERS = 16
MAX_PERIOD_S = 120
LAST_SECONDS = 5
"""A code with less time left is not used, since the site may get it too late."""

_ALGORITHMS: dict[str, type[hashes.SHA1 | hashes.SHA256 | hashes.SHA512]] = {
    "SHA1": hashes.SHA1,
    "SHA256": hashes.SHA256,
    "SHA512": hashes.SHA512,
}
# Sites show a seed in groups, and a copy from a web page may bring invisible characters with it.
_SEPARATORS = re.compile(r"[\s\-\u00ad\u200b-\u2015\u2060\ufeff]")
_URL = re.compile(r"[\s\u200b\ufeff]*(otpauth[\w-]*:.*?)[\s\u200b]*", re.IGNORECASE | re.DOTALL)


class InvalidSeed(ValueError):
    """The text is not a seed. The message never quotes it."""


@dataclass(frozen=True)
class Seed:
    base32: str = field(repr=False)
    """In upper case, without separators or padding."""
    algorithm: str = "SHA1"
    digits: int = 6
    period_s: int = 30

    def generate_code(self, at: float) -> str:
        """Return the code for a Unix time."""
        # Like authenticator apps, ignore the bits that do not make up a whole byte.
        key = base64.b32decode(self.base32 + "A" * (-len(self.base32) % 8))[: len(self.base32) * 5 // 8]
        generator = TOTP(key, self.digits, _ALGORITHMS[self.algorithm](), self.period_s, enforce_key_length=False)
        return generator.generate(at).decode()


@dataclass(frozen=True)
class CodePeriod:
    """The time in which the next usable code is valid."""

    starts_at: int
    ends_at: int
    wait_s: float
    """How long it is until the period starts, or 0 if it has started."""


def find_next_period(period_s: int, now: float, used_until: float) -> CodePeriod:
    """Return the first period whose code has not been used, and is not in its last seconds."""
    usable_at = now + min(LAST_SECONDS, period_s / 2)
    starts_at = int(max(usable_at // period_s, -(-used_until // period_s))) * period_s
    return CodePeriod(starts_at, starts_at + period_s, max(0, starts_at - now))


def describe_sent_seed(name: str) -> str:
    """Return the error message for a job or a login that would send this secret to a site."""
    return f"The secret `{name}` is a TOTP seed, which is never sent to a site. Use `totp`."


def is_url(text: str) -> bool:
    return bool(_URL.fullmatch(text))


def parse_seed(text: str) -> Seed:
    """Parse base32 or an otpauth:// URL. Raise InvalidSeed."""
    return _parse_url(url[1]) if (url := _URL.fullmatch(text)) else Seed(_parse_base32(text))


def parse_secret(name: str, value: str) -> Seed:
    """Parse the value of an identity's secret. Raise InvalidSeed, with a message that names the secret."""
    try:
        return parse_seed(value)
    except InvalidSeed as error:
        raise InvalidSeed(f"The secret `{name}` is not a TOTP seed. {error}") from None


def _parse_base32(text: str) -> str:
    seed = _SEPARATORS.sub("", text).rstrip("=")
    if re.fullmatch("[0-9]{6,8}", seed):
        raise InvalidSeed("It looks like one code. Store the setup key that the site shows beside its QR code.")
    if not re.fullmatch("[A-Za-z2-7]*", seed):
        raise InvalidSeed("A seed is an otpauth:// URL, or base32, which has only letters and the digits 2 to 7.")
    if len(seed) < MIN_SEED_CHARACTERS:
        raise InvalidSeed(f"A seed has at least {MIN_SEED_CHARACTERS} characters of base32.")
    return seed.upper()


def _parse_url(text: str) -> Seed:
    if not text.lower().startswith("otpauth://totp/") and not text.lower().startswith("otpauth://totp?"):
        raise InvalidSeed("Its URL must start with otpauth://totp/. HOTP and an app's export are not supported.")
    # An account's name may have a `#` that is not encoded, and a URL that is copied from HTML has `&amp;`.
    query = urlsplit(text.replace("&amp;", "&"), allow_fragments=False).query
    parameters = {name.lower(): value for name, value in parse_qsl(query)}
    if "secret" not in parameters:
        raise InvalidSeed("Its URL has no `secret` parameter.")
    if (algorithm := parameters.get("algorithm", Seed.algorithm).upper().replace("-", "")) not in _ALGORITHMS:
        raise InvalidSeed("Its URL's `algorithm` must be SHA1, SHA256 or SHA512.")
    digits = _parse_number("digits", parameters.get("digits", str(Seed.digits)), 6, 8)
    period_s = _parse_number("period", parameters.get("period", str(Seed.period_s)), 1, MAX_PERIOD_S)
    return Seed(_parse_base32(parameters["secret"]), algorithm, digits, period_s)


def _parse_number(name: str, text: str, lowest: int, highest: int) -> int:
    if not (re.fullmatch("[0-9]{1,3}", text) and lowest <= int(text) <= highest):
        raise InvalidSeed(f"Its URL's `{name}` must be a whole number from {lowest} to {highest}.")
    return int(text)
