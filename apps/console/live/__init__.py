"""Live pages: web re-renders an open page when it may have changed, and pushes the HTML over a WebSocket."""

from apps.console.live.consumer import application
from apps.console.live.hub import handle_notification

__all__ = ["application", "handle_notification"]
