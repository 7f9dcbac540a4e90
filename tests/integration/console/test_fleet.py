from apps.fleet import groups
from apps.fleet.models import Group, Host
from apps.jobs.claiming import claim
from apps.policies.models import WorkloadClass
from tests.integration.console.pages import words
from tests.support.records import add_group, submit


def test_a_control_says_what_it_affects_and_its_page_then_shows_it(console, host):
    default = WorkloadClass.objects.get()
    for _ in range(3):
        submit()
    claim(add_group(host))
    assert "Running jobs: 1. Queued jobs: 2." in words(console.open(default, "pause"))
    assert "Running jobs: 1. Open groups: 1." in words(console.open(host, "retire"))
    assert "Mode Serving" in words(console.open(default))
    page = words(console.get(console.fill(default, "pause", reason="<b>An outage").url))
    assert "Mode Paused" in page
    assert "reason <b>An outage" in page


def test_pages_show_what_hosts_groups_and_leases_record(console, host):
    group = add_group(host)
    submit()
    lease = claim(group).lease
    groups.retire(group, "job_count")
    Group.objects.update(residual_bytes=300 * 2**20)
    Host.objects.update(
        note="Its first job failed.", shortage="disk", start_interval_s=0.25, stages_s={"browser": 1.5, "join": 2}
    )
    for row, facts in (
        (
            host,
            ["Its first job failed.", "short of disk", "starts 250 ms", "threshold 10%", "joining 2 s browser 1.5 s"],
        ),
        (group, ["Active retiring: job count", "Mode Serving", "Residual memory 300.0 MB"]),
        (lease, ["Context Pending"]),
    ):
        page = words(console.open(row))
        assert [fact for fact in facts if fact not in page] == []
