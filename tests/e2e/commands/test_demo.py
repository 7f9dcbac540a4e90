"""The first chapters of `loadline demo`. tests/acceptance has the whole tour."""

import json
import re
import socket
import zipfile
from pathlib import Path

import httpx
import pytest

from controlplane.config.data_folder import DataFolder
from tests.e2e.test_packaging import wheel
from tests.support.system import CHECKOUT, PATIENCE_S, System
from tests.support.waiting import until


def wait_for(machine, demo, words):
    until(lambda: words in machine.output_of(demo) or demo.poll() is not None, 2 * PATIENCE_S)
    assert demo.poll() is None
    return machine.output_of(demo)


def shown(output, label):
    return re.search(rf"^  {label}: +(.+)$", output, re.MULTILINE)[1]


@pytest.mark.timeout(4 * PATIENCE_S)
@pytest.mark.acceptance
def test_its_first_chapters_are_real_and_it_touches_and_leaves_nothing(site, tmp_path):
    real = {
        "LOADLINE_DATABASE_URL": f"postgres://user:secret@{site.address}/real",
        "LOADLINE_EMAIL_URL": f"smtp://{site.address}",
        "LOADLINE_STORAGE_URL": (tmp_path / "storage").as_uri(),
        "LOADLINE_URL": site.url(),
        "LOADLINE_EMERGENCY_MEMORY": "not even a number",
    }
    with System(up=False) as machine:
        demo = machine.spawn("demo", env=real)
        output = wait_for(machine, demo, "3. A limit is measured")
        assert "did not come off" not in output
        url, data = shown(output, "Console").removesuffix("/admin/"), shown(output, "Data")

        with httpx.Client(base_url=url, timeout=PATIENCE_S, trust_env=False) as visitor:
            csrf = visitor.get("/admin/login/").cookies["loadline_demo_csrf"]
            typed = {"username": "admin", "password": shown(output, "Password"), "csrfmiddlewaretoken": csrf}
            assert visitor.post("/admin/login/", data=typed).is_redirect
            assert not {"loadline_session", "loadline_csrf"} & set(visitor.cookies)
            for link in set(re.findall(r"^   (http://\S+)$", output, re.MULTILINE)):
                assert visitor.get(link).status_code == 200, link

            token = machine.cli("token", "admin", env={"LOADLINE_DATA": data}).stdout.strip()
            visitor.headers["Authorization"] = f"Bearer {token}"

            def first_job(of):
                jobs = visitor.get(f"/api/v1/jobs?state=succeeded&limit=500&{of}").json()["results"]
                return visitor.get(f"/api/v1/jobs/{jobs[-1]['id']}").json()

            for name, magic in {"screenshots": b"\x89PNG", "invoices": b"%PDF"}.items():
                assert visitor.get(first_job(f"class={name}")["artifacts"][0]["url"]).content.startswith(magic)
            orders = {first_job(f"identity={depot}")["result"]["orders"] for depot in ("north", "south", "west")}
            assert len(orders) == 3
            accepted = int(re.search(r"(\d+) were accepted, and \d+ got 429 queue_full", output)[1])
            assert len(visitor.get("/api/v1/jobs?class=invoices&limit=500").json()["results"]) > accepted >= 20

        assert machine.processes()
        demo.terminate()
        assert demo.wait(PATIENCE_S) == 0
        assert "traceback" not in machine.output.lower()
        machine.assert_nothing_left()
        assert not DataFolder(Path(data)).sockets.exists()
        assert not machine.data.exists()
    assert site.connections == 0
    assert not list(tmp_path.iterdir())


def test_stopped_while_it_starts_it_leaves_nothing_and_reports_no_success():
    with System(up=False) as machine:
        demo = machine.spawn("demo", "--json")
        data = Path(shown(wait_for(machine, demo, "Data:"), "Data"))
        until((data / "postgres.log").exists, PATIENCE_S)
        assert machine.processes()
        demo.terminate()
        assert demo.wait(PATIENCE_S) == 1
        document = re.search(r"^\{.*^\}", machine.output_of(demo), re.MULTILINE | re.DOTALL)[0]
        assert json.loads(document) == {"came_off": False, "chapters": []}
        assert not DataFolder(data).sockets.exists()


def test_a_port_that_is_taken_is_refused_before_anything_starts():
    with System(up=False) as machine, socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = machine.cli("demo", "--port", port, check=False)
        assert (done.returncode, done.stdout) == (1, "")
        assert done.stderr == f"loadline: Port {port} is in use. Choose another with --port.\n"


def test_the_wheel_carries_the_site_and_the_policy(tmp_path):
    files = [*CHECKOUT.glob("controlplane/demo/pages/*"), CHECKOUT / "controlplane/demo/policy.yaml"]
    with zipfile.ZipFile(wheel(CHECKOUT, tmp_path)) as built:
        assert {str(file.relative_to(CHECKOUT)) for file in files} <= set(built.namelist())
