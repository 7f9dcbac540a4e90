"""Delete the rows that refer to functions by the module paths of version 0.1.0.

Every host is stopped during a migration, and nothing is lost:

- A group's task: a starting agent purges its queue, closes its pending groups and opens new ones.
- A measurement's or comparison's task: its reservation ends when its host starts again, and no cluster reads the queue
  of an ended reservation.
- A notification lane's task: whoever starts the lanes deletes these, and queues new ones.
- A periodic task's turn: without a row, the task is due at once.
"""

from django.db import migrations


class Migration(migrations.Migration):
    dependencies = [("runner", "0001_initial"), ("django_q", "0007_ormq")]

    operations = [migrations.RunSQL(["DELETE FROM django_q_ormq", "DELETE FROM runner_turn"], migrations.RunSQL.noop)]
