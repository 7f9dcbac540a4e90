"""The ASGI application: routes requests to the API, the console and its WebSocket, and runs web's background tasks."""

import asyncio
import gc
import importlib
import logging
from contextlib import suppress

from django import db
from django.conf import settings
from django.db import connection

from apps.console.live import consumer, hub
from apps.core.db import outages
from apps.core.db.connections import WEB_POOL_SIZE, Connection
from apps.core.events import event_log, pg_listener
from apps.core.system import open_files
from apps.core.system.background import keep_running
from apps.jobs import reaper
from apps.jobs.waiters import job_waiters
from apps.notifications import event_types
from controlplane import periodic_tasks
from controlplane.web.connection_limits import LIMITS, MAX_WAITING_REQUESTS
from controlplane.web.handlers import API_URLS, ApiHandler, ConsoleHandler, requests_in_progress
from controlplane.web.memory import releaser
from controlplane.web.proxy_headers import PublicUrlMiddleware
from controlplane.web.request_body import Message, Receive, Send
from controlplane.web.routing import API_PREFIXES

# Requests run in many threads, and without the pool each would open a connection.
connection.settings_dict["CONN_MAX_AGE"] = 0
connection.settings_dict["CONN_HEALTH_CHECKS"] = False  # our backend has a health check that needs no round trip
connection.settings_dict["OPTIONS"]["pool"] = {
    "min_size": 2,
    "max_size": WEB_POOL_SIZE,
    "timeout": 10,
    "connection_class": Connection,
    # The pool's backoff would grow for minutes and outlast the outage. Let the next request reconnect instead.
    "reconnect_timeout": 2,
}

logger = logging.getLogger(__name__)

_POLL_S = 2
_RELEASE_MEMORY_S = 3
_BATCH_EVENTS_S = 0.3
"""Events that arrive within this time of each other are turned into notifications in one batch."""
_RESPOND_FIRST_S = 0.02
"""Requests that wait for a job get their response before its notifications are queued, since both need the GIL."""
_api = ApiHandler()
_console = ConsoleHandler()


async def _route(scope: Message, receive: Receive, send: Send) -> None:
    if scope["type"] == "lifespan":
        await _lifespan(receive, send)
    elif scope["type"] == "websocket":
        await _websocket(scope, receive, send)
    else:
        await (_api if scope["path"].startswith(API_PREFIXES) else _console)(scope, receive, send)


application = PublicUrlMiddleware(_route, settings.PUBLIC_URL, settings.TRUSTED_PROXIES)


async def _websocket(scope: Message, receive: Receive, send: Send) -> None:
    if permit := requests_in_progress.try_acquire():
        with permit:
            await consumer.application(scope, receive, send)
    else:
        await send({"type": "websocket.close"})


async def _lifespan(receive: Receive, send: Send) -> None:
    await receive()
    if LIMITS.waiting_requests < MAX_WAITING_REQUESTS:
        logger.warning(
            "The limit on open files is %s, so web takes only %s requests that wait for a job. "
            "Raise the hard limit (`ulimit -Hn`, or LimitNOFILE under systemd) to 16384 or more.",
            open_files.get_limit(),
            LIMITS.waiting_requests,
        )
    await asyncio.to_thread(importlib.import_module, API_URLS)
    gc.freeze()  # a full collection would otherwise walk all of Django, while every request waits
    releaser.start()
    has_events = asyncio.Event()
    background = asyncio.gather(
        keep_running("event listener", lambda: _listen(has_events)),
        keep_running("overdue jobs", _run_periodic_tasks),
        keep_running("notifications", lambda: _dispatch_notifications(has_events)),
        keep_running("awaited jobs", job_waiters.poll),
        keep_running("memory release", _release_memory),
    )
    await send({"type": "lifespan.startup.complete"})
    await receive()
    background.cancel()
    with suppress(asyncio.CancelledError):
        await background
    with suppress(*outages.UNAVAILABLE):
        await asyncio.to_thread(job_waiters.cancel_abandoned)
    await asyncio.to_thread(lambda: connection.close_pool())  # type: ignore[attr-defined]
    await send({"type": "lifespan.shutdown.complete"})


async def _listen(has_events: asyncio.Event) -> None:
    async for notification in pg_listener.listen(event_log.EVENTS_CHANNEL):
        if notification == pg_listener.CONNECTED:
            # Replace the pool's connections after an outage, or requests would find the dead ones one by one.
            await asyncio.to_thread(lambda: connection.pool.drain())  # type: ignore[attr-defined]
        job_waiters.on_notification(notification)
        hub.handle_notification(notification)
        if notification.kind in event_types.MESSAGES:
            has_events.set()


async def _dispatch_notifications(has_events: asyncio.Event) -> None:
    """Queue deliveries for new events, and send them from this machine if no host is left to do it."""

    def once() -> bool:
        try:
            return periodic_tasks.WEB_LANE_SUPERVISOR.supervise()
        except outages.UNAVAILABLE:
            pass
        except Exception:
            logger.exception("Could not queue notification deliveries. Will retry.")
        finally:
            db.close_old_connections()
        return False

    while True:
        with suppress(TimeoutError):
            await asyncio.wait_for(has_events.wait(), _POLL_S)
        await asyncio.sleep(_RESPOND_FIRST_S)
        has_events.clear()
        while await asyncio.to_thread(once):
            pass
        await asyncio.sleep(_BATCH_EVENTS_S)


async def _run_periodic_tasks() -> None:
    """Cancel abandoned jobs, fence expired leases, expire overdue jobs and run the fleet's periodic tasks."""
    contact = reaper.DatabaseContact()

    def once() -> None:
        try:
            job_waiters.cancel_abandoned()
            reaper.reap(contact)
            periodic_tasks.run_web_tasks()
        except outages.UNAVAILABLE:
            contact.is_lost = True
        except Exception:
            logger.exception("Web's periodic tasks failed. Will retry.")
        finally:
            db.close_old_connections()

    while True:
        await asyncio.sleep(_POLL_S)
        await asyncio.to_thread(once)


async def _release_memory() -> None:
    while True:
        await asyncio.sleep(_RELEASE_MEMORY_S)
        await asyncio.to_thread(releaser.release_if_quieter, requests_in_progress.used)
        await asyncio.to_thread(releaser.release_if_changed)
