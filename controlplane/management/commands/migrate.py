"""`loadline migrate`: Django's command, with checks for a running older version and for the wrong keys."""

from typing import Any

from django.conf import settings
from django.core.management.commands import migrate
from django.db import connection

from apps.core.errors import Conflict
from apps.core.models import Installation
from apps.fleet import encryption_keys
from controlplane.launcher import schema
from controlplane.web import address as web_address


class Command(migrate.Command):
    help = "Upgrade the database's schema. `up` and `web` do this when they start."

    def handle(self, *args: Any, **options: Any) -> None:
        dry_run = options["check_unapplied"] or options["plan"]
        # Every command migrates the embedded database, and a web that started on the old schema would then fail.
        is_in_use = settings.DATA.embedded and web_address.find_running(settings.DATA)
        if not dry_run and is_in_use and schema.has_pending_migrations():
            raise Conflict(
                f"An older version of Loadline is running on {settings.DATA.path}, so the database was not upgraded. "
                "Stop that version, and run this command again."
            )
        # Migrations encrypt data and drop the plain copy, so with another system's key they would destroy it.
        if Installation._meta.db_table in connection.introspection.table_names():
            try:
                encryption_keys.register_before_migrating(dry_run=dry_run)
            except Conflict as conflict:
                raise Conflict(
                    f"{conflict} The database was not upgraded, so run `adopt keys` with the previous version."
                ) from None
        super().handle(*args, **options)
