"""The values that steps fill in by name."""

from apps.core import encryption
from apps.identities.models import Secret


def get_values(identity_id: int) -> dict[str, str]:
    """All of them, not only those that a job names: a site can show a value that an earlier job typed."""
    return {
        secret.key: encryption.decrypt(secret.sealed, secret.seal_place)
        for secret in Secret.objects.filter(identity_id=identity_id)
    }
