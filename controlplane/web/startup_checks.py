"""The checks before web starts serving: it must have the fleet's keys and storage."""

import logging

from django.db import connection

from apps.core.models import Installation
from apps.core.storage import marker as storage_marker
from apps.core.storage.errors import StorageUnavailable
from apps.fleet import encryption_keys
from apps.policies import admin_password

logger = logging.getLogger(__name__)


def check_before_serving() -> None:
    try:
        encryption_keys.require_compatible(encryption_keys.WEB_HOLDER)
        _require_storage()
        encryption_keys.register(encryption_keys.WEB_HOLDER)
        if admin := admin_password.get_admin_needing_password():
            logger.warning(
                "No admin has a password for the console. Run `loadline changepassword %s`, "
                "or set LOADLINE_ADMIN_PASSWORD and restart web.",
                admin,
            )
    finally:
        connection.close()  # web turns on the pool


def _require_storage() -> None:
    try:
        storage_marker.verify(may_be_first=True)
    except StorageUnavailable as error:
        if not Installation.objects.get().storage_is_marked:
            raise
        # Web only reads artifacts, and its other work should continue through an outage of the storage.
        logger.warning("%s Web starts without having checked that the fleet uses the same storage.", error)
