"""The OpenID Connect client: the authorisation code flow, through Authlib.

Nothing is cached between sign-ins, so the provider may change its keys and endpoints at any time, and an outage is
noticed before the browser is redirected. Authlib is imported at the first sign-in, since most systems never need it.
"""

import logging
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypedDict

import requests

from apps.core.errors import Forbidden, Refusal, Unavailable
from apps.policies.oidc_settings import OidcProvider, is_secure_url
from apps.policies.sso_users import ProviderClaims

logger = logging.getLogger(__name__)

TIMEOUT_S = 5
_CLOCK_SKEW_S = 60
_ENDPOINTS = ("authorization_endpoint", "token_endpoint", "jwks_uri")
_ERROR_MESSAGES = {
    "access_denied": "Consent was refused, or the provider does not let you use Loadline.",
    "invalid_client": "The provider does not accept LOADLINE_OIDC_CLIENT_ID with LOADLINE_OIDC_CLIENT_SECRET.",
    "unauthorized_client": "The provider does not accept this client. Check its id, its secret and its grant types.",
    "invalid_scope": "The provider does not accept LOADLINE_OIDC_SCOPES.",
    "invalid_grant": "The provider's code has expired or has been used. Try again.",
}
_INVALID_CLAIM_MESSAGES = {
    "iss": "is from another issuer than LOADLINE_OIDC_ISSUER",
    "aud": "is meant for another audience than LOADLINE_OIDC_CLIENT_ID",
    "azp": "is meant for another audience than LOADLINE_OIDC_CLIENT_ID",
    "exp": "has expired. If that happens again, compare the clocks of the provider and of web",
    "iat": "is not valid yet. Compare the clocks of the provider and of web",
    "nbf": "is not valid yet. Compare the clocks of the provider and of web",
    "nonce": "belongs to another sign-in",
    "sub": "names nobody",
}


class FlowState(TypedDict):
    """The values that bind the provider's response to the browser that started the sign-in."""

    state: str
    nonce: str
    code_verifier: str
    redirect_uri: str


class BadResponse(Refusal):
    status = 502


def build_refusal(error: object) -> Refusal:
    """Return the refusal for an OAuth error code. The provider's own text is untrusted, and never shown."""
    code = error if isinstance(error, str) and re.fullmatch("[a-z_]{1,40}", error) else "unknown"
    kind = Forbidden if code in ("access_denied", "invalid_grant") else BadResponse
    return kind(_ERROR_MESSAGES.get(code, f"The provider refused, with the error “{code}”."))


def start_flow(provider: OidcProvider, redirect_uri: str) -> tuple[str, FlowState]:
    """Return the authorisation URL to redirect to, and the state to keep until the callback."""
    with _translate_errors(provider):
        request = _build_client(provider).create_authorization_url(redirect_uri)
    state, nonce, code_verifier = request["state"], request["nonce"], request["code_verifier"]
    return request["url"], FlowState(state=state, nonce=nonce, code_verifier=code_verifier, redirect_uri=redirect_uri)


def finish_flow(provider: OidcProvider, flow: FlowState, code: str) -> ProviderClaims:
    """Exchange the authorisation code for an ID token, and return the user that it identifies."""
    with _translate_errors(provider):
        client = _build_client(provider)
        token = client.fetch_access_token(flow["redirect_uri"], code=code, code_verifier=flow["code_verifier"])
        if not (claims := client.parse_id_token(token, flow["nonce"], leeway=_CLOCK_SKEW_S)):
            raise BadResponse("The provider sent no ID token. The client must be one for OpenID Connect.")
        if get_groups(claims, provider.groups_claim) is None and client.server_metadata.get("userinfo_endpoint"):
            # Given the ID token's claims, Authlib checks that the response is about the same subject.
            claims = {**client.userinfo(token={**token, "userinfo": claims}), **claims}
    if not (isinstance(subject := claims["sub"], str) and 0 < len(subject) <= 255 and subject.isprintable()):
        raise BadResponse(f"The provider's ID token {_INVALID_CLAIM_MESSAGES['sub']}.")
    if problem := _explain_unreadable_groups(claims, provider.groups_claim):
        logger.warning("A sign-in was refused because the person's groups are unknown. %s", problem)
        raise Forbidden(f"{problem} Your roles and tokens in Loadline have not changed.")
    texts = {name: value for name, value in claims.items() if isinstance(value, str)}
    name = texts.get("preferred_username") or texts.get("email") or texts.get("name", "")
    email = "" if claims.get("email_verified") in (False, "false") else texts.get("email", "")
    return ProviderClaims(provider.issuer, subject, name, email, get_groups(claims, provider.groups_claim))


def _get_claim(claims: Mapping[str, Any], name: str) -> Any:
    """Return the value of a claim, or None. `name` may be a path with dots to a claim within another."""
    value: Any = claims
    for part in [name] if name in claims else name.split("."):
        value = value.get(part) if isinstance(value, Mapping) else None
    return value


