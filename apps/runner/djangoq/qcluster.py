"""The entry point of a django-q2 cluster. It imports modules before forking, so that workers share their memory."""

import gc
import importlib
import sys

import django
from django.core.management import call_command


def main(preload: list[str]) -> None:
    gc.disable()  # a collection leaves holes in memory pages, which each worker would fill, and so copy
    django.setup()
    for module in (*preload, "django_q.cluster", "apps.runner.djangoq.broker"):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    call_command("qcluster", skip_checks=True)


if __name__ == "__main__":
    main(sys.argv[1:])
