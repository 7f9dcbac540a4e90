"""Decrypt an identity's secrets, which steps refer to by key, and record which one-time codes have been used."""

from datetime import UTC, datetime

from apps.core import encryption
from apps.core.auth import totp
from apps.core.errors import Invalid
from apps.core.fields import Undecryptable
from apps.identities.models import Identity, Secret
from apps.jobspec.login import Login
from apps.jobspec.work import Work


def get_values(identity_id: int) -> dict[str, str]:
    """Return all the secrets, not only those that a job uses: a page can show a value that an earlier job typed."""
    return {
        secret.key: encryption.decrypt(secret.sealed, secret.seal_place)
        for secret in Secret.objects.filter(identity_id=identity_id)
    }


def check_usable(identity: Identity, work: Work) -> None:
    """Raise Invalid unless the identity has each secret that a job names, with a seed where it needs one."""
    stored = {secret.key: secret for secret in identity.secrets.all()}
    for place, key in (*work.sent_secrets, *work.totp_secrets):
        if key not in stored:
            raise Invalid(f"The identity {identity} has no secret named {key!r}.", *place)
    for place, key in work.totp_secrets:
        _check_seed(key, encryption.decrypt(stored[key].sealed, stored[key].seal_place), *place)
    seed_keys = {key for _, key in (*work.totp_secrets, *_get_login_work(identity).totp_secrets)}
    for place, key in work.sent_secrets:
        if key in seed_keys or _is_known_seed(stored[key]):
            raise Invalid(totp.describe_sent_seed(key), *place)


def _is_known_seed(secret: Secret) -> bool:
    """Return whether a secret is an otpauth:// URL, or base32 that codes have been made from.

    Base32 alone says nothing, since a password of letters is base32 too.
    """
    value = encryption.decrypt(secret.sealed, secret.seal_place)
    try:
        totp.parse_seed(value)
    except totp.InvalidSeed:
        return False
    return totp.is_url(value) or secret.totp_used_until is not None


def check_value(identity: Identity, key: str, value: str) -> None:
    """Raise Invalid if the class's login needs a seed and this is none, or would send this seed to the site."""
    login = _get_login_work(identity)
    if any(name == key for _, name in login.totp_secrets):
        _check_seed(key, value, "value")
    elif totp.is_url(value) and any(name == key for _, name in login.sent_secrets):
        message = f"This is a TOTP seed, and the class's login would send `{key}` to the site. Use `totp` in that step."
        raise Invalid(message, "value")


def _check_seed(key: str, value: str, *place: str | int) -> None:
    try:
        totp.parse_secret(key, value)
    except totp.InvalidSeed as error:
        raise Invalid(str(error), *place) from None


def _get_login_work(identity: Identity) -> Work:
    """Return the login of the identity's class, or empty work if it has none."""
    if not (login := identity.workload_class.login) or isinstance(login, Undecryptable):
        return Work()
    return Login.model_validate(login).work


def claim_code(identity_id: int, key: str, period_s: int, now: datetime) -> totp.CodePeriod:
    """Return the period of the secret's next usable code. If it has started, record the code as used.

    Only the holder of the identity's lease may call this.
    """
    secret = Secret.objects.filter(identity_id=identity_id, key=key)
    used_until = secret.values_list("totp_used_until", flat=True).first()
    period = totp.find_next_period(period_s, now.timestamp(), used_until.timestamp() if used_until else 0)
    if not period.wait_s:
        secret.update(totp_used_until=datetime.fromtimestamp(period.ends_at, UTC))
    return period
