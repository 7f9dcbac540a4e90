"""Decrypt an identity's secrets, which steps refer to by key."""

from apps.core import encryption
from apps.identities.models import Secret


def get_values(identity_id: int) -> dict[str, str]:
    """Return all the secrets, not only those that a job uses: a page can show a value that an earlier job typed."""
    return {
        secret.key: encryption.decrypt(secret.sealed, secret.seal_place)
        for secret in Secret.objects.filter(identity_id=identity_id)
    }
