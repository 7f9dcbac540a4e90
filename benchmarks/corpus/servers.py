"""Start the servers of the corpus on loopback, and give each page's URL."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from benchmarks.corpus import libraries, web_server
from tests.support.system import CHECKOUT, PATIENCE_S, free_port, status_of
from tests.support.waiting import until


class _PythonApp(NamedTuple):
    command: list[str | Path]
    """The port is added as its last argument."""
    path: str = "/"


_APPS_FOLDER = Path(__file__).parent / "python_apps"
_STREAMLIT_OPTIONS = [
    "--browser.gatherUsageStats=false",
    "--server.address=127.0.0.1",
    "--server.headless=true",
    "--server.fileWatcherType=none",
    "--server.port",
]
PYTHON_APPS = {
    "dash": _PythonApp([libraries.PYTHON, _APPS_FOLDER / "dash_app.py"]),
    "django-admin": _PythonApp([sys.executable, _APPS_FOLDER / "django_admin.py"], "/admin/auth/user/1/change/"),
    "streamlit": _PythonApp(
        [libraries.PYTHON, "-m", "streamlit", "run", _APPS_FOLDER / "streamlit_app.py", *_STREAMLIT_OPTIONS]
    ),
}
PAGES = tuple(sorted([*(file.stem for file in web_server.PAGES_FOLDER.glob("*.html")), *PYTHON_APPS]))
# These are longer than the viewport, so their screenshots use `full_page`.
LONG_PAGES = frozenset({"aos", "bootstrap", "dash", "django-admin", "gsap", "lazysizes"})


class Corpus(NamedTuple):
    urls: dict[str, str]
    addresses: list[str]
    """Every address that the pages connect to, for a route's `allow_private`."""


@contextmanager
def serving(pages: Collection[str] = PAGES) -> Iterator[Corpus]:
    libraries.install()
    with ExitStack() as stack:
        addresses = list(stack.enter_context(web_server.serving()))
        urls = {page: f"http://{addresses[0]}/{page}" for page in pages}
        for page in sorted(PYTHON_APPS.keys() & set(pages)):
            addresses.append(stack.enter_context(_running(page)))
            urls[page] = f"http://{addresses[-1]}{PYTHON_APPS[page].path}"
        yield Corpus(urls, addresses)


@contextmanager
def _running(name: str) -> Iterator[str]:
    """Run a Python app in a temporary folder, and yield its address once it responds."""
    app, port = PYTHON_APPS[name], free_port()
    url = f"http://127.0.0.1:{port}{app.path}"
    env = {key: value for key, value in os.environ.items() if key != "DJANGO_SETTINGS_MODULE"}
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        process = subprocess.Popen(
            [*app.command, str(port)],
            cwd=folder,
            env=env | {"PYTHONPATH": str(CHECKOUT)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
        try:
            until(lambda: process.poll() is not None or status_of(url), PATIENCE_S)
            if status_of(url) != 200:
                raise RuntimeError(f"The {name} app did not start:\n{log.read_text()}")
            yield f"127.0.0.1:{port}"
        finally:
            process.kill()
            process.wait()
