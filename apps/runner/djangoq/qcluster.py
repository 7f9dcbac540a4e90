"""The entry points of a django-q2 cluster. They import modules before forking, so that workers share their memory."""

import sys
from collections.abc import Sequence

from django.core.management import call_command
from django_q.conf import Conf

from apps.core.system import forking


def main(preload: Sequence[str]) -> None:
    """Run the cluster that the settings describe."""
    forking.preload([*preload, "django_q.cluster", "apps.runner.djangoq.broker"])
    call_command("qcluster", skip_checks=True)


def main_when_forked(preload: Sequence[str]) -> None:
    """Wait for the cluster's size and queue on standard input, and run it. Return if the parent exits first."""
    if line := sys.stdin.readline():
        workers, queue = line.split()
        # django-q2 copied its settings when the parent imported it.
        Conf.WORKERS, Conf.CLUSTER_NAME = int(workers), queue
        main(preload)


if __name__ == "__main__":
    main(sys.argv[1:])
