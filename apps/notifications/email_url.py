"""Parse LOADLINE_EMAIL_URL. The settings import this module, so it must not import models."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, unquote, urlsplit

from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.core.validators import validate_email

_PORTS = {"smtp": 25, "smtp+tls": 587, "smtps": 465}
_PLAIN_ADDRESS = re.compile(r"(?!.*=\?)[\w.!#$%&'*+/=?^`{|}~-]+@[\w.-]+", re.ASCII)


@dataclass(frozen=True)
class MailServer:
    scheme: str
    host: str
    port: int
    sender: str
    user: str = field(repr=False)
    password: str = field(repr=False)

    @property
    def starts_tls(self) -> bool:
        """True for smtp+tls, and for smtp with a login, so that a password is never sent unencrypted."""
        return self.scheme == "smtp+tls" or (self.scheme == "smtp" and bool(self.user))


def validate_address(text: str) -> str:
    with suppress(ValidationError):
        validate_email(text)
        if _PLAIN_ADDRESS.fullmatch(text):
            return text
    raise ValueError("Must be one e-mail address in ASCII, without a name, such as oncall@example.com.")


def parse_email_url(text: str) -> MailServer:
    """Parse the URL. The error never quotes it, since any part of a mistyped URL may be the password."""
    with suppress(ValueError):
        url = urlsplit(text.strip())
        options = dict(parse_qsl(url.query.replace("+", "%2B"), strict_parsing=True))
        user, password = unquote(url.username or ""), unquote(url.password or "")
        sender = validate_address(options.pop("from", user if "@" in user else "loadline@localhost"))
        is_well_formed = url.path in ("", "/") and not url.fragment and not options and (user + password).isascii()
        if url.scheme in _PORTS and url.hostname and is_well_formed:
            return MailServer(url.scheme, url.hostname, url.port or _PORTS[url.scheme], sender, user, password)
    raise ImproperlyConfigured(
        "LOADLINE_EMAIL_URL must look like smtp+tls://USER:PASSWORD@HOST:587?from=loadline@example.com, and begin "
        "with smtp://, smtp+tls:// or smtps://. A password is ASCII, with / as %2F, ? as %3F and # as %23."
    )
