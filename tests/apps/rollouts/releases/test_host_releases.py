"""Which releases a host has when its browser, its OS or its image changes."""

import shutil
from unittest.mock import AsyncMock

import pytest

from apps.browser.chromium import required_methods
from apps.core.errors import Conflict, EvidenceStale, Forbidden, Invalid
from apps.core.system import executable_copies
from apps.fleet import hosts, limits_in_force
from apps.jobs.scheduling import claims
from apps.machine import browser_builds
from apps.policies.models import Release
from apps.rollouts.promotion import canaries
from apps.rollouts.promotion import services as promotion_services
from apps.rollouts.promotion.rollback import roll_back
from apps.rollouts.releases import candidates
from apps.runner.agent import group_demand, inventory
from tests.apps.capacity.support import logged
from tests.apps.rollouts.support import OLD, old, refused, running_on
from tests.support.factories import evidence
from tests.support.factories.records import add_class, add_group, add_host, add_user, submit
from tests.support.factories.rollouts import evidenced


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Return a function that installs a fake browser of a given version."""
    monkeypatch.setattr(executable_copies, "get_root", lambda: tmp_path / "programs")
    monkeypatch.setenv("LOADLINE_BROWSER", str(binary := tmp_path / "chromium" / "chrome"))

    def install(version):
        binary.parent.mkdir(exist_ok=True)
        (binary.parent / "icudtl.dat").touch()
        binary.write_text(f"Chromium {version}")
        binary.chmod(0o755)
        return binary

    # A script could print its own version, but scripts are never copied.
    monkeypatch.setattr(browser_builds, "_read_version", lambda path: path.read_text().split()[1])
    monkeypatch.setattr(required_methods, "find_missing", AsyncMock(return_value=[]))
    return install


@pytest.fixture
def look(host, install):
    """Return a function that refreshes the inventory of a host whose active release is the installed browser."""
    Release.objects.update(digest=browser_builds.store_build(install("156.0.1.0")).digest)
    watching = inventory.Inventory(host)

    def look():
        watching.refresh()
        return sorted(release.name for release in host.releases.all())

    return look


def test_an_upgrade_is_a_candidate_once_it_has_settled_and_the_active_release_stays(host, scope, install, look):
    install("157.0.1.0")
    assert look() == [OLD]
    assert look() == look() == [OLD, "157.0.1.0"]
    assert Release.objects.get(name="157.0.1.0").state == "candidate"
    assert browser_builds.find_stored_build(scope.get_active_release().digest).read_text() == "Chromium 156.0.1.0"
    assert logged("host.releases_changed") == [{"releases": [OLD, "157.0.1.0"]}]


def test_the_active_release_outlives_the_browsers_removal_but_not_its_copys(tmp_path, look):
    shutil.rmtree(tmp_path / "chromium")
    assert look() == look() == [OLD]
    browser_builds.find_stored_build(old().digest).unlink()
    assert look() == []


def test_a_name_never_comes_to_mean_another_build_or_other_options(admin, install):
    binary = str(install("157.0.1.0"))
    with pytest.raises(Forbidden):
        candidates.add(add_user("on-call", "operator"), "next", binary)
    added = candidates.add(admin, "next", binary, ["--use-gl=egl", "--disable-gpu"])
    assert (added.state, added.options) == ("candidate", ["--disable-gpu", "--use-gl=egl"])
    assert candidates.add(admin, "next", binary, ["--disable-gpu", "--use-gl=egl", "--disable-gpu"]) == added
    for name in ("next", OLD):
        with pytest.raises(Conflict):
            candidates.add(admin, name, binary)
    with pytest.raises(Conflict):
        candidates.add(admin, "next", str(install("158.0.1.0")), added.options)
    assert browser_builds.find_stored_build(added.digest).read_text() == "Chromium 157.0.1.0"


def test_only_options_for_drawing_are_taken(admin, install):
    binary = str(install("157.0.1.0"))
    others = ["--no-sandbox", "--no-proxy-server", "--disable-features=SitePerProcess", "--disable-gpu-sandbox", ""]
    smuggled = ["--use-gl=egl --no-sandbox", "--use-gl=../lib", "--disable-gpu\n", "-disable-gpu", "--use-gl="]
    for options in (*([option] for option in others + smuggled), ["--use-gl=egl", "--use-gl=angle"]):
        with pytest.raises(Invalid):
            candidates.add(admin, "next", binary, options)
    assert Release.objects.count() == 1


def test_the_os_image_follows_libraries_and_fonts_and_no_other_package(tmp_path):
    def image(**versions):
        status = tmp_path / "-".join(versions.values())
        entry = "Package: {}\nStatus: install ok installed\nVersion: {}\n\n"
        status.write_text("".join(entry.format(*package) for package in versions.items()))
        return inventory._get_patch_level(status, 1)

    before = image(curl="1", fontconfig="1", libnss3="1")
    assert image(curl="2", fontconfig="1", libnss3="1") == before
    assert (
        len({before, image(curl="1", fontconfig="2", libnss3="1"), image(curl="1", fontconfig="1", libnss3="2")}) == 3
    )


def test_an_os_patch_makes_evidence_stale_and_stops_no_work(host, new, scope, monkeypatch):
    evidence.approved(scope.workload_class, host, limit=10)
    evidenced(new, scope.workload_class, host)
    monkeypatch.setenv("LOADLINE_OS_IMAGE", "A patched image")
    inventory.update_host(host, [old(), new])
    assert "The OS image has changed" in refused(EvidenceStale, scope, new)
    assert running_on(host, scope.workload_class) == (OLD, 10, "approved")
    job = submit()
    assert claims.claim_job(add_group(host)).lease.job == job


def follow(*members):
    """Update the hosts' states as their agents do, and return the states."""
    for host in members:
        need = group_demand.calculate(
            host, hosts.get_eligible_classes(host), limits_in_force.load(host.region_id), None
        )
        hosts.update_standby(host, is_missing_release=need.lacks_release)
        host.refresh_from_db()
    return [host.state for host in members]


