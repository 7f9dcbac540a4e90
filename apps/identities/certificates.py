"""Store and read an identity's client certificates. `credentials.py` checks permissions and logs the changes."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from django.db.models import QuerySet

from apps.core import encryption
from apps.core.errors import Invalid
from apps.egress.tls.client_certificate import ClientCertificate
from apps.identities.certificate_files.reader import ParsedCertificate
from apps.identities.models import Identity, StoredCertificate
from apps.jobspec.base import Model
from apps.jobspec.http_auth import Origin
from apps.jobspec.validation import validate_model

MAX_ORIGINS = 100
"""For all of an identity's certificates together. Each attempt decrypts one row for each."""


@dataclass(frozen=True)
class CertificateSummary:
    """What may be shown of a certificate."""

    identity: Identity
    origins: list[str]
    subject: str
    issuer: str
    fingerprint: str
    expires_at: datetime
    set_at: datetime


class _OriginList(Model):
    origins: list[Origin]


def parse_origins(texts: Sequence[str]) -> list[str]:
    """Return the https origins as a browser writes them, sorted and without repeats."""
    if not 0 < len(texts) <= MAX_ORIGINS:
        raise Invalid(f"Name from 1 to {MAX_ORIGINS} origins, such as https://intranet.example.com.", "origins")
    origins = validate_model(_OriginList, {"origins": list(texts)}).origins
    for index, origin in enumerate(origins):
        if not origin.startswith("https://"):
            raise Invalid("Must begin with https://, since a client certificate is part of TLS.", "origins", index)
    return sorted(set(origins))


def replace(identity: Identity, origins: Sequence[str], parsed: ParsedCertificate) -> None:
    """Store the certificate for these origins, in place of any that they have. The caller has locked the identity."""
    identity.certificates.filter(origin__in=origins).delete()
    if identity.certificates.count() + len(origins) > MAX_ORIGINS:
        raise Invalid(f"An identity can have certificates for at most {MAX_ORIGINS} origins.", "origins")
    pems = json.dumps({"chain_pem": parsed.chain_pem, "key_pem": parsed.key_pem})
    details = {name: getattr(parsed, name) for name in ("subject", "issuer", "fingerprint", "expires_at")}
    rows = [StoredCertificate(identity=identity, origin=origin, **details) for origin in origins]
    for row in rows:
        row.sealed = encryption.encrypt(pems, row.seal_place)
    StoredCertificate.objects.bulk_create(rows)


def summarize(rows: QuerySet[StoredCertificate]) -> list[CertificateSummary]:
    """Return a summary for each certificate of each identity, without reading any key."""
    groups = defaultdict(list)
    for row in rows.defer("sealed").select_related("identity__workload_class").order_by("identity__name", "origin"):
        groups[row.identity_id, row.fingerprint].append(row)
    return [_summarize_group(group) for group in groups.values()]


def _summarize_group(rows: Sequence[StoredCertificate]) -> CertificateSummary:
    origins, last = [row.origin for row in rows], max(rows, key=lambda row: row.set_at)
    return CertificateSummary(
        last.identity, origins, last.subject, last.issuer, last.fingerprint, last.expires_at, last.set_at
    )


def get_client_certificates(identity_id: int) -> tuple[ClientCertificate, ...]:
    """Decrypt the identity's certificates for an attempt."""
    origins = defaultdict(list)
    for stored in StoredCertificate.objects.filter(identity_id=identity_id).order_by("origin"):
        origins[encryption.decrypt(stored.sealed, stored.seal_place)].append(stored.origin)
    return tuple(ClientCertificate(tuple(names), **json.loads(pems)) for pems, names in origins.items())
