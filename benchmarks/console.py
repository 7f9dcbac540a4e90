"""The `console` benchmark: the console with many open pages, then with many stored jobs."""

import json
import time
from typing import Any

from benchmarks.console_pages import open_pages, page_loads
from benchmarks.console_pages.visitor import PASSWORD, Visitor
from benchmarks.support import history, pages
from tests.support.servers.sites import Site
from tests.support.system import System

# Ten users with the admin, covering every role.
_USERS = [
    *({"name": f"operator-{number}", "roles": ["operator"]} for number in (1, 2)),
    *({"name": f"viewer-{number}", "roles": ["viewer"]} for number in (1, 2)),
    *({"name": f"submitter-{number}", "submits_to": ["default"]} for number in (1, 2)),
    {"name": "approver", "roles": ["approver"]},
    {"name": "second-admin", "roles": ["admin"]},
    {"name": "owner"},
]


def run(pairs: int = 5, round_s: int = 20, sockets: int = 50, stored: int = 1_000_000) -> dict[str, Any]:
    """Throughput with and without open pages, in alternating rounds. Then every page's load time, with jobs stored."""
    with Site() as site, System(env={"LOADLINE_ADMIN_PASSWORD": PASSWORD}) as system:
        policy = {
            "routes": [{"name": "default", "allow_private": [site.address]}],
            "users": _USERS,
            "classes": [{"name": "reports", "owner": "owner"}],
            "identities": [{"name": "shop", "class": "reports"}],
        }
        system.cli("apply", "-", input=json.dumps(policy))
        # No command sets a password without a terminal.
        system.sql("UPDATE auth_user SET password = (SELECT password FROM auth_user WHERE username = 'admin')")
        visitors = [Visitor(system, name) for name in ("admin", *(user["name"] for user in _USERS))]
        url = site.add("/table", pages.TABLE)
        jobs = [system.api.post("screenshot", json={"url": url}).raise_for_status() for _ in range(4)]
        job_id = jobs[0].headers["Loadline-Job"]

        results = open_pages.measure(system, url, visitors, sockets, pairs, round_s)
        began = time.monotonic()
        history.fill(system, job_id, stored)
        return results | {"fill_s": time.monotonic() - began} | page_loads.measure(visitors[0], job_id)
