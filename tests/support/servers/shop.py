"""A site with accounts, whose sessions a test can end."""

import secrets
from urllib.parse import parse_qs

from tests.support.servers.sites import Reply

PASSWORD = "tr0ub4dor-and-3"
FORM = """<title>Sign in</title><form method=post action=/session>
<input id=user name=user><input id=password name=password type=password><button>Sign in</button></form>"""


class Shop:
    def __init__(self, site):
        self.site, self.sessions, self.tries, self.orders = site, set(), 0, 0
        site.add("/login", lambda visit: to("/account") if self.knows(visit) else FORM)
        site.add("/session", self.log_in)
        site.add("/account", self.private("<a id=out href=/out>Sign out</a><h1>Your account</h1>"))
        site.add("/order", self._order)

    def knows(self, visit):
        return visit.headers.get("Cookie", "").removeprefix("sid=") in self.sessions

    def session(self, *, is_live):
        """As an identity has it stored."""
        self.sessions.update(["kept"] * is_live)
        return {"cookies": [{"name": "sid", "value": "kept", "domain": "127.0.0.1", "path": "/", "expires": -1}]}

    def private(self, page, otherwise=None):
        return lambda visit: page if self.knows(visit) else otherwise or to("/login")

    def login(self, **signs):
        steps = [
            {"do": "fill", "selector": "#user", "value": "buyer"},
            {"do": "fill", "selector": "#password", "secret": "password"},
            {"do": "click", "selector": "button"},
        ]
        return {"url": self.site.url("/login"), "steps": steps, **(signs or {"logged_out": "#password"})}

    def log_in(self, visit):
        self.tries += 1
        if parse_qs(visit.body.decode()).get("password") != [PASSWORD]:
            return f"<p>Wrong password</p>{FORM}"
        self.sessions.add(session := secrets.token_hex(8))
        return to("/account", **{"Set-Cookie": f"sid={session}; Path=/"})

    def _order(self, visit):
        """Takes the order, and ends the session."""
        self.orders += 1
        self.sessions.clear()
        return to("/login")


def to(path, **headers):
    return Reply(status=303, headers={"Location": path, **headers})
