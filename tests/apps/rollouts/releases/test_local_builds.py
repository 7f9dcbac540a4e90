"""Pruning unused browser builds."""

import json
from unittest.mock import AsyncMock

import pytest

from apps.browser.chromium import required_methods
from apps.core.errors import ConfirmationRequired, Forbidden
from apps.core.system import executable_copies
from apps.fleet.models import Group, GroupState
from apps.machine import browser_builds
from apps.policies.models import Release
from apps.rollouts.promotion import services as promotion_services
from apps.rollouts.promotion.rollback import roll_back
from apps.rollouts.releases import candidates, local_builds
from apps.runner.agent import inventory
from tests.support.commands import command
from tests.support.factories.records import add_group, add_user
from tests.support.factories.rollouts import evidenced


@pytest.fixture
def kept(admin, host, tmp_path, monkeypatch):
    """Return a function that adds a release with its own folder, away from the machine's real builds."""
    monkeypatch.setattr(executable_copies, "get_root", lambda: tmp_path / "programs")
    monkeypatch.setattr(browser_builds, "_read_version", lambda path: path.read_text())
    monkeypatch.setattr(required_methods, "find_missing", AsyncMock(return_value=[]))

    def add(name, version, *options):
        (folder := tmp_path / version).mkdir(exist_ok=True)
        (folder / "icudtl.dat").write_bytes(bytes(1000))
        (folder / "chromium").write_text(version)
        (folder / "chromium").chmod(0o755)
        host.releases.add(release := candidates.add(admin, name, str(folder / "chromium"), options))
        return release

    return add


def pruned():
    return json.loads(command("release", "prune", "--yes", "--json"))["releases"]


def held():
    return sorted(release.name for release in inventory.get_runnable_releases())


def test_the_active_release_its_way_back_and_candidates_stay(admin, host, scope, kept):
    for number in (157, 158, 159):
        evidenced(release := kept(f"v{number}", f"{number}.0.0.1"), scope.workload_class, host)
        promotion_services.promote(admin, release)
    kept("v160", "160.0.0.1")
    assert json.loads(command("release", "prune", "--yes", "--json")) == {"releases": ["v157"], "bytes": 1009}
    assert held() == ["v158", "v159", "v160"]
    assert len([folder for folder in executable_copies.get_root().iterdir() if (folder / "chromium").exists()]) == 3
    assert "no spare copy" in command("release", "prune")
    kept("v157", "157.0.0.1")
    assert "v157" in held()
    roll_back(admin)
    assert (pruned(), held()) == (["v157", "v159"], ["v158", "v160"])


def test_one_that_comes_into_use_while_it_asks_stays(admin, kept):
    candidates.discard(admin, kept("v157", "157.0.0.1"))
    shown = local_builds.get_unused_builds(admin)
    kept("again", "157.0.0.1")
    assert (len(shown), local_builds.prune(admin, shown), held()) == (1, [], ["again", "v157"])


def test_a_folder_stays_while_a_group_or_another_release_has_it(admin, host, kept):
    plain, other = kept("plain", "157.0.0.1"), kept("other", "157.0.0.1", "--disable-gpu")
    candidates.discard(admin, plain)
    assert pruned() == []
    candidates.discard(admin, other)
    group = Group.objects.filter(pk=add_group(host).pk)
    group.update(release=plain)
    assert pruned() == []
    group.update(state=GroupState.CLOSED)
    assert (pruned(), held()) == (["plain", "other"], [])
    assert Release.objects.filter(name="plain").exists()


def test_it_asks_first_and_is_for_admins(admin, kept):
    candidates.discard(admin, kept("v157", "157.0.0.1"))
    with pytest.raises(ConfirmationRequired):
        command("release", "prune")
    with pytest.raises(Forbidden):
        command("release", "prune", "--yes", "--as", add_user("operator", "operator").username)
    assert held() == ["v157"]
