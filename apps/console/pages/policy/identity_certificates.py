"""The client certificates on an identity's page, and the forms that upload and delete one."""

from collections.abc import Sequence
from functools import partial

from django import forms
from django.contrib.auth.models import User
from django.core.files.uploadedfile import UploadedFile
from django.http import HttpRequest, HttpResponse

from apps.console.components import cells
from apps.console.components.forms import ConsoleForm, secret_field
from apps.console.components.rendering import get_user
from apps.console.pages.base_admin import handle_action
from apps.core.db import clock
from apps.core.errors import NotFound
from apps.core.rendering.formats import format_utc
from apps.core.rendering.sections import Banner, Button, Row, Table
from apps.core.states import Colour
from apps.identities import certificates, credentials
from apps.identities.certificate_files.reader import MAX_FILE_BYTES
from apps.identities.models import Identity


class CertificateForm(ConsoleForm):
    certificate = forms.FileField(help_text="A PEM file, or a PKCS #12 file (.p12 or .pfx).")
    key = forms.FileField(label="Private key", required=False, help_text="Only if it is in a separate file.")
    passphrase = secret_field("Passphrase", required=False, help_text="Only if a file is encrypted. It is not stored.")
    origins = forms.CharField(
        widget=forms.Textarea({"rows": 3, "spellcheck": "false", "placeholder": "https://intranet.example.com"}),
        help_text="One on each line. The certificate is offered only to these, and replaces any that they have.",
    )


def build_table(identity: Identity, stored: Sequence[certificates.CertificateSummary], *, can_change: bool) -> Table:
    rows, now = [], clock.now()
    for certificate in stored:
        expiry = format_utc(certificate.expires_at)
        delete_url = cells.object_url(identity, "delete_certificate", certificate.fingerprint)
        details = {"Subject": certificate.subject, "Issuer": certificate.issuer, "SHA-256": certificate.fingerprint}
        columns = [
            cells.stacked(certificate.origins),
            cells.wrapped(cells.stacked(cells.pairs([detail]) for detail in details.items())),
            cells.spaced(expiry, cells.label("Expired", Colour.DANGER)) if certificate.expires_at <= now else expiry,
            cells.anchor(delete_url, "Delete") if can_change else "",
        ]
        rows.append(Row(certificate.fingerprint, columns))
    headings = ["Origins", "Certificate", "Expires", ""]
    buttons = [Button("Upload a certificate", cells.object_url(identity, "set_certificate"))] if can_change else []
    return Table("Client certificates", headings, rows, "None yet. Upload one if a site asks for it.", buttons)


def upload(request: HttpRequest, identity: Identity) -> HttpResponse:
    credentials.require_manager(get_user(request), identity)
    form = CertificateForm(request, initial={"origins": "\n".join(request.GET.get("origins", "").split())})
    page = {
        "title": "Upload a client certificate",
        "button": "Upload",
        "success_message": "Set the client certificate.",
    }
    return handle_action(request, identity, form, _set_from_form, **page)


def _set_from_form(
    user: User, identity: Identity, certificate: UploadedFile, key: UploadedFile | None, passphrase: str, origins: str
) -> None:
    key_data = key.read(MAX_FILE_BYTES + 1) if key else None
    names = origins.replace(",", " ").split()
    credentials.set_certificate(user, identity, names, certificate.read(MAX_FILE_BYTES + 1), key_data, passphrase)


def delete(request: HttpRequest, identity: Identity, fingerprint: str) -> HttpResponse:
    credentials.require_manager(get_user(request), identity)
    stored = certificates.summarize(identity.certificates.all())
    if not (certificate := next((one for one in stored if one.fingerprint == fingerprint), None)):
        raise NotFound("The identity has no such client certificate.")
    text = f"Jobs will no longer offer it to {', '.join(certificate.origins)}."
    notice = Banner(f"Delete the client certificate {certificate.subject}?", text, Colour.WARNING)
    action = partial(credentials.delete_certificates, origins=certificate.origins)
    page = {"title": "Delete a client certificate", "button": "Delete", "notice": notice}
    return handle_action(request, identity, ConsoleForm(request), action, **page)
