"""Fixtures for restoring a backup as if on another machine."""

import contextlib
import secrets

import pytest
from django.db import connection

from apps.configuration.backups import stored_files
from apps.configuration.sql import run
from apps.core.system import executable_copies
from controlplane.config import storage_url
from controlplane.config.data_folder import DataFolder


@pytest.fixture
def move_to(transactional_db, settings, tmp_path, monkeypatch):
    """Return a function that switches this process to an empty database, an empty storage and no browser builds."""
    original, created = connection.settings_dict["NAME"], []
    monkeypatch.setattr(stored_files, "RETRY_DELAYS_S", (0,))

    def settle_in(name, storage=None):
        (folder := tmp_path / name).mkdir()
        settings.DATA, settings.FUNCTIONS, settings.STORAGE_MEMO = DataFolder(folder), folder / "functions", None
        entry = storage_url.parse(storage) if storage else storage_url.folder_settings(folder / "artifacts")
        settings.STORAGES = settings.STORAGES | {"default": entry}
        monkeypatch.setattr(executable_copies, "get_root", lambda: tmp_path / f"{name}-programs")
        return folder

    def move_to(name, storage=None):
        created.append(database := f"restored_{secrets.token_hex(4)}")
        run(f"CREATE DATABASE {database}")
        connection.close()
        connection.settings_dict["NAME"] = database
        return settle_in(name, storage)

    settle_in("old")
    yield move_to
    with contextlib.closing(connection):
        connection.close()
        connection.settings_dict["NAME"] = original
        for database in created:
            run(f"DROP DATABASE {database} WITH (FORCE)")
