"""Parsing the LOADLINE_OIDC_* variables. The settings import this module, so it must import no model or client."""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

_WELL_KNOWN = "/.well-known/openid-configuration"


@dataclass(frozen=True)
class OidcProvider:
    issuer: str
    client_id: str
    client_secret: str = field(repr=False)
    scopes: str
    groups_claim: str

    @property
    def discovery_url(self) -> str:
        return self.issuer.rstrip("/") + _WELL_KNOWN


def is_secure_url(url: object) -> bool:
    """Return true for an https URL, or an http URL on loopback."""
    with suppress(ValueError):
        parts = urlsplit(url if isinstance(url, str) else "")
        if parts.scheme == "http":
            return parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback
        return parts.scheme == "https" and bool(parts.hostname)
    return False


def read_provider(environment: Mapping[str, str]) -> OidcProvider | None:
    def get(name: str) -> str:
        return environment.get(f"LOADLINE_OIDC_{name}", "").strip()

    issuer, client_id, secret = get("ISSUER"), get("CLIENT_ID"), get("CLIENT_SECRET")
    if not (issuer or client_id or secret):
        return None
    if not (issuer and client_id):
        raise ImproperlyConfigured("Single sign-on needs both LOADLINE_OIDC_ISSUER and LOADLINE_OIDC_CLIENT_ID.")
    if not is_secure_url(issuer) or set(issuer) & set("?#@ "):
        raise ImproperlyConfigured(
            "LOADLINE_OIDC_ISSUER must be an https:// address with no query or login. http:// is only for loopback."
        )
    if issuer.endswith(_WELL_KNOWN):
        raise ImproperlyConfigured(f"LOADLINE_OIDC_ISSUER is the issuer itself. Leave out {_WELL_KNOWN}.")
    scopes = dict.fromkeys(["openid", *(get("SCOPES") or "profile email").replace(",", " ").split()])
    return OidcProvider(issuer, client_id, secret, " ".join(scopes), get("GROUPS_CLAIM") or "groups")
