"""Reads the facts that a message quotes from a certificate."""

import ssl
import warnings
from dataclasses import dataclass
from datetime import datetime

_MAX_TEXT = 200

# Some roots in common bundles have the serial number 0, which no user can change.
warnings.filterwarnings("ignore", "Parsed a serial number", module=__name__)


@dataclass(frozen=True)
class CertificateDetails:
    subject: str
    issuer: str
    hosts: str
    """The names and addresses in its subjectAltName, separated by commas."""
    not_before: datetime
    not_after: datetime


def read_details(der: bytes) -> CertificateDetails | None:
    """Return None for a certificate that cannot be parsed. A site chooses these texts, so they are shortened."""
    from cryptography import x509  # noqa: PLC0415

    try:
        certificate = x509.load_der_x509_certificate(der)
        hosts = [
            str(name.value)
            for extension in certificate.extensions
            if isinstance(extension.value, x509.SubjectAlternativeName)
            for name in extension.value
            if isinstance(name, x509.DNSName | x509.IPAddress)
        ]
        texts = certificate.subject.rfc4514_string(), certificate.issuer.rfc4514_string(), ", ".join(hosts)
        subject, issuer, host_list = map(_shorten, texts)
        dates = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    except (ValueError, TypeError, x509.InvalidVersion, x509.DuplicateExtension, x509.UnsupportedGeneralNameType):
        return None
    return CertificateDetails(subject, issuer, host_list, *dates)


def read_first_details(pem: str) -> CertificateDetails | None:
    first, footer, _ = pem[pem.find(ssl.PEM_HEADER) :].partition(ssl.PEM_FOOTER)
    return read_details(ssl.PEM_cert_to_DER_cert(first + footer))


def _shorten(text: str) -> str:
    return "".join(filter(str.isprintable, text[:_MAX_TEXT])) + ("…" if len(text) > _MAX_TEXT else "")
