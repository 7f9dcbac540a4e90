"""Pages for hosts, groups and leases, the fleet map and the operators' controls."""

import re

from django.db import connection
from django.db.models import F
from django.test.utils import CaptureQueriesContext

from apps.console.components import cells
from apps.console.pages.fleet.fleet_map import MAX_DETAILED_HOSTS
from apps.fleet import groups
from apps.fleet.models import Group, Host
from apps.jobs.controls import Control, apply
from apps.jobs.models import Lease
from apps.jobs.scheduling.claims import claim_job
from apps.policies.models import WorkloadClass
from tests.apps.console.incident_records import add_incident
from tests.apps.console.support import ConsoleClient, page_text
from tests.support.factories.records import add_group, add_host, add_user, submit


def test_a_control_says_what_it_affects_and_its_page_then_shows_it(console, host):
    default = WorkloadClass.objects.get()
    for _ in range(3):
        submit()
    claim_job(add_group(host))
    assert "Running jobs: 1. Queued jobs: 2." in page_text(console.open(default, "pause"))
    assert "Running jobs: 1. Open groups: 1." in page_text(console.open(host, "retire"))
    assert "Mode Serving" in page_text(console.open(default))
    page = page_text(console.get(console.fill(default, "pause", reason="<b>An outage").url))
    assert "Mode Paused" in page
    assert "reason <b>An outage" in page


def test_pages_show_what_hosts_groups_and_leases_record(console, host):
    group = add_group(host)
    submit()
    lease = claim_job(group).lease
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
        page = page_text(console.open(row))
        assert [fact for fact in facts if fact not in page] == []


def test_the_fleets_page_nests_contexts_in_groups_in_hosts(console, admin, host):
    busy, idle = add_group(host), add_group(host)
    job = submit()
    claim_job(busy)
    Lease.objects.update(context="active")
    apply(admin, idle, Control.PAUSE)
    Host.objects.update(memory_bytes=10 * 2**30, memory_available_bytes=4 * 2**30)
    page = console.open(Host, "map")
    assert re.search(
        f"1 host · 2 groups · 1 context Region local one Ready .*1 of 4 Provisional 3.0 GB memory margin .* "
        f"{busy} Active 156.0.1 · up .* default play_arrow Active .* {idle} Paused .* No job is running",
        page_text(page),
    )
    assert f'href="{cells.object_url(job)}"' in page.text


def test_the_fleets_page_shows_what_holds_a_host_back(console, admin, host):
    troubled = add_host("troubled")
    incident = add_incident(troubled)
    Host.objects.filter(pk=troubled.pk).update(memory_available_bytes=F("memory_bytes") / 20, note="<b>Broken")
    apply(admin, add_host("gone"), Control.RETIRE)

    def shown(**query):
        return re.findall("<h3><a[^>]*>([^<]+)", console.open(Host, "map", **query).text)

    assert shown() == shown(show="nonsense") == ["one", "troubled"]
    assert shown(show="trouble") == shown(q="ROUB") == ["troubled"]
    assert (shown(show="retired"), shown(q="\0")) == (["gone"], [])
    page = page_text(console.open(Host, "map", show="trouble"))
    assert "troubled Ready Out of rotation" in page
    assert f"<b>Broken Held back by {incident}" in page
    assert "No memory margin" in page
    assert f"Out of rotation {incident} holds it back" in page_text(console.open(troubled))


def test_a_control_on_the_fleets_page_names_the_classes_left_without_a_host_and_leads_back(console, host):
    address = re.search('href="([^"]+)" aria-label="Drain the host one"', console.open(Host, "map").text)[1]
    assert "No other host can run the jobs of: default." in page_text(console.get(address))
    add_host("two")
    form = console.get(address)
    assert "No other host" not in page_text(form)
    assert console.send(form).url == cells.url(Host, "map")
    assert "one Ready Draining Pause Resume Retire" in page_text(console.open(Host, "map"))


def test_a_large_fleet_is_drawn_small_with_no_more_queries(host):
    operator = ConsoleClient(add_user("operator", "operator"))

    def grow(number):
        submit()
        claim_job(add_group(add_host(f"host-{number}")))

    def look():
        with CaptureQueriesContext(connection) as captured:
            return operator.open(Host, "map"), len(captured)

    grow(1)
    _, few = look()
    for number in range(6, 6 + MAX_DETAILED_HOSTS):
        grow(number)
    page, many = look()
    assert many <= few <= 12
    assert page.text.count('aria-label="Contexts: 1 pending"') == MAX_DETAILED_HOSTS + 1
    assert page.text.index(">host-9<") < page.text.index(">host-10<")
