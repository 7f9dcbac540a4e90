"""A minimal event emitter."""

import logging
from collections.abc import Callable
from typing import Any

logger = logging.getLogger(__name__)

Listener = Callable[..., object]


class EventEmitter:
    def __init__(self) -> None:
        self._listeners: dict[str, tuple[Listener, ...]] = {}

    def on(self, event: str, listener: Listener) -> None:
        self._listeners[event] = (*self._listeners.get(event, ()), listener)

    def off(self, event: str, listener: Listener) -> None:
        self._listeners[event] = tuple(other for other in self._listeners.get(event, ()) if other != listener)

    def emit(self, event: str, *arguments: Any) -> None:
        """Call the listeners in the order in which they were added."""
        for listener in self._listeners.get(event, ()):
            try:
                listener(*arguments)
            except Exception:  # all of a browser's jobs share one connection, which this must not end
                logger.exception("A listener for %s failed", event)
