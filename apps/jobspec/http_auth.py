"""A job's `auth`, and the `origins` that its `auth` and `headers` are sent to."""

import base64
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated
from urllib.parse import unquote

from ada_url import URL
from pydantic import AfterValidator, Field

from apps.egress.url_parsing import parse_url
from apps.jobspec.base import Model, Name, field_check


def _parse_origin(text: str) -> str:
    if "*" in text:
        raise ValueError("Wildcards are not supported. List each origin, such as https://api.example.com.")
    url = URL(parse_url(text))
    if url.href != f"{url.origin}/":
        raise ValueError("Must be an origin, such as https://api.example.com, without a path, a query or credentials.")
    return url.origin


def _reject_control_characters(text: str) -> str:
    if re.search("[\0-\x1f\x7f]", text):
        raise ValueError("Must not have a line break or another control character.")
    return text


def _reject_colon(username: str) -> str:
    if ":" in username:
        raise ValueError("Must not have a colon, which HTTP authentication puts before the password.")
    return username


Origin = Annotated[str, Field(min_length=1, max_length=300), AfterValidator(_parse_origin)]
_Line = Annotated[str, Field(max_length=4096), AfterValidator(_reject_control_characters)]


@dataclass(frozen=True)
class Credentials:
    username: str
    password: str = field(repr=False)

    @property
    def basic_token(self) -> str:
        """Return what follows `Basic` in an Authorization header."""
        return base64.b64encode(f"{self.username}:{self.password}".encode()).decode()


class HttpAuth(Model):
    """The credentials for HTTP authentication, Basic or Digest."""

    username: Annotated[_Line, AfterValidator(_reject_colon)]
    """The user name."""
    password: _Line | None = Field(None, repr=False)
    """The password. It is stored encrypted, and shown as `***`."""
    secret: Name | None = None
    """In place of `password`: the name of a secret of the job's identity."""

    _require_password_or_secret = field_check(Model.require_one, "password", "secret")

    def get_credentials(self, secrets: Mapping[str, str]) -> Credentials:
        """Return the credentials. The password is empty if the secret is missing, which fails the job at its start."""
        return Credentials(self.username, secrets.get(self.secret, "") if self.secret else self.password or "")


def split_credentials(href: str) -> tuple[str, Credentials | None]:
    """Return a URL without its user name and password, and those two if it has either."""
    if not URL.can_parse(href) or not ((url := URL(href)).username or url.password):
        return href, None
    credentials = Credentials(unquote(url.username), unquote(url.password))
    url.username = url.password = ""
    return url.href, credentials
