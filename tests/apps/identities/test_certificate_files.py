"""Tests of reading a client certificate from the files that people have."""

import base64
import re
import subprocess
import textwrap

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from apps.core.errors import Invalid, TooLarge
from apps.identities.certificate_files.checks import parse_certificate
from apps.identities.certificate_files.reader import MAX_FILE_BYTES, PassphraseRequired, read_certificate
from tests.support.servers import tls

PEM, DER = serialization.Encoding.PEM, serialization.Encoding.DER
PASSPHRASE = " pä55 日"
ROOT = tls.make_ca()
UPPER = ROOT.issue_ca("Upper CA")
LOWER = UPPER.issue_ca("Lower CA")
CLIENT, OTHER = LOWER.issue_client("robot"), ROOT.issue_client("other")
BOTH = CLIENT.chain_pem + CLIENT.key_pem


def as_bytes(data):
    return data.encode() if isinstance(data, str) else data


def parse(certificate, key=None, passphrase=""):
    return parse_certificate(as_bytes(certificate), as_bytes(key), passphrase)


def traditional_key(client, passphrase=None):
    """Return the key as PKCS #1 or SEC1."""
    encryption = serialization.NoEncryption()
    if passphrase:
        encryption = serialization.BestAvailableEncryption(passphrase.encode())
    return client.key.private_bytes(PEM, serialization.PrivateFormat.TraditionalOpenSSL, encryption).decode()


def issue_with(*extensions):
    template = CLIENT.certificate
    period = template.not_valid_before_utc, template.not_valid_after_utc
    builder = x509.CertificateBuilder(template.issuer, template.subject, template.public_key(), 1, *period)
    for extension in extensions:
        builder = builder.add_extension(extension, critical=False)
    return builder.sign(LOWER.key, hashes.SHA256()).public_bytes(PEM).decode() + CLIENT.key_pem


def openssl(*arguments, stdin):
    return subprocess.run(["openssl", *arguments], input=stdin, capture_output=True, check=True).stdout


def assert_is_client(parsed):
    assert (parsed.chain_pem, parsed.key_pem) == (CLIENT.chain_pem, CLIENT.key_pem)


