"""Pages that ask for Basic or Digest authentication."""

import base64
import hashlib
from urllib.parse import quote
from urllib.request import parse_http_list, parse_keqv_list

from tests.support.servers.sites import Reply

USER, PASSWORD = "ada@shop", "p@ss:wörd/%41 x"
AUTH = {"username": USER, "password": PASSWORD}
TOKEN = base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()
CHALLENGES = {
    "basic": 'Basic realm="shop"',
    "digest": 'Digest realm="shop", nonce="n0nce", qop="auth,auth-int", opaque="op, aque"',
    "digest-sha-256": 'Digest realm="shop", nonce="n0nce", qop="auth", algorithm=SHA-256',
}


def with_credentials(url, user=USER, password=PASSWORD):
    return url.replace("//", f"//{quote(user, safe='')}:{quote(password, safe='')}@")


def is_authorized(visit, scheme):
    given = visit.headers["Authorization"] or ""
    if scheme == "basic" or not given.startswith("Digest "):
        return scheme == "basic" and given == f"Basic {TOKEN}"

    def digest(*parts):
        return hashlib.new("md5" if scheme == "digest" else "sha256", ":".join(parts).encode()).hexdigest()

    fields = parse_keqv_list(parse_http_list(given.removeprefix("Digest ")))
    first, second = digest(USER, "shop", PASSWORD), digest(visit.method, visit.target)
    expected = digest(first, "n0nce", fields["nc"], fields["cnonce"], "auth", second)
    return (fields["username"], fields["uri"], fields["response"]) == (USER, visit.target, expected)


def protected(reply, scheme="basic"):
    """Ask for credentials with every request, a CORS preflight too, as a web server's own authentication does."""
    challenge = Reply("Who are you?", 401, headers={"WWW-Authenticate": CHALLENGES[scheme]})
    return lambda visit: reply if is_authorized(visit, scheme) else challenge


def authorizations(site):
    return [visit.headers["Authorization"] for visit in site.visits if visit.headers["Authorization"]]
