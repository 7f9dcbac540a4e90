"""A group stores the role of each of its processes."""

import pytest
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from apps.core.system.processes import ProcessRef
from apps.fleet import groups
from apps.fleet.models import Group
from tests.support.factories.records import add_group

pytestmark = pytest.mark.django_db
WORKER, DRIVER, BROWSER = ProcessRef(10, 1.0), ProcessRef(30, 3.0), ProcessRef(20, 2.0)


@pytest.mark.parametrize("role", ["driver", "browser"])
def test_a_role_does_not_depend_on_the_number_of_processes(host, role):
    groups.record_processes(add_group(host), {"worker": WORKER, role: ProcessRef(40, 4.0)})
    assert Group.objects.get().pids == {"worker": 10, role: 40}


@pytest.mark.parametrize(
    ("processes", "pids"),
    [([], {}), ([WORKER], {"worker": 10}), ([WORKER, DRIVER, BROWSER], {"worker": 10, "driver": 30, "browser": 20})],
    ids=["pending", "starting", "active"],
)
def test_the_migration_gives_roles_to_the_processes_that_0_1_0_recorded(host, processes, pids):
    add_group(host)
    Group.objects.update(processes=processes)
    loader, name = MigrationLoader(connection), ("fleet", "0004_group_process_roles")
    migration = loader.get_migration(*name)
    connection.check_constraints()  # a table with deferred checks cannot be altered
    with connection.schema_editor() as editor:
        editor.execute("ALTER TABLE fleet_group DROP COLUMN process_roles")
        migration.apply(loader.project_state(name, at_end=False), editor)
    assert Group.objects.get().pids == pids
