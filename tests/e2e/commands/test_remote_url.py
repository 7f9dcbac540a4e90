"""With LOADLINE_URL set, no command acts on a local system."""

import pytest
from django.core.management import get_commands

from apps.core.errors import Invalid
from controlplane import cli
from tests.support.system import System

WITHOUT_A_SYSTEM = {"check", "demo", "diffsettings", "doctor", "findstatic", "makemigrations", "spectacular"}


@pytest.mark.parametrize("command", sorted(get_commands().keys() - WITHOUT_A_SYSTEM - {"submit"}))
def test_a_command_that_needs_a_local_system_is_refused(command, tmp_path, monkeypatch):
    monkeypatch.setenv("LOADLINE_URL", "https://name:password@loadline.example")
    monkeypatch.setenv("LOADLINE_DATA", str(tmp_path / "data"))
    with pytest.raises(Invalid, match=f"LOADLINE_URL names a remote server, but `{command}`") as refusal:
        cli._run([command, "--", "--help"])
    assert "password@" not in str(refusal.value)
    assert not (tmp_path / "data").exists()


def test_apply_and_pause_fail_and_create_nothing_while_help_still_works(site):
    with System(up=False, env={"LOADLINE_URL": site.url(), "LOADLINE_TOKEN": "token"}) as system:
        for arguments in (["apply", "-"], ["pause", "--class", "default"]):
            refused = system.cli(*arguments, input="classes: [{name: reports}]", check=False)
            assert (refused.returncode, refused.stdout) == (1, "")
            assert refused.stderr.startswith("loadline: LOADLINE_URL names a remote server")
        assert "--class" in system.cli("pause", "--help").stdout
        assert not system.data.exists()
        assert not site.visits
