"""Encrypting a job's input for the database, and masking its credentials for display.

Migration 0004 imports this module, so its path and the names that it uses must stay.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from django.conf import settings
from django.utils.crypto import salted_hmac

from apps.core.encryption import Binary, DataKey

# Stored values are bound to these names, so they can never change.
KEY, WORK, HTML, WEBHOOK = "input of a job", "work", "html", "webhook"
ASSET_NAME, ASSET_DATA = "asset name", "asset data"


@dataclass(frozen=True)
class PlainInput:
    """The parts of a job's input that are stored encrypted, under a data key of its own."""

    work: dict[str, Any]
    html: Binary | None = None
    webhook: str | None = None

    @cached_property
    def key(self) -> DataKey:
        return DataKey.generate()

    def columns(self) -> dict[str, Any]:
        """Return the values for a JobInput, apart from its wrapped key."""
        work = json.dumps(self.work, allow_nan=False, separators=(",", ":")).encode()
        return {
            "encrypted_work": self.key.encrypt(work, WORK),
            "encrypted_html": None if self.html is None else self.key.encrypt(self.html, HTML),
            "html_bytes": None if self.html is None else len(self.html),
            "encrypted_webhook": self.key.encrypt(self.webhook.encode(), WEBHOOK) if self.webhook else None,
        }


def asset_columns(key: DataKey, name: str, data: Binary) -> dict[str, Any]:
    """Return the values for an Asset of the input that has this key."""
    return {
        "encrypted_name": key.encrypt(name.encode(), ASSET_NAME),
        "encrypted_data": key.encrypt(data, ASSET_DATA),
        "size": len(data),
    }


def keyed_digest(digest: str, key: str | None = None) -> str:
    """Mix the secret key into a request's digest, so that the stored value cannot confirm a guessed password."""
    return salted_hmac("job request digest", digest, key, algorithm="sha256").hexdigest()


def digest_matches(stored: str, digest: str) -> bool:
    """Compare a request's digest with a stored one. An earlier secret key is kept among the encryption keys."""
    return any(stored == keyed_digest(digest, key) for key in [settings.SECRET_KEY, *settings.ENCRYPTION_KEYS()])


def mask_secrets(job: dict[str, Any]) -> dict[str, Any]:
    """Return the job with *** in place of header values, the password of `auth` and what a recording types."""
    if (auth := job.get("auth")) and auth.get("password") is not None:
        job = job | {"auth": auth | {"password": "***"}}
    if recording := job.get("recording"):
        from apps.jobspec import recording_redaction  # noqa: PLC0415 (every command would import pydantic)

        job = job | {"recording": recording_redaction.hide_typed_text(recording)}
    return job | {"headers": dict.fromkeys(job["headers"], "***")} if job.get("headers") else job


def mask_credentials(work: Mapping[str, Any]) -> dict[str, Any]:
    """Return the work with *** in place of URLs' credentials, and of all that `mask_secrets` hides."""
    masked = mask_secrets(_mask_url_credentials(work))
    if "steps" in masked:
        masked["steps"] = [_mask_url_credentials(step) for step in masked["steps"]]
    if recording := masked.get("recording"):
        masked["recording"] = recording | {"steps": [_mask_url_credentials(step) for step in recording["steps"]]}
    return masked


def _mask_url_credentials(part: Mapping[str, Any]) -> dict[str, Any]:
    return {**part, **({"url": re.sub("^(https?://)[^/]*@", r"\1***@", part["url"])} if part.get("url") else {})}
