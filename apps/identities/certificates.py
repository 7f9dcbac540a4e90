"""Store and read an identity's client certificates."""

import json
from collections import defaultdict

from apps.core import encryption
from apps.egress.tls.client_certificate import ClientCertificate
from apps.identities.models import StoredCertificate


def get_client_certificates(identity_id: int) -> tuple[ClientCertificate, ...]:
    """Decrypt the identity's certificates for an attempt."""
    origins = defaultdict(list)
    for stored in StoredCertificate.objects.filter(identity_id=identity_id).order_by("origin"):
        origins[encryption.decrypt(stored.sealed, stored.seal_place)].append(stored.origin)
    return tuple(ClientCertificate(tuple(names), **json.loads(pems)) for pems, names in origins.items())
