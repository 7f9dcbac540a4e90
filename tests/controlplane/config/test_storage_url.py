"""Parsing LOADLINE_STORAGE_URL, and the options of LOADLINE_DATABASE_URL."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from apps.core.errors import Invalid
from controlplane.config import storage_url
from controlplane.config.data_folder import DataFolder


def test_a_bucket_with_everything():
    url = "s3://id:a%2Fb+c@files.eu/some/prefix/?endpoint_url=https://s3.test:9000&region=eu-west-1"
    assert storage_url.parse(url)["OPTIONS"] == {
        "bucket_name": "files.eu",
        "location": "some/prefix",
        "endpoint_url": "https://s3.test:9000",
        "region_name": "eu-west-1",
        "access_key": "id",
        "secret_key": "a/b+c",
        "security_token": None,
        "session_profile": None,
    }


def test_a_bare_bucket_leaves_the_rest_to_boto3():
    assert storage_url.parse("s3://files")["OPTIONS"] == {"bucket_name": "files", "location": ""}


def test_a_folder():
    assert storage_url.parse("file:///shared/my%20files")["OPTIONS"] == {"location": Path("/shared/my files")}


@pytest.mark.parametrize(
    "url",
    [
        "hunter2",
        "https://id:hunter2@files",
        "s3://",
        "s3://id:hunter2/x@files",
        "s3://hunter2/x@files",
        "s3://id:hunter2?x@files",
        "s3://id:hunter2[@files",
        "s3://hunter2@files",
        "s3://id:hunter2@s3.test:9000/files",
        "s3://id:hunter2@files/a/../b",
        "s3://files?secret=hunter2",
        "s3://files?endpoint_url=",
        "s3://files?endpoint_url=s3.test",
        "s3://files?endpoint_url=http://s3.test:99999",
        "s3://files?endpoint_url=http://id:hunter2@s3.test",
        "s3://files?region=eu west",
        "file://shared/folder",
        "file:shared",
        "file:///shared%00",
    ],
)
def test_a_bad_url_is_refused_in_one_line_without_quoting_it(url):
    with pytest.raises(Invalid, match=r"^LOADLINE_STORAGE_URL [^\n]+\Z") as refusal:
        storage_url.parse(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize(
    ("url", "watched"), [("", "artifacts tmp"), ("file:///shared/files", "files tmp"), ("s3://id:x@b/prefix", "tmp")]
)
def test_only_a_folder_is_watched_and_starting_imports_no_boto3(url, watched):
    script = (
        "import sys, controlplane.asgi, apps.runner.agent.loop; from django.conf import settings;"
        "print(*(path.name for path in settings.WATCHED_FOLDERS[1:]), 'boto3' in sys.modules)"
    )
    command = [sys.executable, "-c", f"import django; django.setup(); {script}"]
    output = subprocess.check_output(command, env=os.environ | {"LOADLINE_STORAGE_URL": url}, text=True)
    assert output == f"{watched} False\n"


def test_the_users_database_options_win_over_the_defaults(monkeypatch):
    monkeypatch.setenv("LOADLINE_DATABASE_URL", "postgres://me@db.test/x?tcp_user_timeout=1&options=-c%20work_mem%3D9")
    options = DataFolder.current().database_settings()["OPTIONS"]
    assert (options["tcp_user_timeout"], options["connect_timeout"], options["keepalives_idle"]) == (1, 5, 4)
    assert options["options"] == "-c idle_in_transaction_session_timeout=10s -c work_mem=9"
