"""Factories for candidate releases, comparisons and live jobs. They use the services, and no browser."""

import io
import json
import secrets
from datetime import timedelta

from django.core.files.base import ContentFile
from django.core.files.storage import default_storage
from django.db.models.functions import Now
from PIL import Image, ImageDraw

from apps.core.units import MB
from apps.jobs.models import Attempt, Job, JobState
from apps.policies import releases
from apps.policies.models import ClassRoute
from apps.rollouts.comparison import output_samples, output_verdict, verdicts
from apps.rollouts.comparison import services as comparison_services
from apps.rollouts.evidence import Block, Side, Verdict
from apps.rollouts.output_diff.samples import Difference
from apps.rollouts.promotion import services as promotion_services
from apps.rollouts.releases import active_release
from apps.runner.agent import reconciliation
from tests.support.factories import evidence
from tests.support.factories.records import PAGE, add_group

PICTURE = "screenshot.png"
_WOBBLE = (0, 1, -1, 0.5, -0.5, 0.2, 0.8, -0.7)


def candidate(name, *hosts):
    """`name` is its version too, as in `157.0.1`. The hosts hold it."""
    release = releases.register(name, f"digest-of-{name}", "A test image")
    for host in hosts:
        host.releases.add(release)
    return release


def place_of(workload_class, region=None):
    return active_release.get_class_regions(workload_class, region)[0]


def blocks(pairs=4, *, slowdown=0.0, noise=0.005):
    """The candidate's jobs take longer by the share `slowdown`."""
    result = []
    for index in range(2 * pairs):
        side, wobble = verdicts.get_side(index), 1 + noise * _WOBBLE[index % len(_WOBBLE)]
        rate = 8 * wobble / (1 + slowdown * (side == Side.CANDIDATE))
        step = evidence.step(4, rate, memory_bytes=4096 * MB, seconds=6, completed=round(6 * rate))
        result.append(Block(side=side, launch_s=round(0.9 * wobble, 3), step=step))
    return result


def picture(heading="black"):
    image = Image.new("RGB", (320, 200), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((20, 20, 220, 44), fill=heading)
    for top in range(70, 180, 20):
        draw.rectangle((20, top, 300, top + 6), fill="grey")
    image.save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def store_samples(comparison, *, differs=False):
    """Store the fewest samples that a verdict needs, in the default storage."""
    for side in Side:
        png = picture("orange" if differs and side == Side.CANDIDATE else "black")
        files = {"": ("application/json", json.dumps({"title": "Prices"}).encode()), PICTURE: ("image/png", png)}
        for sample in range(output_samples.MIN_SAMPLES):
            for name, (content_type, data) in files.items():
                key = default_storage.save(f"comparisons/{secrets.token_hex(8)}", ContentFile(data))
                comparison.files.create(
                    side=side, sample=sample, name=name, content_type=content_type, bytes=len(data), key=key
                )


def comparing(release, workload_class, *, region=None, by=None, quick=False):
    """Start a comparison for each host shape, and return them. A class without a representative job is given one."""
    if workload_class.representative is None:
        workload_class.representative = {"url": PAGE}
        workload_class.save(update_fields=["representative"])
    actor = by or workload_class.owner
    return comparison_services.start(actor, release, workload_class, region, quick=quick, confirmed=True)[0]


def conclude(comparison, verdict="pass", *, differs=False, files=False):
    """`blocked` is for being slower, or with `differs` for its output alone. `files` stores the pair to show."""
    comparison_services.mark_running(comparison)
    findings = comparison.findings
    findings.concurrency = findings.per_group = 4
    slowdown = 0.6 if verdict == "blocked" and not differs else 0
    findings.blocks = blocks(slowdown=slowdown, noise=0.2 if verdict == "inconclusive" else 0.005)
    findings.figures = verdicts.compare_metrics(findings.blocks, findings.tolerances)
    if files:
        store_samples(comparison, differs=differs)
        findings.output = output_verdict.compare_outputs(comparison, is_last=True)
    else:
        summary = f"{'7.5' if differs else '0'}% of the picture differs."
        findings.output = [Difference(name=PICTURE, aspect="pixels", differs=differs, summary=summary)]
    judged, why = verdicts.get_verdict(findings)
    assert judged == Verdict(verdict), why
    comparison_services.conclude(comparison, judged, why, findings)
    return comparison


def compared(release, workload_class, verdict="pass", *, differs=False, files=False, **options):
    """Compares on each shape of host, and gives the first. `options` are those of `comparing`."""
    started = comparing(release, workload_class, **options)
    for comparison in started:
        comparison_services.advance_queue()
        comparison.refresh_from_db()
        conclude(comparison, verdict, differs=differs, files=files)
    return started[0]


def evidenced(release, workload_class, host, *, limit=6):
    """Create all that the release gate needs in the host's region, for one host shape. Return the comparison."""
    comparison = compared(release, workload_class, region=host.region)
    evidence.approved(workload_class, host, release=release, limit=limit)
    promotion_services.approve_profiles(workload_class.owner, release, workload_class, host.region)
    return comparison


def ran(release, workload_class, host, count, *, failed=0, seconds=1.0, error=("infrastructure", "browser_crashed")):
    """Live jobs that have ended, each after `seconds`. The last `failed` of them failed with that kind and code."""
    group = add_group(host, release=release)
    route = ClassRoute.objects.get(workload_class=workload_class, region=host.region).route
    errors = [("", "")] * (count - failed) + [error] * failed
    jobs = Job.objects.bulk_create(
        Job(
            workload_class=workload_class,
            region=host.region,
            profile=workload_class.profile,
            submitter=workload_class.owner,
            timeout_s=30,
            state=JobState.FAILED if code else JobState.SUCCEEDED,
            error_code=code,
            attempt_count=1,
            **dict.fromkeys(("queued_at", "due_at", "start_by", "finished_at"), Now()),
        )
        for _, code in errors
    )
    attempts = Attempt.objects.bulk_create(
        Attempt(
            job=job,
            number=1,
            counts_for=workload_class,
            host=host,
            group=group,
            release=release,
            route=route,
            assignment={},
            boundary=workload_class.isolation.boundary,
            finished_at=Now() + timedelta(seconds=seconds),
            error_kind=kind,
            error_code=code,
        )
        for job, (kind, code) in zip(jobs, errors, strict=True)
    )
    reconciliation.clean_up_group(group, "idle", kill=False)
    return attempts
