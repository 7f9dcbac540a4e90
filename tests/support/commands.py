import io

from django.core.management import call_command


def command(*args, out=None):
    """Runs one of ours in this process, and gives its standard output."""
    out = out or io.StringIO()
    call_command(*map(str, args), stdout=out, stderr=io.StringIO())
    return out.getvalue()
