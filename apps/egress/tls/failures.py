"""The failures of a TLS connection, with messages that name the certificate and the setting to change."""

import re
import ssl
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from apps.core.failures import ErrorKind, Failure
from apps.egress.tls.certificate_details import CertificateDetails, read_details, read_first_details
from apps.egress.tls.client_certificate import ClientCertificate

# OpenSSL's X509_V_ERR_* codes.
_UNKNOWN_ISSUER = (2, 7, 18, 19, 20, 21)
_OUT_OF_DATE = (9, 10)
_WRONG_NAME = (62, 64)
# The alerts with which servers refuse a missing or an unacceptable client certificate.
_CLIENT_CERTIFICATE_ALERT = re.compile(
    r"ALERT_(\w*CERTIFICATE\w*|UNKNOWN_CA|ACCESS_DENIED|DECRYPT_ERROR|HANDSHAKE_FAILURE)"
)
_SETTING = "`loadline identity certificate`"
_ADD_CERTIFICATE = f"Set one for this origin on the job's identity, with {_SETTING}."
_REPLACE_CERTIFICATE = f"Replace it on the job's identity, with {_SETTING}."
_NGINX_ERRORS = {
    "400 No required SSL certificate was sent": f"The site requires a client certificate. {_ADD_CERTIFICATE}",
    "400 The SSL certificate error": f"The site rejected the client certificate. {_REPLACE_CERTIFICATE}",
}


@dataclass(frozen=True)
class RefusedCertificate:
    der: bytes | None
    code: int | None = None
    """OpenSSL's reason, if it was the gate that refused the certificate."""
    reason: str = ""


def is_certificate_error(browser_error: str) -> bool:
    return browser_error.removeprefix("net::").startswith(("ERR_CERT_", "ERR_CERTIFICATE_"))


def is_client_certificate_error(browser_error: str) -> bool:
    return browser_error.endswith(("ERR_SSL_CLIENT_AUTH_CERT_NEEDED", "ERR_BAD_SSL_CLIENT_AUTH_CERT"))


def is_disconnect(browser_error: str) -> bool:
    """Return true for the errors that Chromium gives when the gate closes a connection."""
    return bool(re.search("ERR_(CONNECTION_|EMPTY_RESPONSE|SOCKET_NOT_CONNECTED|TOO_MANY_RETRIES)", browser_error))


def is_client_certificate_alert(error: OSError) -> bool:
    return isinstance(error, ssl.SSLError) and bool(_CLIENT_CERTIFICATE_ALERT.search(error.reason or ""))


def bad_certificate(server: str, route: str, refused: RefusedCertificate, browser_error: str = "") -> Failure:
    """`browser_error` is Chromium's reason. OpenSSL's comes first if the route trusts the issuer."""
    details = read_details(refused.der) if refused.der else None
    setting = f"`trusted_cas` of route '{route}'"
    code = None if refused.code in _UNKNOWN_ISSUER else refused.code
    name = "" if code else browser_error.removeprefix("net::")
    advice = f"The server needs a valid certificate: {setting} can only add authorities."
    if code in _OUT_OF_DATE or name == "ERR_CERT_DATE_INVALID":
        reason = _describe_dates(details) or "it, or a certificate of its chain, has expired or is not valid yet"
    elif code in _WRONG_NAME or name == "ERR_CERT_COMMON_NAME_INVALID":
        hosts = f" (it is valid for {details.hosts or 'none, as it has no subjectAltName'})" if details else ""
        reason = f"its name does not match the host{hosts}"
    elif code:
        reason = refused.reason
    elif name not in ("", "ERR_CERT_AUTHORITY_INVALID"):
        reason = "the browser refuses it"
    elif details and details.subject == details.issuer:
        reason, advice = "it is self-signed", f"To trust it, add the certificate itself to {setting}."
    else:
        reason = "it comes from an unknown authority"
        advice = f"To trust it, add that authority's certificate to {setting}."
    issuer = f" Its issuer is “{details.issuer}”." if details else ""
    message = (
        f"{server} has a certificate that is not trusted: {reason}{f' ({name})' if name else ''}.{issuer} {advice}"
    )
    return _permanent("bad_certificate", message)


def client_certificate_required(server: str, cause: str) -> Failure:
    message = f"{server} requires a client certificate ({cause.removeprefix('net::')}). {_ADD_CERTIFICATE}"
    return _permanent("client_certificate_required", message)


def bad_client_certificate(server: str, certificate: ClientCertificate, problem: str) -> Failure:
    details = read_first_details(certificate.chain_pem)
    names = f" “{details.subject}”, issued by “{details.issuer}”," if details else ""
    message = f"The client certificate{names} cannot be used for {server}: {problem}. {_REPLACE_CERTIFICATE}"
    return _permanent("bad_client_certificate", message)


def check_dates(server: str, certificate: ClientCertificate) -> Failure | None:
    problem = _describe_dates(read_first_details(certificate.chain_pem))
    return bad_client_certificate(server, certificate, problem) if problem else None


def from_error(server: str, error: OSError, offered: ClientCertificate | None, *, is_verified: bool) -> Failure:
    """Return why a connection failed before its first response. `is_verified` is true if the site's certificate was."""
    if isinstance(error, TimeoutError):
        return Failure(ErrorKind.NETWORK, "connection_timed_out", f"{server} did not complete a TLS handshake in time.")
    if isinstance(error, ssl.SSLError):
        cause = error.reason or "unknown cause"
        if not (is_verified and is_client_certificate_alert(error)):
            return _permanent("tls_failed", f"{server} did not complete a TLS handshake ({cause}).")
        if offered:
            return bad_client_certificate(server, offered, f"the site rejected it ({cause})")
        return client_certificate_required(server, cause)
    message = f"{server} closed the connection without a response."
    if is_verified:  # some servers refuse a client without sending an alert, which looks the same as a crash
        message += f" If it requires a client certificate, check the one that was set with {_SETTING}."
    return Failure(ErrorKind.NETWORK, "connection_reset", message)


def explain_nginx_error(failure: Failure, page_title: str) -> Failure:
    """nginx completes the handshake whatever the client's certificate is, and then responds with an error page."""
    if explanation := _NGINX_ERRORS.get(page_title):
        return replace(failure, message=f"{failure.message} {explanation}", permanent=True)
    return failure


def _describe_dates(details: CertificateDetails | None) -> str | None:
    if details and details.not_after < datetime.now(UTC):
        return f"it expired on {details.not_after:%Y-%m-%d at %H:%M} UTC"
    if details and details.not_before > datetime.now(UTC):
        return f"it is not valid before {details.not_before:%Y-%m-%d at %H:%M} UTC"
    return None


def _permanent(code: str, message: str) -> Failure:
    return Failure(ErrorKind.NETWORK, code, message, permanent=True)
