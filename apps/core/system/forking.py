"""Fork a child process that shares this one's imported modules, and otherwise starts as a new program would.

Django and the apps take about 60 MB in each interpreter that imports them. A forked child copies only the memory
pages that it writes to.
"""

import contextlib
import gc
import importlib
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterable

import django

from apps.core.system import heap

_STDIN = 0


def preload(modules: Iterable[str]) -> None:
    """Set up Django and import the modules, so that the children forked after this share them."""
    with heap.importing():
        django.setup()
        for module in modules:
            importlib.import_module(module)


class ForkedProcess:
    """A child that calls `target` in a session of its own. `pid`, `poll` and `wait` are those of `subprocess.Popen`.

    The parent must have no other thread and no database connection, and must stop the child before it exits.
    """

    def __init__(self, title: str, target: Callable[[], object], *, stdin: int | None = None) -> None:
        """`title` is the command line that `ps` shows. Without a `stdin` descriptor, the child reads /dev/null."""
        # Until the child has reset them, a signal would run the parent's handlers there.
        signal_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())

        def run() -> None:
            os.setsid()
            _reset_signal_handlers()
            _replace_descriptors(stdin)
            _set_title(title)
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
            target()

        try:
            gc.freeze()  # the child must not finalise the parent's objects
            self._process = multiprocessing.get_context("fork").Process(target=run, name=title)
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, signal_mask)
        assert self._process.pid
        self.pid = self._process.pid

    def poll(self) -> int | None:
        return self._process.exitcode

    def wait(self) -> int | None:
        self._process.join()
        return self._process.exitcode


def _reset_signal_handlers() -> None:
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)


def _replace_descriptors(stdin: int | None) -> None:
    """Keep only the standard streams. An inherited file lock or socket would otherwise outlive the parent.

    The others become /dev/null. If they were closed, their numbers would be used again, and an inherited object,
    such as a memory map of `multiprocessing`, would close another's descriptor when it is freed.
    """
    null = os.open(os.devnull, os.O_RDONLY)
    os.dup2(null if stdin is None else stdin, _STDIN)
    sys.stdin = os.fdopen(_STDIN, closefd=False)
    for descriptor in map(int, os.listdir("/dev/fd")):  # noqa: PTH208 (the names are numbers)
        if descriptor > 2 and descriptor != null:
            os.dup2(null, descriptor, inheritable=False)
    os.close(null)


def _set_title(title: str) -> None:
    # setproctitle is installed only on Linux. On macOS it can crash a forked process.
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module("setproctitle").setproctitle(title)
