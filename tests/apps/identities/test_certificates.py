"""Tests of an identity's client certificates, through the service, the command, the API and the console."""

import base64
import io
from datetime import timedelta

import pytest
from cryptography.hazmat.primitives import hashes
from django.core.management import call_command
from django.db.models.functions import Now

from apps.configuration.entries.registry import ENTRY_KINDS
from apps.configuration.readiness import system_checks
from apps.configuration.readiness.findings import CheckStatus
from apps.core.db import clock, raw_sql
from apps.core.encryption import CannotDecrypt
from apps.core.errors import Forbidden, Invalid, NotFound
from apps.core.models import Event
from apps.identities import certificates, credentials, sessions
from apps.identities.models import Identity, StoredCertificate
from apps.notifications import event_types
from tests.apps.console.support import ConsoleClient, field_errors, form_values, page_text
from tests.support.entries import save_entry
from tests.support.factories.records import Api, add_user
from tests.support.plaintext import tables_holding
from tests.support.servers import tls

CA = tls.make_ca()
ROBOT, CLERK = CA.issue_ca().issue_client("robot"), CA.issue_client("<i>clerk")
KEY_LINE = ROBOT.key_pem.splitlines()[2]
FINGERPRINT = ROBOT.certificate.fingerprint(hashes.SHA256()).hex()
A, B, C = "https://a.example", "https://b.example:8443", "https://c.example"


@pytest.fixture
def identity(admin):
    return save_entry("identities", admin, {"name": "shop", "class": "default"})


def offered(identity):
    return certificates.get_client_certificates(identity.pk)


def test_origins_are_written_as_a_browser_writes_them():
    typed = ["HTTPS://A.Example:443/", " a.example", "https://Bücher.example:8443", "https://[0:0::1]"]
    assert certificates.parse_origins(typed) == ["https://[::1]", A, "https://xn--bcher-kva.example:8443"]


@pytest.mark.parametrize("origin", ["http://a.example", "a.example:8443", "https://*.example", f"{A}/login", "", "\0"])
def test_only_an_https_origin_is_accepted(origin):
    with pytest.raises(Invalid, match=r"^origins\[1\]: "):
        certificates.parse_origins([A, origin])


def test_an_origin_has_one_certificate_and_each_change_is_logged(admin, identity):
    credentials.set_certificate(admin, identity, [A, B, C], ROBOT.pkcs12())
    credentials.set_certificate(admin, identity, [B], CLERK.pkcs12())
    assert offered(identity) == (ROBOT.offered_to(A, C), CLERK.offered_to(B))
    with pytest.raises(Invalid, match="at most 100 origins"):
        credentials.set_certificate(admin, identity, [A, *(f"{A}:{n + 1}" for n in range(98))], CLERK.pkcs12())
    with pytest.raises(NotFound, match=r"no client certificate for https://d\.example"):
        credentials.delete_certificates(admin, identity, [A, "d.example"])
    credentials.delete_certificates(admin, identity, [f"{C.upper()}/"])
    assert offered(identity) == (ROBOT.offered_to(A), CLERK.offered_to(B))

    events = Event.objects.filter(kind__startswith="identity.certificate").order_by("pk")
    assert [event_types.format_message(event.kind, event.subject, event.data) for event in events] == [
        f"The client certificate of the identity shop for {A}, {B}, {C} was set.",
        f"The client certificate of the identity shop for {B} was set.",
        f"The client certificate of the identity shop for {C} was deleted.",
    ]
    assert (events.last().actor, events.last().data["fingerprint"]) == ("admin", FINGERPRINT)
    ENTRY_KINDS["identities"].delete(admin, identity)
    assert not StoredCertificate.objects.exists()


def test_the_key_is_encrypted_for_its_identity_and_origin_and_survives_a_rotation(admin, identity, monkeypatch):
    monkeypatch.setenv("LOADLINE_ENCRYPTION_KEYS", "old")
    credentials.set_certificate(admin, identity, [A], ROBOT.pkcs12("telltale"), passphrase="telltale")
    assert tables_holding(raw_sql.fetch_all, FINGERPRINT)
    assert not tables_holding(raw_sql.fetch_all, KEY_LINE) + tables_holding(raw_sql.fetch_all, "telltale")
    monkeypatch.setenv("LOADLINE_ENCRYPTION_KEYS", "new,old")
    call_command("rotate-key")
    monkeypatch.setenv("LOADLINE_ENCRYPTION_KEYS", "new")
    assert offered(identity) == (ROBOT.offered_to(A),)

    other = save_entry("identities", admin, {"name": "other", "class": "default"})
    for owner, origin in ((identity, B), (other, A)):
        StoredCertificate.objects.update(identity=owner, origin=origin)
        with pytest.raises(CannotDecrypt):
            offered(owner)
    with pytest.raises(CannotDecrypt, match=f"the client certificate of other for {A}"):
        call_command("rotate-key")


def test_a_new_certificate_lets_a_login_be_tried_again(admin, identity):
    Identity.objects.update(needs_login=True)
    before = clock.now()
    credentials.set_certificate(admin, identity, [A], ROBOT.pkcs12())
    sessions.record_login_result(identity, "a job with the old one", before, is_accepted=False, is_refused=True)
    assert not Identity.objects.get().needs_login
    sessions.record_login_result(identity, "a job with the new one", clock.now(), is_accepted=False, is_refused=True)
    assert Identity.objects.get().needs_login


