"""A migrated, empty PostgreSQL cluster, created once in a test run and copied for each system that needs one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from apps.core.system import files
from controlplane.config.data_folder import DataFolder

FOLDER_VARIABLE = "_LOADLINE_TEST_TEMPLATE"
"""The variable that names the folder which a run's processes share. A benchmark has none, and starts from nothing."""


def copy_to(folder: DataFolder):
    """Copy the cluster into the data folder, so that its first start needs no `initdb` and no migrations."""
    # Under root on another system the cluster has to be outside the folder, where only a first start puts it.
    if FOLDER_VARIABLE in os.environ and (sys.platform == "linux" or os.geteuid()):
        folder.create()
        shutil.copytree(_cluster(Path(os.environ[FOLDER_VARIABLE])), folder.path / "postgres")


def _cluster(place):
    with files.lock(place / "lock"):
        if not (place / "made").exists():
            env = {name: value for name, value in os.environ.items() if not name.startswith("LOADLINE_")}
            migrate = [sys.executable, "-m", "controlplane", "migrate", "--skip-checks", "--verbosity=0"]
            subprocess.run(migrate, env=env | {"LOADLINE_DATA": str(place / "data")}, check=True)
            (place / "made").touch()
    return place / "data" / "postgres"