def _explain_unreadable_groups(claims: Mapping[str, Any], name: str) -> str | None:
    """Return the cause and its fix if the claims show that the person may have groups which Loadline cannot read.

    A claim that is simply absent does not count, because many providers leave out an empty list.
    """
    if get_groups(claims, name) is not None:
        return None
    if _get_claim(claims, name) is not None:
        return (
            f"The provider's “{name}” claim is neither a string nor a list. "
            "An admin must set LOADLINE_OIDC_GROUPS_CLAIM to the claim that lists the groups."
        )
    # OpenID Connect calls these distributed or aggregated claims. `hasgroups` is Entra ID's shorter form.
    held_elsewhere = claims.get("_claim_names")
    is_held_elsewhere = isinstance(held_elsewhere, Mapping) and {name, name.partition(".")[0]} & held_elsewhere.keys()
    if is_held_elsewhere or (name == "groups" and claims.get("hasgroups") in (True, "true")):
        return (
            f"The provider left the “{name}” claim out of the ID token, and only said that it exists. Microsoft Entra "
            "ID does this for a person in more than 200 groups (group overage). An admin must have the provider send "
            "only the groups that are assigned to the application, or use app roles with "
            "LOADLINE_OIDC_GROUPS_CLAIM=roles."
        )
    return None


def get_groups(claims: Mapping[str, Any], name: str) -> list[str] | None:
    """Return the groups that the claim `name` lists, or None if there is no such list."""
    claim = _get_claim(claims, name)
    if not isinstance(claim, str | list):
        return None
    listed = [claim] if isinstance(claim, str) else claim
    texts = (str(group) for group in listed if type(group) in (str, int))
    return sorted({unicodedata.normalize("NFC", text) for text in texts if text.isprintable()})


def _build_client(provider: OidcProvider) -> Any:
    from authlib.integrations.django_client import OAuth  # noqa: PLC0415

    client = OAuth().register(
        "provider",
        issuer=provider.issuer,
        server_metadata_url=provider.discovery_url,
        client_id=provider.client_id,
        client_secret=provider.client_secret or None,
        client_kwargs={"scope": provider.scopes, "code_challenge_method": "S256", "default_timeout": TIMEOUT_S},
    )
    metadata = client.load_server_metadata()
    for name in (*_ENDPOINTS, "userinfo_endpoint") if metadata.get("userinfo_endpoint") else _ENDPOINTS:
        if not is_secure_url(metadata.get(name)):
            raise BadResponse(f"The provider's discovery document has no https:// address for {name}.")
    methods = metadata.get("token_endpoint_auth_methods_supported") or []
    if provider.client_secret and "client_secret_post" in methods and "client_secret_basic" not in methods:
        client.client_kwargs["token_endpoint_auth_method"] = "client_secret_post"
    return client


@contextmanager
def _translate_errors(provider: OidcProvider) -> Iterator[None]:
    """Turn the errors of requests and Authlib into refusals that say what to fix."""
    from authlib.common.errors import AuthlibBaseError  # noqa: PLC0415
    from authlib.integrations.base_client.errors import InvalidIDTokenError, MismatchingIssuerError  # noqa: PLC0415

    prefix = f"The provider at {provider.issuer}"
    try:
        yield
    except requests.exceptions.SSLError:
        fix = "REQUESTS_CA_BUNDLE names a private CA."
        raise BadResponse(f"{prefix} has no certificate that web trusts. {fix}") from None
    except (requests.ConnectionError, requests.Timeout):
        raise Unavailable(f"{prefix} does not answer. Try again later; a local account still works.") from None
    except requests.HTTPError as error:
        assert error.response is not None
        if (status := error.response.status_code) >= 500:
            raise Unavailable(f"{prefix} fails with {status}. Try again later; a local account still works.") from None
        raise BadResponse(f"{prefix} answered {status} for {error.response.url}.") from None
    except MismatchingIssuerError:
        fix = f"LOADLINE_OIDC_ISSUER must be the `issuer` in {provider.discovery_url}, to the letter."
        raise BadResponse(f"{prefix} calls itself otherwise. {fix}") from None
    except InvalidIDTokenError as error:
        claim = "exp" if error.error == "expired_token" else getattr(error.__cause__, "claim", None)
        fault = _INVALID_CLAIM_MESSAGES.get(str(claim), f"could not be verified ({error.error})")
        raise BadResponse(f"The provider's ID token {fault}.") from None
    except AuthlibBaseError as error:
        raise build_refusal(error.error) from None
    except (requests.RequestException, ValueError, LookupError, TypeError, AttributeError) as error:
        # Authlib does not validate the structure of a response.
        raise BadResponse(f"{prefix} sent something that is not OpenID Connect ({type(error).__name__}).") from None
