"""Background tasks and threads that log an unexpected exception and restart."""

import asyncio
import logging
import threading
import time
from collections.abc import Awaitable, Callable

logger = logging.getLogger(__name__)

RESTART_DELAY_S = 1


async def keep_running(name: str, work: Callable[[], Awaitable[object]]) -> None:
    """Await `work()` until it returns or is cancelled, and call it again after every exception."""
    while True:
        try:
            await work()
        except Exception:
            logger.exception("The background task '%s' failed, and will be restarted.", name)
            await asyncio.sleep(RESTART_DELAY_S)
        else:
            return


def start_thread(name: str, work: Callable[[], object]) -> None:
    """Run `work()` in a daemon thread until it returns, and call it again after every exception."""

    def run() -> None:
        while True:
            try:
                work()
            except (Exception, SystemExit):  # SystemExit would end the thread silently
                logger.exception("The background thread '%s' failed, and will be restarted.", name)
                time.sleep(RESTART_DELAY_S)
            else:
                return

    threading.Thread(target=run, name=name, daemon=True).start()
