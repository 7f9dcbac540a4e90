"""An incident's timeline and its Markdown export."""

import dataclasses
import itertools
import json
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from apps.capacity.limits import services as limit_services
from apps.core.db import clock
from apps.core.events import event_log
from apps.core.models import EventReader
from apps.fleet import groups
from apps.incidents import periods
from apps.incidents import schemas as incident_schemas
from apps.incidents import services as incident_services
from apps.incidents.metrics.snapshot import FleetSnapshot
from apps.incidents.models import Reading
from apps.incidents.response import selectors as incident_selectors
from apps.incidents.response import timeline
from apps.incidents.sections import export_markdown
from apps.jobs import retention
from apps.jobs.lifecycle import attempt_finish
from apps.jobs.models import JobInput
from apps.jobs.scheduling import claims
from apps.jobspec.outcome import JobWarning
from apps.policies.models import WorkloadClass
from tests.apps.capacity.support import default_class
from tests.apps.incidents.support import (
    NOT_FOUND,
    find_commands,
    group_on,
    move_time_back,
    relieve,
    report_resources,
    run_cycles,
    run_trials,
    short_of_memory,
    show_recovery,
)
from tests.support.entries import save_entry
from tests.support.factories.evidence import approved, measured
from tests.support.factories.records import add_host, finish, submit

PRIVATE = "hunter2"
URL = f"https://site.example/{PRIVATE}?token={PRIVATE}"
FAILURE = dataclasses.replace(NOT_FOUND, message=f"The page said {PRIVATE}.")


@pytest.fixture
def story(admin, host):
    """A closed incident, and its timeline as it was after each step."""
    save_entry("classes", admin, {"name": "default", "representative": {"url": URL}})
    save_entry("routes", admin, {"name": "default", "proxy": f"http://user:{PRIVATE}@proxy.example:3128"})
    approved(default_class(), host, limit=6)
    limit_services.lower_limits(admin, default_class(), per_host=4)
    report_resources(add_host("two"), 0.9)
    for outcome in (
        {"result": {"text": PRIVATE}, "warnings": [JobWarning("console_error", PRIVATE)]},
        {"failure": FAILURE},
    ):
        submit(url=URL)
        finish(claims.claim_job(group_on(host)), **outcome)
    run_cycles(12, readings=2, before=lambda at: report_resources(host, 0.7 - at * 0.04))
    group, seen = group_on(host), []
    incident = short_of_memory(host)
    for step in (
        lambda: incident_services.add_note(admin, incident, "See <b>this</b> | [that](http://a.example)\n# too"),
        lambda: groups.begin_closing(group, "host_stopping"),
        lambda: (attempt_finish.close_group(group), relieve(host)),
        lambda: (run_cycles(), run_trials(host, failure=FAILURE), run_cycles(2, readings=10)),
        lambda: (measured(default_class(), host), show_recovery(host)),
        lambda: incident_services.authorise(admin, incident, "All is well."),
        lambda: incident_services.add_note(admin, incident, "Afterwards."),
    ):
        step()
        incident.refresh_from_db()
        seen.append([(entry.event, entry.text) for entry in timeline.build_timeline(incident)])
    return incident, seen


def test_it_has_the_whole_story_in_order_and_only_ever_grows(story):
    incident, seen = story
    assert all(after[: len(before)] == before for before, after in itertools.pairwise(seen))
    entries = iter((entry.part, entry.kind) for entry in timeline.build_timeline(incident))
    for expected in [
        ("change", "class.changed"),
        ("change", "route.changed"),
        ("change", "class.limit_approved"),
        ("alert", "alert.raised"),
        ("response", "incident.opened"),
        ("response", "group.draining"),
        ("response", "host.restrained"),
        ("note", "incident.noted"),
        ("recovery", "incident.recovering"),
        ("recovery", "recovery.checked"),
        ("recovery", "recovery.checked"),
        ("recovery", "incident.verified"),
        ("recovery", "incident.closed"),
        ("response", "host.released"),
        ("note", "incident.noted"),
    ]:
        assert expected in entries, expected
    detail = incident_schemas.build_incident_detail(incident)
    assert (detail.releases, detail.classes, len(detail.groups), detail.authorised_by) == (
        ["156.0.1"],
        ["default"],
        1,
        "admin",
    )
    opened = next(entry for entry in detail.timeline if entry.kind == "incident.opened")
    assert opened.figures == {"running": 0, "queued": 0, "queue_age_s": 0, "memory_share": 0.08, "threshold": 0.1}
    assert [(run.when, run.what.split()[1]) for run in detail.comparable_runs if "job" in run.what] == [
        ("before", "own"),
        ("after", "representative"),
    ]
    assert [run.when for run in detail.comparable_runs if "measurement" in run.what] == ["before", "after"]


def test_it_holds_no_page_data_and_outlives_retention(story):
    incident, _ = story
    document, series = (
        export_markdown(incident),
        incident_selectors.get_chart_series(FleetSnapshot(clock.now()), incident),
    )
    assert PRIVATE not in document + json.dumps(
        [incident_schemas.build_incident_detail(incident).as_dict(), series, incident.figures]
    )
    assert find_commands(document) == [["drain", "--host", "one"]]
    rendered = MarkdownIt("commonmark").enable("table").render(document)
    assert "<td>See &lt;b&gt;this&lt;/b&gt; | [that](http://a.example) # too</td>" in rendered
    assert min(point["memory_share"] for point in series["host one"]) == 0.08

    before = (
        [replace(entry, at=None) for entry in timeline.build_timeline(incident)],
        timeline.get_before_after_runs(incident),
    )
    move_time_back(400 * 86_400)
    WorkloadClass.objects.update(retain_inputs_days=0)
    # inputs are kept until their jobs' notifications are queued
    event_log.take_unread(EventReader.NOTIFICATIONS, 10_000)
    retention.sweep()
    run_cycles(readings=periods.SUMMARY)
    assert (JobInput.objects.count(), Reading.objects.filter(scope="class").count()) == (0, 0)
    incident.refresh_from_db()
    assert (
        [replace(entry, at=None) for entry in timeline.build_timeline(incident)],
        timeline.get_before_after_runs(incident),
    ) == before
    assert incident_selectors.get_chart_series(FleetSnapshot(clock.now()), incident) == series
