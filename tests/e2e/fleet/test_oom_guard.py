"""A worker in a real memory cgroup, whose pages together want more than its limit, and are each of a modest size."""

import contextlib
import sys
import threading

import pytest

from apps.core.units import MB
from tests.e2e.support import approve, submit, succeeded
from tests.support.machine import cgroups
from tests.support.system import CHECKOUT, PATIENCE_S, System, status_of
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance

PAGES = 6
# cgroup v1 has no memory.oom.group, so the worker is told that it is set.
WITH_OOM_GROUP = f"""
import sys
sys.path.insert(0, {str(CHECKOUT)!r})
from apps.runner.agent import oom_guard
from controlplane.cli import main
oom_guard.kernel_kills_whole_cgroup = lambda: True
main()
"""
# Synchronous requests keep the page loading. Its 330 MB are too little for the limits on a single page.
PAGE = """<script>
const wait = path => { const request = new XMLHttpRequest(); request.open("GET", path, false); request.send() };
wait("/allocate");
kept = Array.from({length: 33}, () => new Uint8Array(1e7).fill(1));
wait("/finish");
</script>"""


@pytest.fixture
def cgroup():
    with contextlib.ExitStack() as stack:
        try:
            yield stack.enter_context(cgroups.limited_to(2000 * MB))
        except cgroups.NoCgroup as reason:
            pytest.skip(str(reason))


def test_the_agent_kills_a_renderer_before_the_kernel_has_to(cgroup, site):
    allocate, finish = threading.Event(), threading.Event()
    site.add("/allocate", lambda _: allocate.wait(PATIENCE_S) and "go")
    site.add("/finish", lambda _: finish.wait(PATIENCE_S) and "go")
    first_attempts = iter([PAGE] * PAGES)
    url = site.add("/page", lambda _: next(first_attempts, "<p>Retried"))
    limited = cgroup.around([sys.executable, "-c", WITH_OOM_GROUP])

    with System(up=False) as system:
        system.spawn("web", "--bind", f"127.0.0.1:{system.port}")
        until(lambda: status_of(f"{system.url}/healthz") == 200, PATIENCE_S)
        # The guard's reserve is then 300 MB, as it is by default on the smallest host that the docs advise.
        env = {"LOADLINE_DATA": str(system.data), "LOADLINE_EMERGENCY_MEMORY": "0.2"}
        with System(up=False, command=limited, env=env) as host:
            worker = host.start_worker("small")
            until(lambda: status_of(f"{system.url}/readyz") == 200, PATIENCE_S)
            system.cli("allow", site.address)
            approve(system, "default", per_host=PAGES, per_group=PAGES // 2)
            jobs = [submit(system, url) for _ in range(PAGES)]
            until(lambda: len(site.visits_to("/allocate")) == PAGES, PATIENCE_S)
            allocate.set()
            until(lambda: cgroup.killed or "largest renderer" in host.output, PATIENCE_S)
            until(lambda: len(site.visits_to("/finish")) + host.output.count("was killed") + cgroup.killed >= PAGES)
            finish.set()
            attempts = [succeeded(system, job) for job in jobs]

            assert cgroup.killed == 0
            assert worker.poll() is None
            retried = [each[0]["error_code"] for each in attempts if len(each) > 1]
            assert set(retried) == {"renderer_killed"} and len(retried) < PAGES
