"""Open an API client for the local system, the one in LOADLINE_DATA, with a temporary token."""

import contextlib
import threading
import time
from collections.abc import Iterator

from django import db
from django.contrib.auth.models import User

from apps.core.auth import tokens
from apps.core.db import outages
from apps.core.db.name_lookup import get_by_name
from apps.core.errors import Unavailable
from apps.fleet import hosts
from controlplane.client import Client
from controlplane.client.connection import OnRetry
from controlplane.config.data_folder import DataFolder
from controlplane.web import address as web_address

_RENEW_S = tokens.TEMPORARY_LIFETIME.total_seconds() / 4


class TemporaryToken:
    """A short-lived token that is renewed as it is used, so that it soon expires if this process is killed."""

    def __init__(self, user: User) -> None:
        self._user = user
        self._token, self._secret = tokens.issue_temporary(user)
        # The wall clock, because the monotonic one stands still while a laptop sleeps.
        self._renewed_at = time.time()
        self._is_open = True
        self._lock = threading.Lock()

    def secret(self) -> str:
        # While the database is unavailable web responds 503, and the client calls this again for each retry.
        with self._lock, contextlib.suppress(*outages.UNAVAILABLE):
            if self._is_open and abs(time.time() - self._renewed_at) > _RENEW_S:
                with contextlib.closing(db.connection):  # close this thread's own connection
                    if not tokens.renew_temporary(self._token):
                        self._token, self._secret = tokens.issue_temporary(self._user)
                self._renewed_at = time.time()
        return self._secret

    def close(self) -> None:
        with self._lock, contextlib.suppress(*outages.UNAVAILABLE), contextlib.closing(db.connection):
            self._is_open = False
            tokens.delete_temporary(self._token)


@contextlib.contextmanager
def open_client(actor: str, patience_s: float, on_retry: OnRetry) -> Iterator[Client]:
    user = get_by_name(User.objects.filter(is_active=True), actor, "--as")
    if not hosts.live().exists():
        raise Unavailable("No host is ready. Start `loadline up`, with the same LOADLINE_DATA.")
    with contextlib.ExitStack() as stack:
        if not (web := web_address.find_running(DataFolder.current())):
            from controlplane.web import server  # noqa: PLC0415 (it imports uvicorn and the API)

            web = stack.enter_context(server.run_in_process())
        token = stack.enter_context(contextlib.closing(TemporaryToken(user)))
        db.connection.close()  # it would not survive a restart of the database
        client = Client(web.url, token.secret, patience_s=patience_s, headers={"Host": web.name}, on_retry=on_retry)
        yield stack.enter_context(client)
