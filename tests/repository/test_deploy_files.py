"""The files in deploy/ name only what Loadline has."""

import json
import re
from urllib.parse import urlsplit

import pytest
from django.core.management import load_command_class
from ruamel.yaml import YAML

from apps.policies.models.classes import MAX_JOB_TIMEOUT_S
from apps.runner.agent.loop import STOP_JOBS_TIMEOUT_S
from controlplane.web.server import Server
from tests.support.deployment import DEPLOY, unit
from tests.support.factories.records import Api, add_user


def read_all(path):
    return list(YAML(typ="safe").load_all((DEPLOY / path).read_text()))


def read(path):
    return read_all(path)[0]


def test_every_alert_is_tested_and_asks_for_metrics_and_labels_that_there_are(admin, host):
    rules, metrics = read("prometheus/alerts.yml")["groups"][0]["rules"], Api(admin).get("/metrics").text
    tested = {
        test["alertname"] for case in read("prometheus/alerts.test.yml")["tests"] for test in case["alert_rule_test"]
    }
    assert tested == {rule["alert"] for rule in rules}
    expressions = " ".join(rule["expr"] for rule in rules)
    assert set(re.findall(r"loadline_\w+", expressions)) - set(re.findall(r"# TYPE (\w+)", metrics)) == set()
    states = re.findall(r'(loadline_\w+)\{state=~?"([^"]+)"', expressions)
    assert states and all(f'{name}{{state="{state}"}}' in metrics for name, some in states for state in some.split("|"))


def test_prometheus_may_ask_by_any_address_and_the_rest_of_the_api_may_not(admin, settings):
    settings.MIDDLEWARE = []  # as web runs the API
    api, by_address = Api(admin), {"headers": {"Host": "10.1.2.3:8000"}}
    assert [api.get(path, **by_address).status_code for path in ("/metrics", "/healthz", "/api/v1/jobs")] == [
        200,
        200,
        400,
    ]


def test_the_autoscaler_finds_its_figure_as_a_viewer(admin, host):
    (trigger,) = (entry["metadata"] for entry in read("kubernetes/autoscaling.yaml")["spec"]["triggers"])
    url = urlsplit(trigger["url"])
    assert Api(add_user("monitor", "viewer")).get(f"{url.path}?{url.query}").json()[trigger["valueLocation"]] == 2
    (web,) = read("kubernetes/web.yaml")["spec"]["template"]["spec"]["containers"]
    assert url.hostname in {variable["name"]: variable["value"] for variable in web["env"]}[
        "LOADLINE_ALLOWED_HOSTS"
    ].split(",")


def test_the_gateway_reaches_web_and_its_timeouts_suit_web():
    files = [name for name in read("kubernetes/kustomization.yaml")["resources"] if name.endswith(".yaml")]
    specs = {
        (resource["kind"], resource["metadata"]["name"]): resource["spec"]
        for name in files
        for resource in read_all(f"kubernetes/{name}")
    }
    (policy_target,) = specs["BackendTrafficPolicy", "loadline"]["targetRefs"]
    route = specs[policy_target["kind"], policy_target["name"]]
    (parent,), (rule,) = route["parentRefs"], route["rules"]
    gateway = specs["Gateway", parent["name"]]
    assert ("GatewayClass", gateway["gatewayClassName"]) in specs
    assert {listener["name"]: listener["protocol"] for listener in gateway["listeners"]}[
        parent["sectionName"]
    ] == "HTTPS"
    (backend,) = rule["backendRefs"]
    (port,) = specs["Service", backend["name"]]["ports"]
    assert (port["port"], port["appProtocol"]) == (backend["port"], "kubernetes.io/ws")
    assert int(rule["timeouts"]["request"].removesuffix("h")) * 3600 > MAX_JOB_TIMEOUT_S
    idle = specs["BackendTrafficPolicy", "loadline"]["timeout"]["http"]["connectionIdleTimeout"]
    assert int(idle.removesuffix("s")) < Server().config.timeout_keep_alive


@pytest.mark.parametrize("part", ["web", "worker"])
def test_systemd_does_not_stop_a_unit_for_one_oom_kill(part):
    assert "OOMPolicy=continue" in (DEPLOY / f"systemd/loadline-{part}.service").read_text().splitlines()


def workers():
    pod = read("kubernetes/worker/worker.yaml")["spec"]["template"]["spec"]
    yield pod["containers"][0]["args"], pod["terminationGracePeriodSeconds"]
    service = read("compose.yaml")["services"]["worker-1"]
    yield service["command"], service["stop_grace_period"].removesuffix("s")
    yield (
        unit("worker", {})[0],
        re.search(r"TimeoutStopSec=(\d+)", (DEPLOY / "systemd/loadline-worker.service").read_text())[1],
    )


@pytest.mark.parametrize(("arguments", "grace_s"), list(workers()), ids=["kubernetes", "compose", "systemd"])
def test_a_worker_is_probed_and_has_time_to_drain(arguments, grace_s):
    name, *flags = arguments
    options = load_command_class("controlplane", name).create_parser("loadline", name).parse_args(flags)
    assert options.probe and int(grace_s) >= options.drain + STOP_JOBS_TIMEOUT_S + 15


def test_the_seccomp_profile_leaves_the_sandbox_its_calls():
    refused = {name for rule in json.loads((DEPLOY / "seccomp.json").read_text())["syscalls"] for name in rule["names"]}
    assert {"mount", "ptrace", "bpf"} <= refused and not refused & {"clone", "clone3", "unshare", "chroot", "seccomp"}
