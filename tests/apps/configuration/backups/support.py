"""Helpers that make, open and restore backups, and dump a system for comparison."""

import io
import json
import secrets
from functools import partial

from django.conf import settings
from django.contrib.auth.models import User
from django.core.files.storage import default_storage

from apps.configuration.backups import create_backup, restore_backup
from apps.configuration.backups.archive import SystemKeys
from apps.configuration.sql import run
from apps.core.storage import marker as storage_marker
from apps.identities import credentials
from apps.identities.models import Identity
from apps.jobs.scheduling.claims import claim_job
from apps.jobspec.outcome import Capture
from apps.policies.models import WorkloadClass
from tests.support.factories.records import finish, submit


def back_up(out=None, report_progress=print):
    out = out or io.BytesIO()
    result = create_backup.write(
        User.objects.get(username="admin"), out, ["a safe"], with_browsers=True, report_progress=report_progress
    )
    return out.getvalue(), result


def open_backup(data):
    source = io.BytesIO(data) if isinstance(data, bytes) else data
    return restore_backup.OpenedBackup(source, SystemKeys(settings.SECRET_KEY, settings.ENCRYPTION_KEYS()))


def restore(data, *, takes_over=False):
    keep_keys = partial(settings.DATA.save_missing_keys, settings.SECRET_KEY, [])
    return restore_backup.restore(
        open_backup(data), "admin", takes_over=takes_over, report_progress=print, save_keys=keep_keys
    )


def finish_job_with_artifact(group, size=100):
    submit()
    captures = [Capture("page.png", "image/png", secrets.token_bytes(size))]
    return finish(claim_job(group), result={"text": "tab\t line\n nul\0 \\. 日本語"}, captures=captures)


def add_identity(admin, name):
    identity = Identity.objects.create(name=name, workload_class=WorkloadClass.objects.get(name="default"))
    cookie = {"name": "sid", "value": f"of-{name}", "domain": "site.example", "path": "/", "expires": -1}
    credentials.import_session(admin, identity, json.dumps({"cookies": [cookie]}).encode())
    credentials.set_secret(admin, identity, "password", f"password of {name}")
    return identity


def table_names():
    return [name for (name,) in run("SELECT tablename FROM pg_tables WHERE schemaname = current_schema()")]


def dump_system():
    """Dump every table, sequence, constraint and file. It reads the catalog, to find what a backup omits."""
    names = set(table_names()) - {"django_migrations"}
    rows = {name: sorted(run(f'SELECT whole::text FROM "{name}" AS whole')) for name in names}
    sequences = run("SELECT sequencename, last_value FROM pg_sequences WHERE sequencename !~ 'migrations|unfinished'")
    constraints = run(
        "SELECT conname, pg_get_constraintdef(oid) FROM pg_constraint "
        "WHERE connamespace = 'public'::regnamespace AND conname !~ 'unfinished'"
    )
    rows.pop("loadline_unfinished_restore", None)
    return rows | {"sequences": sorted(sequences), "constraints": sorted(constraints), "files": read_stored_files()}


def read_stored_files(folder=""):
    subfolders, names = default_storage.listdir(folder)
    contents = {key: read_stored_file(key) for name in names if (key := folder + name) != storage_marker.NAME}
    for name in subfolders:
        contents |= read_stored_files(f"{folder}{name}/")
    return contents


def read_stored_file(key):
    with default_storage.open(key) as file:
        return file.read()
