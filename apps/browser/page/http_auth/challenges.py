"""Builds the Authorization header that answers a Basic (RFC 7617) or a Digest (RFC 7616) challenge."""

import hashlib
import re
import secrets
from collections.abc import Iterable

from ada_url import URL

from apps.jobspec.http_auth import Credentials

_SCHEME_OR_PARAMETER = re.compile(r'([\w-]+)(?:\s*=\s*(?:"((?:[^"\\]|\\.)*)"|([^\s,]*)))?')
_ALGORITHMS = {"MD5": "md5", "SHA-256": "sha256", "SHA-512-256": "sha512_256"}
_NONCE_COUNT = "00000001"


def build_authorization(challenges: Iterable[str], credentials: Credentials, method: str, url: str) -> str | None:
    """Answer the WWW-Authenticate headers, with Digest if they offer it. Return None if no scheme is supported."""
    offered = _parse_challenges(", ".join(challenges))
    for scheme, parameters in offered:
        if scheme == "digest" and (answer := _build_digest(parameters, credentials, method, url)):
            return answer
    return f"Basic {credentials.basic_token}" if any(scheme == "basic" for scheme, _ in offered) else None


def _parse_challenges(header: str) -> list[tuple[str, dict[str, str]]]:
    challenges: list[tuple[str, dict[str, str]]] = []
    for match in _SCHEME_OR_PARAMETER.finditer(header):
        name, quoted, bare = match.groups()
        if quoted is None and bare is None:
            challenges.append((name.lower(), {}))
        elif challenges:
            challenges[-1][1][name.lower()] = bare or re.sub(r"\\(.)", r"\1", quoted or "")
    return challenges


def _build_digest(challenge: dict[str, str], credentials: Credentials, method: str, url: str) -> str | None:
    algorithm = challenge.get("algorithm", "MD5")
    hash_name = _ALGORITHMS.get(algorithm.upper().removesuffix("-SESS"))
    if not hash_name or "auth" not in re.split(r"[\s,]+", challenge.get("qop", "auth")):
        return None

    def digest(*parts: str) -> str:
        return hashlib.new(hash_name, ":".join(parts).encode(errors="replace")).hexdigest()

    realm, nonce, cnonce = challenge.get("realm", ""), challenge.get("nonce", ""), secrets.token_hex(8)
    uri = url.removeprefix(URL(url).origin)
    key = digest(credentials.username, realm, credentials.password)
    key = digest(key, nonce, cnonce) if algorithm.upper().endswith("-SESS") else key
    counted = (_NONCE_COUNT, cnonce, "auth") if "qop" in challenge else ()
    response = digest(key, nonce, *counted, digest(method, uri))
    quoted = {"username": credentials.username, "realm": realm, "nonce": nonce, "uri": uri, "response": response}
    quoted |= {"opaque": challenge["opaque"]} if "opaque" in challenge else {}
    fields = [f"{name}={_quote(value)}" for name, value in quoted.items()] + [f"algorithm={algorithm}"]
    if counted:
        fields += ["qop=auth", f"nc={_NONCE_COUNT}", f'cnonce="{cnonce}"']
    return "Digest " + ", ".join(fields)


def _quote(value: str) -> str:
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
