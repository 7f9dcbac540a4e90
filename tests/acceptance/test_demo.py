"""The demo's whole tour. Its measurement needs a machine with CPU to spare."""

import json

import pytest

from controlplane.demo.site import INVOICES_AT_ONCE
from tests.support.system import System

pytestmark = [pytest.mark.acceptance, pytest.mark.timeout(0)]


def test_every_chapter_comes_off_and_leaves_the_visitor_something_to_do(capsys):
    with System(up=False) as machine:
        done = machine.cli("demo", "--exit", "--json", check=False, timeout=1800)
    chapters = {chapter["name"]: chapter for chapter in json.loads(done.stdout)["chapters"]}
    with capsys.disabled():
        print(done.stderr, {name: chapter["seconds"] for name, chapter in chapters.items()})
    facts = {name: chapter["facts"] for name, chapter in chapters.items()}

    assert facts["classes"]["logins"] == 3
    assert facts["burst"]["refused"]["queue_full"]
    assert (facts["release"]["state"], facts["incident"]["state"]) == ("blocked", "verified")
    assert facts["incident"]["delivered"] >= 3
    assert "Its output differs" in facts["release"]["why"]
    assert facts["measurement"]["state"] == "conclusive"
    assert facts["measurement"]["bottleneck"] == "site"
    assert INVOICES_AT_ONCE <= facts["measurement"]["recommended_limit"] <= 2 * INVOICES_AT_ONCE
    assert done.returncode == 0
