"""The site that the fault tests' jobs visit, which records every request."""

import secrets
import socket
import struct
import threading
from http.cookies import SimpleCookie
from urllib.parse import parse_qsl, urlsplit

from tests.faults.record import Request
from tests.support.servers.sites import Reply, Site

_SO_TIMESTAMP = 29
_TIMEVAL = struct.Struct("ll")
# The page sends requests for as long as it lives, so a context that outlasts its lease shows in the record.
_PAGE = """<!doctype html><link rel="icon" href="data:,"><h1>%(key)s</h1>
<button onclick="call('act').then(() => show('acted'))">Buy</button>
<script>
  const call = what => fetch(`/${what}?key=%(key)s&run=%(run)s`, {method: "POST"});
  const show = id => document.body.append(Object.assign(document.createElement("p"), {id, textContent: id}));
  let beats = 0;
  setInterval(() => call("beat").then(() => ++beats == 3 && show("done")), 400);
</script>"""


class Shop(Site):
    """Each load of its page begins a run, which the page's later requests name. Each also changes the token."""

    def __init__(self):
        super().__init__()
        self.requests = []
        self.socket.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMP, 1)
        self._arrival = threading.local()
        self.pages = {"/page": self._page, "/beat": self._call, "/act": self._call}

    def finish_request(self, request, client_address):
        """Take the arrival time from the kernel. This thread may run much later, after the lease has rightly ended."""
        data, stamps, *_ = request.recvmsg(1, socket.CMSG_SPACE(_TIMEVAL.size), socket.MSG_PEEK)
        if data:
            seconds, microseconds = _TIMEVAL.unpack(stamps[0][2])
            self._arrival.at = seconds + microseconds / 1e6
            super().finish_request(request, client_address)

    def _page(self, visit):
        key, run, token = _query(visit)["key"], secrets.token_hex(6), secrets.token_hex(6)
        cookie = SimpleCookie(visit.headers.get("Cookie", "")).get("token")
        self.requests.append(Request(key, run, "page", self._arrival.at, cookie.value if cookie else "", token))
        return _last_reply(_PAGE % {"key": key, "run": run}, {"Set-Cookie": f"token={token}; HttpOnly"})

    def _call(self, visit):
        query = _query(visit)
        self.requests.append(Request(query["key"], query["run"], visit.path[1:], self._arrival.at))
        return _last_reply("", {})


def _query(visit):
    return dict(parse_qsl(urlsplit(visit.target).query))


def _last_reply(body, headers):
    """Only a connection's first request is stamped."""
    return Reply(body, headers={"Connection": "close", **headers})
