"""A capture of a page that never settles, followed to each place where its result goes."""

import json
import re

import httpx
import pytest

from controlplane.client import Client, IncompleteCaptureWarning, JobFailed
from tests.apps.console.support import page_text
from tests.support.servers.sites import Reply
from tests.support.system import PATIENCE_S, System
from tests.support.waiting import until

PASSWORD = "the password of the admin"
PAGE = "<h1>Loading</h1><script>fetch('/feed').then(() => document.body.textContent = 'Done')</script>"


def test_an_unsettled_capture_says_so_wherever_its_result_goes(site):
    site.add("/feed", lambda visit: site.closing.wait() and None)
    hook = site.add("/hook", Reply(status=204))
    job = {"url": site.add("/page", PAGE), "timeout_s": 12}
    with System(env={"LOADLINE_ADMIN_PASSWORD": PASSWORD}) as system:
        system.cli("allow", site.address)

        response = system.api.post("screenshot", json=job | {"webhook": hook}).raise_for_status()
        job_id = response.headers["Loadline-Job"]
        assert (response.headers["Loadline-Warnings"], response.headers["Loadline-Incomplete"]) == (
            "not_settled",
            "true",
        )

        done = system.cli("submit", job["url"], "--fields", json.dumps(job), "-o", "page.png", "--json")
        assert json.loads(done.stdout)["incomplete"] and (system.root / "page.png").exists()
        warning, outcome = done.stderr.splitlines()[-2:]
        assert warning.startswith("warning: not_settled: ") and "/feed" in warning and "may be incomplete" in outcome

        with Client(system.url, system.token()) as client:
            with pytest.warns(IncompleteCaptureWarning, match="not_settled: .*/feed"):
                assert client.read(client.get(job_id)) == response.content
            with pytest.raises(JobFailed) as failed:
                client.screenshot(job | {"fail_on": ["not_settled"]})
            assert (failed.value.job.error.kind, failed.value.code) == ("application", "not_settled")

        [delivery] = until(lambda: site.visits_to("/hook"), PATIENCE_S)
        data = json.loads(delivery.body)["data"]
        assert (data["id"], data["incomplete"], data["warnings"]) == (job_id, True, ["not_settled"])

        with httpx.Client(base_url=system.url, trust_env=False, timeout=PATIENCE_S, follow_redirects=True) as console:
            csrf = re.search(r'name="csrfmiddlewaretoken" value="(\w+)"', console.get("/admin/login/").text)[1]
            form = {"username": "admin", "password": PASSWORD, "csrfmiddlewaretoken": csrf, "next": "/admin/jobs/job/"}
            assert page_text(console.post("/admin/login/", data=form)).count("Incomplete not_settled") == 2
            text = page_text(console.get(f"/admin/jobs/job/{job_id}/"))
            assert "The result may be incomplete" in text and "/feed" in text
