"""Set and delete an identity's sessions, secrets and client certificates. No function returns a private value."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import F
from django.db.models.functions import Now

from apps.core import encryption
from apps.core.db import advisory_locks
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Invalid, NotFound, TooLarge
from apps.core.fields import NAME_PATTERN, validate_name
from apps.core.units import MB
from apps.identities import certificates, importers, secrets, sessions
from apps.identities.certificate_files.reader import read_certificate
from apps.identities.models import Identity, Secret
from apps.policies import audit, permissions
from apps.policies.models import Profile, Region

MAX_SESSION_BYTES = 20 * MB
MAX_SECRET_LENGTH = 4096


@dataclass(frozen=True)
class ImportResult:
    profile: str
    region: str
    cookies: int
    origins: int
    dropped: list[importers.DroppedItem]


def require_manager(actor: User, identity: Identity, *place: str) -> None:
    message = f"Only an admin or the owner of the class {identity.workload_class} manages its identities."
    permissions.require(permissions.can_manage(actor, identity.workload_class), message, *place)


def _lock_identity(actor: User, identity: Identity) -> Identity:
    """Lock the identity and check permission. Call it before encrypting, so that a key rotation waits for the value."""
    advisory_locks.acquire("policy")
    if not (locked := Identity.objects.select_for_update(no_key=True).filter(pk=identity.pk).first()):
        raise NotFound(f"The identity {identity} has been deleted.")
    require_manager(actor, locked)
    return locked


@transaction.atomic
def import_session(
    actor: User, identity: Identity, data: bytes, *, profile: str | None = None, region: str | None = None
) -> ImportResult:
    """Replace the session for one profile and region, by default the class's profile and first region."""
    require_manager(actor, identity)
    if len(data) > MAX_SESSION_BYTES:
        raise TooLarge(f"The session is past the limit of {MAX_SESSION_BYTES // MB} MB.")
    parsed = importers.parse_session(data)
    cookies, origins = parsed.state["cookies"], parsed.state["origins"]
    if not (cookies or origins):
        reasons = "".join(f" {dropped.name!r}: {dropped.reason}" for dropped in parsed.dropped[:20])
        raise Invalid(f"The file has no cookie or storage that a browser would keep, so nothing was replaced.{reasons}")
    workload_class = _lock_identity(actor, identity).workload_class
    as_profile = get_by_name(Profile.objects.all(), profile, "profile") if profile else workload_class.profile
    regions = [class_route.region for class_route in workload_class.class_routes.all()]
    in_region = get_by_name(Region.objects.all(), region, "region") if region else regions[0]
    if in_region not in regions:
        raise Invalid(f"The class {workload_class} has no route in the region {in_region}.", "region")
    sessions.replace(sessions.SessionKey(identity.pk, as_profile.pk, in_region.pk), parsed.state)
    result = ImportResult(as_profile.name, in_region.name, len(cookies), len(origins), parsed.dropped)
    audit.log("identity.session_imported", identity, actor, **asdict(result) | {"dropped": len(result.dropped)})
    _allow_login(actor, identity)
    return result


@transaction.atomic
def forget_sessions(actor: User, identity: Identity, *, profile: str | None = None, region: str | None = None) -> int:
    """Delete all sessions, or those of a profile or a region, and return their number."""
    matching = _lock_identity(actor, identity).sessions.all()
    if profile:
        matching = matching.filter(profile=get_by_name(Profile.objects.all(), profile, "profile"))
    if region:
        matching = matching.filter(region=get_by_name(Region.objects.all(), region, "region"))
    Identity.objects.filter(pk=identity.pk).update(generation=F("generation") + 1)
    for stored in (deleted := list(matching)):
        stored.delete()
        audit.log("identity.session_forgotten", identity, actor, profile=stored.profile.name, region=stored.region.name)
    return len(deleted)


@transaction.atomic
def allow_login(actor: User, identity: Identity) -> None:
    """Let the next job try to log in after a failed login."""
    _allow_login(actor, _lock_identity(actor, identity))


def _allow_login(actor: User, identity: Identity) -> None:
    Identity.objects.filter(pk=identity.pk).update(open_logins=0)
    if Identity.objects.filter(pk=identity.pk, needs_login=True).update(needs_login=False):
        audit.log("identity.login_allowed", identity, actor)


def _validate_key(text: str) -> str:
    if not re.match(NAME_PATTERN, key := unicodedata.normalize("NFC", text)):
        raise Invalid(str(validate_name.message), "key")
    return key


@transaction.atomic
def set_secret(actor: User, identity: Identity, key: str, value: str) -> None:
    secret = Secret(identity=_lock_identity(actor, identity), key=_validate_key(key))
    if not 0 < len(value) <= MAX_SECRET_LENGTH:
        raise Invalid(f"A secret has from 1 to {MAX_SECRET_LENGTH} characters.", "value")
    if re.search("[\0\ud800-\udfff]", value):
        raise Invalid("A secret must be UTF-8 text, without NUL.", "value")
    secrets.check_value(secret.identity, secret.key, value)
    stored = {"sealed": encryption.encrypt(value, secret.seal_place), "set_at": Now()}
    Secret.objects.update_or_create(identity=identity, key=secret.key, defaults=stored)
    audit.log("identity.secret_set", identity, actor, key=secret.key)
    _allow_login(actor, identity)


@transaction.atomic
def delete_secret(actor: User, identity: Identity, key: str) -> None:
    if not _lock_identity(actor, identity).secrets.filter(key=(key := _validate_key(key))).delete()[0]:
        raise NotFound(f"The identity {identity} has no secret named {key!r}.", "key")
    audit.log("identity.secret_deleted", identity, actor, key=key)


def set_certificate(
    actor: User,
    identity: Identity,
    origins: Sequence[str],
    certificate: bytes,
    key: bytes | None = None,
    passphrase: str = "",
) -> certificates.CertificateSummary:
    """Store a client certificate for these origins. `key` is needed only if the certificate's file has no key."""
    require_manager(actor, identity)
    origins = certificates.parse_origins(origins)
    parsed = read_certificate(certificate, key, passphrase)  # can take seconds, so no lock is held yet
    with transaction.atomic():
        certificates.replace(_lock_identity(actor, identity), origins, parsed)
        audit.log("identity.certificate_set", identity, actor, origins=origins, fingerprint=parsed.fingerprint)
        _allow_login(actor, identity)
        return certificates.summarize(identity.certificates.filter(fingerprint=parsed.fingerprint))[0]


@transaction.atomic
def delete_certificates(actor: User, identity: Identity, origins: Sequence[str] = ()) -> list[str]:
    """Delete the client certificates of these origins, or else of all. Return the origins that had one."""
    rows = _lock_identity(actor, identity).certificates.all()
    stored = sorted(rows.values_list("origin", flat=True))
    origins = certificates.parse_origins(origins) if origins else stored
    if not stored:
        raise NotFound(f"The identity {identity} has no client certificate.")
    if missing := [origin for origin in origins if origin not in stored]:
        raise NotFound(f"The identity {identity} has no client certificate for {missing[0]}.", "origins")
    rows = rows.filter(origin__in=origins)
    for deleted in certificates.summarize(rows):
        details = {"origins": deleted.origins, "fingerprint": deleted.fingerprint}
        audit.log("identity.certificate_deleted", identity, actor, **details)
    rows.delete()
    return origins