def test_a_host_with_only_the_candidate_is_not_ready_until_that_is_promoted(admin, client, host, new, scope):
    host.releases.set([old()])
    (fresh := add_host("fresh")).releases.set([new])
    assert follow(host, fresh) == ["ready", "standby"]
    add_group(host)
    asked = ("", "?host=one", "?host=fresh", "?host=nobody", "?host=", "?host=%00")
    assert [client.get(f"/readyz{query}").status_code for query in asked] == [200, 200, 503, 503, 503, 503]
    job, group = submit(), add_group(fresh, release=new)
    assert claims.claim_job(group) is None

    evidenced(new, scope.workload_class, fresh)
    canaries.start(admin, scope, new)
    assert claims.claim_job(group).lease.job == job
    promotion_services.promote(admin, new)
    assert follow(host, fresh) == ["standby", "ready"]
    assert [client.get(f"/readyz?host={name}").status_code for name in ("one", "fresh")] == [503, 200]
    roll_back(admin)
    assert follow(host, fresh) == ["ready", "standby"]


def test_a_standby_host_serves_the_classes_whose_release_it_has(admin, client, host, new):
    evidenced(new, reports := add_class("reports"), host)
    host.releases.set([new])
    group = add_group(host, release=new)
    assert follow(host) == ["standby"]
    assert "No host holds an active release" in client.get("/readyz").text
    promotion_services.promote(admin, new, reports)
    assert (follow(host), client.get("/readyz").status_code) == (["standby"], 200)
    job = submit("reports")
    assert claims.claim_job(group).lease.job == job


def test_an_old_host_that_a_class_still_needs_stays_ready_for_a_deploy(admin, client, host, new):
    host.releases.set([old()])
    (fresh := add_host("fresh")).releases.set([new])
    evidenced(new, reports := add_class("reports"), fresh)
    promotion_services.promote(admin, new, reports)
    assert follow(host, fresh) == ["standby", "standby"]
    assert [client.get(f"/readyz?host={name}").status_code for name in ("one", "fresh")] == [200, 503]


def test_a_copy_that_no_longer_runs_is_not_held_by_a_host_that_joins(look, monkeypatch):
    assert look() == [OLD]

    def lacking_a_library(path):
        raise browser_builds.BrowserMissing("error while loading shared libraries")

    monkeypatch.setattr(browser_builds, "_read_version", lacking_a_library)
    assert (look(), inventory.get_runnable_releases()) == ([OLD], [])
