"""Each process imports only the libraries that it uses, since they cost memory and start-up time."""

import os
import subprocess
import sys

from apps.browser.chromium import launch, renderer_crashes
from apps.browser.diagnostics import traces
from apps.browser.execution import attempt, job_context
from apps.browser.saved_session import inflight_requests, storage_state
from apps.jobspec import attempt as jobspec_attempt
from tests.support.system import CHECKOUT

_SCRIPT = """
import importlib, sys, django
for step in sys.argv[1:]:
    for name in step.split():
        django.setup() if name == "setup" else importlib.import_module(name)
    print(*sys.modules)
"""
ONLY_FOR_JOBS = {"playwright", "PIL", "pypdf", "boto3", "httpx", "html_to_markdown"}
ONLY_FOR_WEB = {"rest_framework.views", "drf_spectacular.views", "apps.console.pages", "uvicorn"}


def test_each_process_loads_only_what_it_uses(tmp_path):
    steps = (
        "controlplane.django_cli controlplane.management.commands.up",
        "setup controlplane.launcher.schema controlplane.management.commands.worker",
        "controlplane.asgi apps.api.urls apps.console.urls",
    )
    env = os.environ | {"LOADLINE_DATA": str(tmp_path), "DJANGO_SETTINGS_MODULE": "controlplane.settings"}
    output = subprocess.check_output([sys.executable, "-c", _SCRIPT, *steps], env=env, cwd=CHECKOUT, text=True)
    launcher, agent, web = (set(line.split()) for line in output.splitlines())
    assert launcher & {"django.db.models", "pydantic"} == set()
    assert agent & (ONLY_FOR_JOBS | ONLY_FOR_WEB) == set()
    assert web & {"playwright", "pypdf", "boto3", "authlib"} == set()


def test_submit_to_the_local_system_does_not_load_pydantic(tmp_path):
    step = "setup controlplane.launcher.schema controlplane.management.commands.submit controlplane.submit.local_client"
    env = os.environ | {"LOADLINE_DATA": str(tmp_path), "DJANGO_SETTINGS_MODULE": "controlplane.settings"}
    output = subprocess.check_output([sys.executable, "-c", _SCRIPT, step], env=env, cwd=CHECKOUT, text=True)
    assert "pydantic" not in output.split()


def test_submit_to_a_remote_server_does_not_load_django(site, tmp_path):
    script = (
        "import atexit, sys; from controlplane.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    )
    env = os.environ | {"LOADLINE_URL": site.url(), "LOADLINE_TOKEN": "token", "LOADLINE_DATA": str(tmp_path / "data")}
    command = [sys.executable, "-c", script, "submit", site.url(), "--patience", "0"]
    done = subprocess.run(command, env=env, cwd=CHECKOUT, text=True, capture_output=True)
    assert site.visits, done.stderr
    assert set(done.stdout.split()) & {"django", "psycopg", "pydantic"} == set()
    assert not (tmp_path / "data").exists()


def test_the_grace_that_others_allow_a_run_covers_its_ending():
    max_cleanup_s = (
        max(attempt.CANCEL_S + launch.PING_S, inflight_requests.WAIT_S)
        + max(storage_state.SAVE_S, traces.SAVE_S)
        + renderer_crashes.HOLD_S
        + job_context.CLOSE_S
    )
    assert max_cleanup_s <= jobspec_attempt.GRACE_S
