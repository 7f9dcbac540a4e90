"""Issues the certificates that a gate shows the browser when it has verified a site itself."""

import base64
import hashlib
import ssl
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from apps.egress.tls.contexts import load_key_pair
from apps.egress.url_parsing import Host

_CA_NAME = x509.Name.from_rfc4514_string("CN=Loadline gate CA")
_SERVER_NAME = x509.Name.from_rfc4514_string("CN=Loadline gate")
_VALIDITY = timedelta(days=365)
_MAX_CONTEXTS = 64


class GateAuthority:
    """The keys of one browser's gates. They are made at its launch, and exist only in the worker's memory.

    All the server certificates have one key, whose hash is on the browser's command line. Chromium then accepts any
    chain that merely contains that public key, so even the public key is secret: it must reach no site, no client of
    the relay, and no file. Node.js trusts the CA certificate instead, which has another key.
    """

    def __init__(self) -> None:
        self._ca_key = ec.generate_private_key(ec.SECP256R1())
        self._server_key = ec.generate_private_key(ec.SECP256R1())
        public_key = self._server_key.public_key().public_bytes(Encoding.DER, PublicFormat.SubjectPublicKeyInfo)
        self.key_hash = base64.b64encode(hashlib.sha256(public_key).digest()).decode()
        self.get_server_context = lru_cache(_MAX_CONTEXTS)(self._build_server_context)

    def build_ca_pem(self) -> bytes:
        return self._issue(_CA_NAME, self._ca_key, x509.BasicConstraints(ca=True, path_length=0))

    def _build_server_context(self, host: Host, protocols: tuple[str, ...]) -> ssl.SSLContext:
        """The certificate names only this host, so that Chromium sends no other host's requests over HTTP/2 with it."""
        names = x509.SubjectAlternativeName([x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host)])
        key_pem = self._server_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3  # earlier versions send the certificate unencrypted
        context.num_tickets = 0
        context.set_alpn_protocols(protocols)
        load_key_pair(context, self._issue(_SERVER_NAME, self._server_key, names), key_pem)
        return context

    def _issue(self, subject: x509.Name, key: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            _CA_NAME, subject, key.public_key(), x509.random_serial_number(), now - _VALIDITY, now + _VALIDITY
        )
        certificate = builder.add_extension(extension, critical=True).sign(self._ca_key, hashes.SHA256())
        return certificate.public_bytes(Encoding.PEM)
