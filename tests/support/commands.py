"""Run a management command in the test's own process."""

import io

from django.core.management import call_command


def command(*args, out=None):
    """Run the command, and return its standard output."""
    out = out or io.StringIO()
    call_command(*map(str, args), stdout=out, stderr=io.StringIO())
    return out.getvalue()