EC_PARAMETERS = "-----BEGIN EC PARAMETERS-----\nBggqhkjOPQMBBw==\n-----END EC PARAMETERS-----\n"
DER_KEY = CLIENT.key.private_bytes(DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
BEFORE_RENEWAL = LOWER.issue_client("robot", key=CLIENT.key, days=tls.EXPIRED)
FORMS = {
    "one file": (BOTH,),
    "two files": (CLIENT.chain_pem, CLIENT.key_pem),
    "two files, swapped": (CLIENT.key_pem, CLIENT.chain_pem),
    "the same file twice": (BOTH, BOTH),
    "any order, with the root and a stranger": (
        ROOT.pem + UPPER.pem + CLIENT.key_pem + OTHER.pem + LOWER.pem + CLIENT.pem + LOWER.pem,
    ),
    "with the certificate that it renews": (BEFORE_RENEWAL.pem + BOTH,),
    "CRLF and a BOM": ("\ufeff" + BOTH.replace("\n", "\r\n"),),
    "UTF-16": (BOTH.encode("utf-16"),),
    "Latin-1 between blocks": (f"subject=Müller\n{BOTH}".encode("latin-1"),),
    "indented": (textwrap.indent(BOTH, "    "),),
    "on one line": (BOTH.replace("\n", " "),),
    "escaped line breaks": (BOTH.replace("\n", "\\n"),),
    "joined without a line break": (CLIENT.chain_pem.strip() + CLIENT.key_pem.strip(),),
    "SEC1": (CLIENT.chain_pem, EC_PARAMETERS + traditional_key(CLIENT)),
    "encrypted SEC1": (CLIENT.chain_pem, traditional_key(CLIENT, PASSPHRASE).replace("\n", "\r\n"), PASSPHRASE),
    "encrypted PKCS #8": (CLIENT.chain_pem + CLIENT.encrypted_key_pem(PASSPHRASE), None, PASSPHRASE),
    "a passphrase that is not needed": (BOTH, None, PASSPHRASE),
    "a DER key": (CLIENT.chain_pem, DER_KEY),
    "a DER certificate": (CLIENT.certificate.public_bytes(DER), CLIENT.key_pem + LOWER.chain_pem),
    "PKCS #12": (CLIENT.pkcs12(PASSPHRASE), None, PASSPHRASE),
    "PKCS #12 without a passphrase": (CLIENT.pkcs12(),),
    "PKCS #12 in base64": (base64.encodebytes(CLIENT.pkcs12(PASSPHRASE)), None, PASSPHRASE),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_chain_and_key(form):
    assert_is_client(parse(*FORMS[form]))


@pytest.mark.parametrize(
    ("options", "passphrase"),
    [
        ("", PASSPHRASE),
        ("", ""),
        ("-legacy", PASSPHRASE),  # RC2 and 3DES, as old Windows and Java write
        ("-legacy", ""),
        ("-keypbe NONE -certpbe NONE -nomac", ""),
    ],
)
def test_files_that_openssl_writes(tmp_path, options, passphrase):
    (source := tmp_path / "client.pem").write_text(BOTH)
    password = f"pass:{passphrase}"
    exported = openssl("pkcs12", "-export", "-in", source, "-passout", password, *options.split(), stdin=b"")
    assert_is_client(parse(exported, None, passphrase))
    with_attributes = openssl("pkcs12", "-legacy", "-nodes", "-passin", password, stdin=exported)
    assert b"Bag Attributes" in with_attributes
    assert_is_client(parse(with_attributes))


def test_other_kinds_of_key_and_certificate():
    with_rsa = ROOT.issue_client(key=rsa.generate_private_key(65537, 2048))
    assert parse(with_rsa.pem, traditional_key(with_rsa)).key_pem == with_rsa.key_pem
    with_ed25519 = ROOT.issue_client(key=ed25519.Ed25519PrivateKey.generate())
    assert parse(with_ed25519.pkcs12()).key_pem == with_ed25519.key_pem
    assert parse(issue_with()).subject == "CN=robot"  # a certificate that names no usage has every usage
    unprintable = ROOT.issue_client("a\0\x1b[0m")
    assert parse(unprintable.pkcs12()).subject.isprintable()


ONLY_ENCIPHERS = x509.KeyUsage(False, False, True, False, False, False, False, False, False)
SHORT_RSA = ROOT.issue_client(key=rsa.generate_private_key(65537, 1024))
REFUSALS = {
    "certificate: The file is empty": ("\n",),
    "certificate: The file is not PEM": ("Dear customer, your certificate is attached.",),
    "certificate: The file has no certificate": (CLIENT.key_pem,),
    "certificate: The file has no private key": (CLIENT.chain_pem,),
    "key: It has no private key": (CLIENT.pem, LOWER.pem),
    "certificate: The file has several private keys": (BOTH + OTHER.key_pem,),
    "key: The private key does not match the certificate CN=robot": (CLIENT.pem, OTHER.key_pem),
    "certificate: The private key does not match any of the 3": (CLIENT.chain_pem + OTHER.key_pem,),
    "certificate: PEM block 2 has no END line": (CLIENT.pem + LOWER.pem[:200] + CLIENT.key_pem,),
    "certificate: PEM block 2 has no BEGIN line": (CLIENT.pem + LOWER.pem[5:] + CLIENT.key_pem,),
    "certificate: PEM block 1 (CERTIFICATE) is damaged": (BOTH[:100] + BOTH[104:],),
    "key: PEM block 1 (PRIVATE KEY) is damaged": (CLIENT.pem, CLIENT.key_pem.replace("M", "é")),
    "certificate: The PKCS #12 file is damaged": (CLIENT.pkcs12(PASSPHRASE)[:500], None, PASSPHRASE),
    "passphrase: The PKCS #12 file is encrypted": (CLIENT.pkcs12(PASSPHRASE),),
    "passphrase: The private key is encrypted": (CLIENT.pem, CLIENT.encrypted_key_pem(PASSPHRASE)),
    "passphrase: The passphrase is wrong, or the PKCS #12 file": (CLIENT.pkcs12(PASSPHRASE), None, "wrong"),
    "passphrase: The passphrase is wrong, or the private key": (CLIENT.pem, traditional_key(CLIENT, "a"), "b"),
    "passphrase: Must be UTF-8 text": (CLIENT.pkcs12(PASSPHRASE), None, "a\0"),
    "certificate: The certificate expired on": (BEFORE_RENEWAL.pkcs12(),),
    "certificate: The certificate is not valid until": (ROOT.issue_client(days=tls.NOT_YET_VALID).pkcs12(),),
    "certificate: The certificate is not for client authentication: its extended": (ROOT.issue_server().pkcs12(),),
    "certificate: The certificate is not for client authentication: its key usage": (issue_with(ONLY_ENCIPHERS),),
    "certificate: A certificate in the file has a malformed field": (
        issue_with(x509.UnrecognizedExtension(x509.OID_KEY_USAGE, b"?")),
    ),
    "certificate: OpenSSL refuses this certificate. Its key is too short": (SHORT_RSA.pkcs12(),),
    "certificate: The private key must be": (ROOT.issue_client(key=ec.generate_private_key(ec.SECP256K1())).pkcs12(),),
    "certificate: The chain has more than 10": (BOTH + "".join(UPPER.issue_ca("Lower CA").pem for _ in range(8)),),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_the_field_and_the_cause(message):
    with pytest.raises(Invalid) as refusal:
        parse(*REFUSALS[message])
    assert str(refusal.value).startswith(message)


def test_the_child_process_returns_details_and_refusals():
    parsed = read_certificate(CLIENT.pkcs12(PASSPHRASE), None, PASSPHRASE)
    assert_is_client(parsed)
    assert (parsed.subject, parsed.issuer) == ("CN=robot", "CN=Lower CA")
    assert parsed.fingerprint == CLIENT.certificate.fingerprint(hashes.SHA256()).hex()
    assert parsed.expires_at == CLIENT.certificate.not_valid_after_utc
    with pytest.raises(PassphraseRequired, match=r"^passphrase: "):
        read_certificate(CLIENT.pkcs12(PASSPHRASE))
    with pytest.raises(TooLarge, match=r"^key: .* 1 MB"):
        read_certificate(CLIENT.pem.encode(), b" " * (MAX_FILE_BYTES + 1))


def test_an_iteration_count_that_would_take_minutes_is_refused():
    # The file ends with its MAC's salt and iteration count. The count takes two of the salt's bytes.
    start, salt = re.fullmatch(rb"(?s)(.*)\x04(\x08.{8}|\x10.{16})\x02\x02..", CLIENT.pkcs12("a")).groups()
    slow = start + bytes([4, salt[0] - 2]) + salt[3:] + b"\x02\x04\x7f\xff\xff\xff"
    with pytest.raises(TooLarge, match=r"3 s of CPU time.*lower iteration count"):
        read_certificate(slow, None, "a")
