"""Find the certificate that belongs to a private key, order its chain, and check that a TLS client can use them."""

import re
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID

from apps.core.errors import Invalid
from apps.core.rendering.formats import escape_unprintable, format_utc
from apps.egress.tls.client_certificate import ClientCertificate
from apps.egress.tls.contexts import get_client_context
from apps.identities.certificate_files.formats import PARSE_ERRORS, FileContents, load_file
from apps.identities.certificate_files.reader import ParsedCertificate

MAX_CHAIN_LENGTH = 10
MAX_PASSPHRASE_LENGTH = 1024

_CLOCK_SKEW = timedelta(minutes=5)
"""A certificate may have just been issued by a machine whose clock is ahead."""
_MAX_NAME_LENGTH = 500
_CLIENT_USAGES = {ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.ANY_EXTENDED_KEY_USAGE}
_TLS_CURVES = (ec.SECP256R1, ec.SECP384R1, ec.SECP521R1)
_OPENSSL_REASONS = {
    "EE_KEY_TOO_SMALL": "Its key is too short. An RSA key needs 2048 bits or more.",
    "CA_KEY_TOO_SMALL": "An intermediate certificate's key is too short. An RSA key needs 2048 bits or more.",
    "NO_CERTIFICATE_ASSIGNED": "Its type of key, such as RSA-PSS, is not supported.",
    "CA_MD_TOO_WEAK": "It or an intermediate certificate is signed with SHA-1 or MD5. It needs SHA-256 or better.",
}


def parse_certificate(certificate_file: bytes, key_file: bytes | None, passphrase: str) -> ParsedCertificate:
    if len(passphrase) > MAX_PASSPHRASE_LENGTH or re.search("[\0\ud800-\udfff]", passphrase):
        raise Invalid(f"Must be UTF-8 text of at most {MAX_PASSPHRASE_LENGTH} characters, without NUL.", "passphrase")
    files = [_load(certificate_file, passphrase, "certificate")]
    if key_file is not None:
        files.append(_load(key_file, passphrase, "key"))
    certificates = list(dict.fromkeys(certificate for file in files for certificate in file.certificates))
    if not certificates:
        raise Invalid("The file has no certificate. A certificate request or a key alone is not one.", "certificate")
    key_field = "certificate" if key_file is None else "key"
    key = _choose_key(files, key_field)
    try:
        leaf = _find_certificate_of(key, certificates, key_field)
        _check_validity_period(leaf)
        _check_usage(leaf)
        chain = _build_chain(leaf, certificates)
        subject, issuer = _format_name(leaf.subject), _format_name(leaf.issuer)
    except (*PARSE_ERRORS, TypeError, KeyError, x509.DuplicateExtension, x509.UnsupportedGeneralNameType):
        # The library parses a certificate's names and extensions only when they are first read.
        raise Invalid("A certificate in the file has a malformed field.", "certificate") from None
    chain_pem = "".join(link.public_bytes(Encoding.PEM).decode() for link in chain)
    key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
    _check_loadable(chain_pem, key_pem)
    fingerprint = leaf.fingerprint(hashes.SHA256()).hex()
    return ParsedCertificate(chain_pem, key_pem, subject, issuer, fingerprint, leaf.not_valid_after_utc)


def _load(data: bytes, passphrase: str, field: str) -> FileContents:
    try:
        return load_file(data, passphrase.encode())
    except ValueError as error:
        raise Invalid(str(error), field) from None


def _choose_key(files: list[FileContents], field: str) -> PrivateKeyTypes:
    """Return the key in the last file that has one, so that the two files may be given in either order."""
    keys = next((file.keys for file in reversed(files) if file.keys), None)
    if not keys:
        advice = "Export the certificate with its key, or give the key as a second file."
        raise Invalid(f"The file has no private key. {advice}" if len(files) == 1 else "It has no private key.", field)
    key = keys[0]
    if any(other.public_key() != key.public_key() for other in keys):
        raise Invalid("The file has several private keys. Keep only the one to use.", field)
    has_tls_curve = isinstance(key, ec.EllipticCurvePrivateKey) and isinstance(key.curve, _TLS_CURVES)
    if not (has_tls_curve or isinstance(key, rsa.RSAPrivateKey | ed25519.Ed25519PrivateKey | ed448.Ed448PrivateKey)):
        raise Invalid("The private key must be RSA, ECDSA on P-256, P-384 or P-521, Ed25519 or Ed448.", field)
    return key


def _find_certificate_of(key: PrivateKeyTypes, certificates: list[x509.Certificate], field: str) -> x509.Certificate:
    """Return the key's certificate. Of several, as after a renewal, prefer the valid one that expires last."""
    if not (matching := [certificate for certificate in certificates if _has_key(certificate, key)]):
        name = _format_name(certificates[0].subject)
        which = f"the certificate {name}" if len(certificates) == 1 else f"any of the {len(certificates)} certificates"
        raise Invalid(f"The private key does not match {which}.", field)
    now = datetime.now(UTC)
    return max(matching, key=lambda one: (one.not_valid_before_utc <= now, one.not_valid_after_utc))


def _has_key(certificate: x509.Certificate, key: PrivateKeyTypes) -> bool:
    try:
        return certificate.public_key() == key.public_key()
    except UnsupportedAlgorithm:
        return False


def _check_validity_period(leaf: x509.Certificate) -> None:
    now = datetime.now(UTC)
    if leaf.not_valid_after_utc < now:
        raise Invalid(f"The certificate expired on {format_utc(leaf.not_valid_after_utc)}.", "certificate")
    if leaf.not_valid_before_utc > now + _CLOCK_SKEW:
        raise Invalid(f"The certificate is not valid until {format_utc(leaf.not_valid_before_utc)}.", "certificate")


def _check_usage(leaf: x509.Certificate) -> None:
    for usage in (extension.value for extension in leaf.extensions):
        if isinstance(usage, x509.ExtendedKeyUsage) and _CLIENT_USAGES.isdisjoint(usage):
            reason = "its extended key usage lacks clientAuth"
        elif isinstance(usage, x509.KeyUsage) and not (usage.digital_signature or usage.key_agreement):
            reason = "its key usage lacks digitalSignature"
        else:
            continue
        raise Invalid(f"The certificate is not for client authentication: {reason}.", "certificate")


def _build_chain(leaf: x509.Certificate, certificates: list[x509.Certificate]) -> list[x509.Certificate]:
    """Return the certificate and its intermediates, in order. The root is left out, since the server must have it."""
    chain = [leaf]
    for link in chain:  # also visits the links that are added
        chain += [one for one in certificates if one.subject == link.issuer != one.issuer and one not in chain]
        if len(chain) > MAX_CHAIN_LENGTH:
            raise Invalid(f"The chain has more than {MAX_CHAIN_LENGTH} certificates.", "certificate")
    return chain


def _check_loadable(chain_pem: str, key_pem: str) -> None:
    """Load the certificate and its key as the gate will, so that a fault shows now and not in a job."""
    try:
        get_client_context("", ClientCertificate((), chain_pem, key_pem))
    except ssl.SSLError as error:
        reason = _OPENSSL_REASONS.get(error.reason, f"Its reason is {error.reason or 'unknown'}.")
        raise Invalid(f"OpenSSL refuses this certificate. {reason}", "certificate") from None


def _format_name(name: x509.Name) -> str:
    text = name.rfc4514_string({x509.NameOID.EMAIL_ADDRESS: "emailAddress", x509.NameOID.SERIAL_NUMBER: "serialNumber"})
    return escape_unprintable(text)[:_MAX_NAME_LENGTH]
