"""Certificate authorities, the certificates that they issue, and HTTPS sites on loopback."""

import ipaddress
import ssl
import sys
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import pkcs12
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from apps.egress.tls.client_certificate import ClientCertificate
from tests.support.servers.sites import Site

LOOPBACK_NAMES = ("127.0.0.1", "localhost")
VALID, EXPIRED, NOT_YET_VALID = (-1, 30), (-30, -1), (1, 30)
"""Values for `days`: when a certificate's validity begins and ends, in days from now."""


@dataclass(frozen=True)
class Certificate:
    """A certificate with its private key. One made by `make_ca` or `issue_ca` can issue others."""

    certificate: x509.Certificate
    key: object
    issuer: "Certificate | None" = None

    @property
    def pem(self):
        return self.certificate.public_bytes(serialization.Encoding.PEM).decode()

    @property
    def intermediates(self):
        return [self.issuer, *self.issuer.intermediates] if self.issuer and self.issuer.issuer else []

    @property
    def chain_pem(self):
        """The certificate and its intermediates, without the root."""
        return "".join(link.pem for link in [self, *self.intermediates])

    @property
    def key_pem(self):
        return self.encrypted_key_pem(None)

    def encrypted_key_pem(self, password):
        pem, pkcs8 = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
        return self.key.private_bytes(pem, pkcs8, _encryption(password)).decode()

    def pkcs12(self, password=None):
        others = [link.certificate for link in self.intermediates]
        return pkcs12.serialize_key_and_certificates(b"test", self.key, self.certificate, others, _encryption(password))

    def offered_to(self, *origins):
        return ClientCertificate(origins, self.chain_pem, self.key_pem)

    def issue_ca(self, name="Example Issuing CA", **options):
        return _issue(name, self, _CA_EXTENSIONS, **options)

    def issue_server(self, *hosts, **options):
        """Issue a certificate for these names and addresses, or else for loopback."""
        return _issue((hosts or LOOPBACK_NAMES)[0], self, _server_extensions(hosts), **options)

    def issue_client(self, name="robot", **options):
        return _issue(name, self, [x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])], **options)


def make_ca(name="Example Root CA", **options):
    return _issue(name, None, _CA_EXTENSIONS, **options)


def make_self_signed(*hosts, **options):
    """Make a server's certificate that signs itself, and is not marked as a CA."""
    return _issue((hosts or LOOPBACK_NAMES)[0], None, _server_extensions(hosts), **options)


_CA_EXTENSIONS = [
    x509.BasicConstraints(ca=True, path_length=None),
    x509.KeyUsage(False, False, False, False, False, True, True, False, False),  # signs certificates and CRLs
]


def _server_extensions(hosts):
    names = x509.SubjectAlternativeName([_general_name(host) for host in hosts or LOOPBACK_NAMES])
    return [names, x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])]


def _general_name(host):
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _encryption(password):
    return serialization.BestAvailableEncryption(password.encode()) if password else serialization.NoEncryption()


def _issue(name, issuer, extensions, days=VALID, key=None):
    key = key or ec.generate_private_key(ec.SECP256R1())
    signing_key = issuer.key if issuer else key
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)])
    begins, ends = (datetime.now(UTC) + timedelta(days=count) for count in days)
    issuer_name = issuer.certificate.subject if issuer else subject
    builder = x509.CertificateBuilder(issuer_name, subject, key.public_key(), x509.random_serial_number(), begins, ends)
    for extension in [
        *extensions,
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signing_key.public_key()),
    ]:
        builder = builder.add_extension(extension, critical=extension in _CA_EXTENSIONS)
    return Certificate(builder.sign(signing_key, hashes.SHA256()), key, issuer)


def server_context(certificate, client_ca=None, *, sends_intermediates=True):
    """With `client_ca`, the server demands a client certificate that this authority has issued."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile("w") as file:
        file.write((certificate.chain_pem if sends_intermediates else certificate.pem) + certificate.key_pem)
        file.flush()
        context.load_cert_chain(file.name)
    if client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=client_ca.pem)
    return context


class HttpsSite(Site):
    """A Site over TLS. Change `context` for other versions or options.

    `clients` holds, for each completed handshake, the common name of the client's certificate, or None.
    """

    def __init__(self, certificate, client_ca=None, **options):
        super().__init__()
        self.context = server_context(certificate, client_ca, **options)
        self.clients = []

    @property
    def origin(self):
        return f"https://{self.address}"

    def url(self, path="/"):
        return self.origin + path

    def finish_request(self, request, client_address):
        with self.context.wrap_socket(request, server_side=True) as secured:
            subject = (secured.getpeercert() or {}).get("subject")
            self.clients.append(subject[0][0][1] if subject else None)
            super().finish_request(secured, client_address)

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ssl.SSLError):  # either side may refuse the other's certificate
            super().handle_error(request, client_address)
