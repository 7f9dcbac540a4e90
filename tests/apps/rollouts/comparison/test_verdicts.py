"""Comparison verdicts, including simulations of their error rates."""

import math
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from apps.rollouts.comparison import confidence_intervals, verdicts
from apps.rollouts.evidence import Findings, Side, Tolerances
from apps.rollouts.output_diff.samples import Difference
from tests.support.factories.rollouts import blocks

TOLERANCES = Tolerances(throughput=0.1, p95=0.2, memory=0.15, completion=0.02)
SAME = [Difference(name="page.png", aspect="pixels", differs=False, summary="")]
USUAL = {"throughput": 8, "p95": 900, "memory": 600, "launch": 4000, "creation": 400, "cleanup": 300}
TIMED = [metric for metric in verdicts.METRICS if metric.name in USUAL]
COMPLETION = verdicts.METRICS[0]


def judged(all_blocks, output=SAME):
    figures = verdicts.compare_metrics(all_blocks, TOLERANCES)
    return verdicts.get_verdict(Findings(tolerances=TOLERANCES, blocks=all_blocks, figures=figures, output=output))


def changed(all_blocks, **fields):
    """Return the blocks with these fields changed on the candidate's side."""
    return [
        block.model_copy(update={"step": block.step.model_copy(update=fields)})
        if block.side == Side.CANDIDATE
        else block
        for block in all_blocks
    ]


def test_each_side_goes_first_as_often_as_the_other():
    assert "".join(verdicts.get_side(index)[0] for index in range(8)) == "bccbbccb"


def test_a_like_or_a_faster_candidate_passes():
    assert judged(blocks())[0] == judged(blocks(slowdown=-0.4))[0] == "pass"


def test_a_block_names_the_figures_and_the_output():
    verdict, why = judged(blocks(slowdown=0.6), [SAME[0].model_copy(update={"differs": True, "summary": "7% of it."})])
    assert verdict == "blocked"
    assert all(text in why for text in ("Its throughput is 5", "Its p95 is", "Its output differs. Pixels: 7% of it."))
    assert "page.png" not in why
    assert judged(changed(blocks(), completed=30, failures={"timeout": 18}))[1].startswith("Its completion is 62.5 %")


def test_too_little_or_too_noisy_is_inconclusive():
    unjudged = Findings(tolerances=TOLERANCES, blocks=blocks(), output=SAME)
    results = [judged(blocks(1)), judged(blocks(3)), judged(blocks(), None), judged(blocks(noise=0.2))]
    assert {verdict for verdict, _ in [*results, verdicts.get_verdict(unjudged)]} == {"inconclusive"}


def test_a_few_jobs_without_a_failure_do_not_show_that_jobs_complete():
    verdict, why = judged(changed(blocks(), completed=4))
    assert (verdict, why.rpartition(": ")[2]) == ("inconclusive", "completion.")


def test_a_tiny_figure_may_change_by_its_floor():
    figures = {figure.name: figure for figure in verdicts.compare_metrics(blocks(slowdown=0.6), TOLERANCES)}
    assert figures["cleanup"].candidate > 1.5 * figures["cleanup"].baseline
    assert (figures["cleanup"].tolerated, figures["cleanup"].verdict) == (50, "pass")


def test_a_block_without_its_pair_is_left_out():
    assert verdicts.compare_metrics(blocks(5)[:-1], TOLERANCES) == verdicts.compare_metrics(blocks(4), TOLERANCES)


def sequentially(measure, draw, last):
    """Return one figure's verdict, checked at each checkpoint until time runs out after `last` pairs."""
    sides = {side: [] for side in Side}
    for pairs in [*(checkpoint for checkpoint in confidence_intervals.CHECKPOINTS if checkpoint < last), last]:
        for index in range(2 * len(sides[Side.BASELINE]), 2 * pairs):
            side = verdicts.get_side(index)
            sides[side].append(draw(index, side == Side.CANDIDATE))
        if (verdict := verdicts.compare_metric(measure, *sides.values(), TOLERANCES).verdict) != "inconclusive":
            break
    return verdict


def timed_trials(measure, tolerances_worse, count):
    """With noise of 2% to 15%, a host that drifts by up to 20%, and in half of them a block in 20 far out."""
    rng = random.Random(f"{measure.name} {tolerances_worse}")
    worse = tolerances_worse * getattr(TOLERANCES, measure.tolerance) * (-1 if measure.more_is_better else 1)
    verdicts = Counter()
    for _ in range(count):
        noise, outliers, last = rng.choice((0.02, 0.06, 0.15)), rng.choice((0, 0.05)), rng.choice((11, 35, 63))
        drift = rng.uniform(-0.2, 0.2) / (2 * last)

        def draw(index, is_candidate, noise=noise, outliers=outliers, drift=drift):
            error = rng.gauss(0, noise) * (4 if rng.random() < outliers else 1)
            return USUAL[measure.name] * (1 + worse * is_candidate) * (1 + drift * index) * math.exp(error)

        verdicts[sequentially(measure._replace(read=float), draw, last)] += 1
    return {verdict: verdicts[verdict] / count for verdict in confidence_intervals.Verdict}


@pytest.mark.parametrize("measure", TIMED, ids=lambda metric: metric.name)
def test_simulated_regressions_seldom_pass_and_a_like_candidate_is_never_blocked(measure):
    twice, just, like = (timed_trials(measure, worse, count) for worse, count in ((2, 500), (1, 250), (0, 250)))
    assert twice["pass"] < 0.01
    assert twice["blocked"] > 0.6
    assert just["pass"] <= 0.06
    assert like["blocked"] == 0
    assert like["pass"] > 0.7


def completion_trials(jobs, usual, worse, count):
    rng, verdicts = random.Random(f"{jobs} {usual} {worse}"), Counter()

    def draw(_, is_candidate):
        failed = sum(rng.random() < usual + worse * is_candidate for _ in range(jobs))
        counts = {"completed": jobs - failed, "failures": {"timeout": failed}}
        return SimpleNamespace(step=SimpleNamespace(**counts, unobserved_jobs=0, unobserved_failures=0))

    verdicts.update(sequentially(COMPLETION, draw, rng.choice((35, 63))) for _ in range(count))
    return {verdict: verdicts[verdict] / count for verdict in confidence_intervals.Verdict}


@pytest.mark.parametrize(("jobs", "usual"), [(6, 0), (24, 0), (24, 0.005)])
def test_simulated_failures_seldom_pass_however_few_jobs_a_block_has(jobs, usual):
    twice, just, like = (completion_trials(jobs, usual, *case) for case in ((0.04, 400), (0.02, 300), (0, 100)))
    assert twice["pass"] < 0.01
    assert just["pass"] <= 0.06
    assert like["blocked"] == 0
    assert like["pass"] >= 0.9
