"""How a comparison treats trial jobs with the warning `not_settled`."""

import json

import pytest

from apps.jobs.scheduling.claims import claim_trial_job
from apps.rollouts.comparison import output_samples, verdicts
from apps.rollouts.evidence import Findings, Side, Tolerances, Verdict
from tests.apps.capacity.loadtest.test_reservations import held, rehearse
from tests.apps.capacity.loadtest.test_unsettled_jobs import UNSETTLED
from tests.support.factories.records import finish
from tests.support.factories.rollouts import blocks, compared

TOLERANCES = Tolerances(throughput=0.1, p95=0.2, memory=0.15, completion=0.05)


@pytest.mark.parametrize(("settles_alone", "sampled"), [(True, [2, 1]), (False, [3, 0])])
def test_an_unsettled_job_is_no_sample_of_the_output_unless_none_settles(host, new, scope, settles_alone, sampled):
    comparison, group = compared(new, scope.workload_class), held(host)
    for number, outcome in enumerate([UNSETTLED, {}, {}, UNSETTLED]):
        rehearse(group)
        finish(claim_trial_job(group), result={"number": number}, **outcome)
    output_samples.collect_samples(comparison, Side.BASELINE, group.reservation, settles_alone=settles_alone)
    numbers = []
    for row in comparison.files.order_by("sample"):
        with output_samples.open_file(row) as stored:
            numbers.append(json.load(stored)["number"])
    assert numbers == sampled


def test_a_candidate_whose_pages_do_not_settle_is_blocked_and_the_reason_is_given():
    findings = Findings(tolerances=TOLERANCES, settles_alone=True, blocks=blocks(), output=[])
    assert verdicts.describe_settling(findings, "shop") == []
    for block in findings.blocks:
        if block.side == Side.CANDIDATE:
            block.step.failures, block.step.error_codes = {"application": 20}, {"not_settled": 20}
    findings.figures = verdicts.compare_metrics(findings.blocks, TOLERANCES)
    assert verdicts.get_verdict(findings)[0] == Verdict.BLOCKED
    why, sides = verdicts.describe_settling(findings, "shop")
    assert why.startswith("80 of the jobs ended before the page had settled")
    assert sides == "The baseline had 0 of them, and the candidate 80."


def test_the_report_says_when_the_job_never_settles():
    [note] = verdicts.describe_settling(Findings(tolerances=TOLERANCES, settles_alone=False), "shop")
    assert "of shop does not settle even when it runs alone" in note
