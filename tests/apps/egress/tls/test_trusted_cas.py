"""Reading a route's certificates as people paste them."""

import textwrap

import pytest

from apps.egress.tls import trusted_cas
from tests.support.servers.tls import make_ca

CA = make_ca()
BOTH = CA.pem + CA.issue_ca().pem
LINES = CA.pem.splitlines(keepends=True)


@pytest.mark.parametrize(
    "text",
    [
        BOTH.strip(),
        "\ufeff" + BOTH.replace("\n", "\r\n"),
        textwrap.indent(BOTH, " \t\u00a0"),
        BOTH.replace("\n", " "),
        BOTH.replace("\n", ""),
        BOTH.replace("\n", "\n\n"),
        BOTH.replace("\n", "\\n"),
        BOTH.replace("-----BEGIN", "Bag Attributes\nsubject=CN = Büro\n---\nCertificate:\n    Data:\n-----BEGIN"),
        BOTH + CA.pem,
    ],
    ids=["no final newline", "Windows", "indented", "folded", "one line", "spaced", "escaped", "openssl", "repeated"],
)
def test_pasted_text_gives_the_same_certificates(text):
    assert trusted_cas.normalize(text) == BOTH


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("/etc/ssl/corp.pem", "No certificate was found"),
        ("".join(LINES[1:-1]), "No certificate was found"),
        (CA.pem + CA.key_pem, "private key"),
        (CA.encrypted_key_pem("x"), "private key"),
        (CA.pem + "".join(LINES[:-1]), "Certificate 2 does not end with"),
        ("".join(LINES[:-1]) + CA.pem, "Certificate 1 does not end with"),
        (CA.pem + "".join(LINES[1:]), "Certificate 2 does not begin with"),
        (CA.pem + CA.pem.replace("-----", "—-"), "line is damaged"),
        ("".join(LINES[:2] + LINES[3:]), "Certificate 1 is not an X.509 certificate"),
        (LINES[0] + LINES[-1], "Certificate 1 is not an X.509 certificate"),
        (CA.pem + CA.pem.replace("MII", "M?I", 1), "Certificate 2 is not valid base64"),
        (CA.pem.replace("MII", "MéI", 1), "Certificate 1 is not valid base64"),
        (CA.pem.replace("CERTIFICATE-", "CERTIFICATE REQUEST-"), "is a CERTIFICATE REQUEST"),
        (CA.pem.replace("CERTIFICATE-", "PKCS7-"), "openssl pkcs7"),
    ],
    ids=range(14),
)
def test_malformed_text_is_refused_with_the_cause_and_is_not_quoted(text, cause):
    with pytest.raises(ValueError, match=cause) as error:
        trusted_cas.normalize(text)
    assert not any(line in str(error.value) for line in text.splitlines() if len(line) == 64)
