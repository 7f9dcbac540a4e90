import ssl
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

import pytest
from aiosmtpd.smtp import AuthResult
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from apps.notifications import email_url
from apps.notifications.models import Delivery
from apps.notifications.sending import sender
from apps.policies.models import Route
from tests.apps.notifications.support import allow, happen, let_time_pass, send_due, subscribe
from tests.support.servers.mail import Mailbox
from tests.support.servers.sites import Site
from tests.support.servers.tls import HttpsSite, make_ca


@pytest.fixture
def tls(admin, tmp_path):
    """An SSL context for a server on 127.0.0.1, with a self-signed certificate."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=receiver")
    now, day = datetime.now(UTC), timedelta(days=1)
    unsigned = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    unsigned = unsigned.add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
    pem = serialization.Encoding.PEM
    (tmp_path / "cert").write_bytes(unsigned.sign(key, hashes.SHA256()).public_bytes(pem))
    (tmp_path / "key").write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "cert", tmp_path / "key")
    yield context
    sender._get_ssl_context.cache_clear()


def delivers_only_once_trusted(monkeypatch, tmp_path):
    happen()
    send_due()
    assert "certificate is not trusted" in Delivery.objects.get().error
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "cert"))
    sender._get_ssl_context.cache_clear()
    let_time_pass()
    send_due()
    assert Delivery.objects.get().state == "delivered"


def test_a_webhook_over_https(tls, monkeypatch, tmp_path):
    site = Site()
    site.socket = tls.wrap_socket(site.socket, server_side=True)
    with site:
        allow(site)
        subscribe(webhook=site.add("/hook", "").replace("http:", "https:"))
        delivers_only_once_trusted(monkeypatch, tmp_path)
    assert len(site.visits) == 1


def test_a_webhook_trusts_the_authorities_of_its_route(admin):
    ca = make_ca()
    with HttpsSite(ca.issue_server()) as site:
        allow(site)
        subscribe(webhook=site.add("/hook", ""))
        happen()
        send_due()
        assert "`trusted_cas` of route 'default'" in Delivery.objects.get().error
        Route.objects.update(trusted_cas=ca.pem)
        let_time_pass()
        send_due()
    assert Delivery.objects.get().state == "delivered"


@pytest.mark.parametrize(("scheme", "option"), [("smtp+tls", "tls_context"), ("smtps", "ssl_context")])
def test_mail_with_a_login(tls, settings, monkeypatch, tmp_path, scheme, option):
    logins = []

    def authenticate(server, session, envelope, mechanism, login):
        logins.append(tuple(login))
        return AuthResult(success=True)

    with Mailbox(authenticator=authenticate, auth_require_tls=False, **{option: tls}) as mailbox:
        settings.MAIL_SERVER = email_url.parse_email_url(mailbox.url.replace("smtp://", f"{scheme}://bob:p%2Fw@"))
        subscribe(email="oncall@ops.example")
        delivers_only_once_trusted(monkeypatch, tmp_path)
    assert (logins, len(mailbox.messages)) == ([(b"bob", b"p/w")], 1)
