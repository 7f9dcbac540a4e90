"""Keeps touch emulation in force in the pages and frames of a context.

Chromium resets it for a whole page when any CDP session with that page detaches, as a removed frame's does. It also
applies the mouse of `--blink-settings` again whenever a page's preferences change.
"""

from apps.browser.cdp.connection import CdpSession


class TouchEmulation:
    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._sessions: set[CdpSession] = set()

    def add_session(self, session: CdpSession) -> None:
        """Emulate touch in a session with a page or a frame, the worker's own or a relay client's."""
        self._sessions.add(session)
        session.on("close", lambda: self._on_closed(session))
        if self._is_enabled:
            self._post(session)

    def set_enabled(self, is_enabled: bool) -> None:
        """Turn it on or off. Each session does so before it runs any later command."""
        self._is_enabled = is_enabled
        for session in self._sessions:
            self._post(session)

    def reapply(self) -> None:
        if self._is_enabled:
            self.set_enabled(True)

    def _on_closed(self, session: CdpSession) -> None:
        self._sessions.discard(session)
        self.reapply()

    def _post(self, session: CdpSession) -> None:
        session.post("Emulation.setTouchEmulationEnabled", {"enabled": self._is_enabled})