def test_the_command_reads_a_passphrase_only_if_the_file_needs_one(identity, tmp_path, monkeypatch, capsys):
    def run(*arguments, stdin=b""):
        monkeypatch.setattr("sys.stdin", piped := io.TextIOWrapper(io.BytesIO(stdin)))
        call_command("identity", "certificate", "shop", *map(str, arguments))
        return piped.read()

    (bundle := tmp_path / "robot.p12").write_bytes(ROBOT.pkcs12("pass word"))
    (pem := tmp_path / "clerk.crt").write_text(CLERK.pem)
    (key := tmp_path / "clerk.key").write_text(CLERK.key_pem)
    with pytest.raises(Invalid, match="Give its passphrase"):
        run(bundle, "--origin", A)
    run(bundle, "--origin", A, "--origin", B, stdin=b"pass word\r\n")
    assert f"for {A}, {B}.\nSubject: CN=robot\n" in capsys.readouterr().out
    assert run("--origin", C, pem, "--key", key, stdin=b"not read") == "not read"
    assert offered(identity) == (ROBOT.offered_to(A, B), CLERK.offered_to(C))

    for incomplete in ([pem], ["--origin", A], [pem, "--delete"]):
        with pytest.raises(Invalid, match="--origin"):
            run(*incomplete)
    with pytest.raises(Forbidden):
        run("--delete", "--as", add_user("viewer", "viewer"))
    run("--delete", "--origin", A)
    assert offered(identity) == (ROBOT.offered_to(B), CLERK.offered_to(C))
    run("--delete")
    assert offered(identity) == ()


def test_the_api_takes_pem_or_pkcs12_and_shows_no_key(admin, identity):
    api, path = Api(admin), "identities/shop/certificate"
    bundle = {"origins": [B, A], "certificate": base64.b64encode(ROBOT.pkcs12("pw")).decode(), "passphrase": "pw"}
    shown = api.call("PUT", path, bundle).json()
    assert shown == {
        "origins": [A, B],
        "subject": "CN=robot",
        "issuer": "CN=Example Issuing CA",
        "fingerprint": FINGERPRINT,
        "expires_at": f"{ROBOT.certificate.not_valid_after_utc:%Y-%m-%dT%H:%M:%SZ}",
        "set_at": shown["set_at"],
    }
    assert api.call("GET", "identities/shop/status").json()["certificates"] == [shown]

    refused = api.call("PUT", path, {"origins": [C], "certificate": CLERK.pem, "key": ROBOT.key_pem})
    assert (refused.status_code, refused.json()["errors"][0]["field"]) == (400, "key")
    assert KEY_LINE not in refused.text
    api.call("PUT", path, {"origins": [C], "certificate": CLERK.pem, "key": CLERK.key_pem})
    assert api.call("DELETE", f"{path}?origins={A}").status_code == 400
    assert api.call("DELETE", f"{path}?origin={A}&origin=").status_code == 400
    assert api.call("DELETE", f"{path}?origin={A}&origin={B}").status_code == 204
    assert offered(identity) == (CLERK.offered_to(C),)


def test_the_console_uploads_shows_and_deletes(admin, identity):
    console, bundle = ConsoleClient(admin), ROBOT.pkcs12("telltale")

    def upload(data, **fields):
        return console.fill(identity, "set_certificate", certificate=io.BytesIO(data), **fields)

    refused = upload(bundle, origins=A, passphrase="telltale!")
    assert field_errors(refused).keys() == {"passphrase"} and "telltale" not in refused.text
    assert field_errors(upload(bundle, origins=f"{A}\r\nhttp://b.example")).keys() == {"origins"}
    upload(bundle, origins=f"{A}\r\n\r\n{B}\r\n", passphrase="telltale")
    upload(CLERK.pem.encode(), key=io.BytesIO(CLERK.key_pem.encode()), origins=C)
    assert offered(identity) == (ROBOT.offered_to(A, B), CLERK.offered_to(C))

    page = console.open(identity)
    assert f"{A} {B} Subject CN=robot" in page_text(page) and FINGERPRINT in page.text
    assert KEY_LINE not in page.text and "<i\\>clerk" not in page.text
    console.send(console.open(identity, "delete_certificate", FINGERPRINT))
    assert offered(identity) == (CLERK.offered_to(C),)
    assert console.open(identity, "delete_certificate", FINGERPRINT).status_code == 404


def test_readiness_warns_a_week_before_a_certificate_expires(admin, identity):
    credentials.set_certificate(admin, identity, [A, B], ROBOT.pkcs12())
    assert [finding.status for finding in system_checks.check_credentials()] == [CheckStatus.DONE]
    for days, verb in ((6, "expires"), (-1, "expired")):
        StoredCertificate.objects.update(expires_at=Now() + timedelta(days=days))
        (finding,) = system_checks.check_credentials()
        assert finding.status == CheckStatus.TO_DO
        assert finding.message.startswith(f"The client certificate of the identity shop for {A}, {B} {verb} on ")
    assert finding.fixes[0].how == f"loadline identity certificate shop FILE --origin={A} --origin={B}"

    console = ConsoleClient(admin)
    assert "Expired" in page_text(console.open(identity))
    fix_url = f"/admin/identities/identity/{identity.pk}/certificates/?origins="
    page = console.get("/admin/readiness/").text
    form = console.get(page[page.index(fix_url) :].partition('"')[0])
    assert form_values(form)["origins"].split() == [A, B]
