"""Live pages: web renders each open page again when it may have changed, and pushes it to the sockets that show it."""

from apps.console.live.consumer import application
from apps.console.live.hub import handle_notification

__all__ = ["application", "handle_notification"]
