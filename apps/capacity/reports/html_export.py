"""A measurement's whole report as one HTML file."""

from apps.capacity.models import Measurement
from apps.capacity.reports.sections import build_details, build_findings, build_outcome, build_steps, build_title
from apps.capacity.reports.warm_comparison import build_warm_comparison
from apps.core.rendering.html import render_html


def render_measurement_html(measurement: Measurement) -> str:
    builders = (build_outcome, build_findings, build_warm_comparison, build_steps, build_details)
    return render_html(build_title(measurement), (section for build in builders for section in build(measurement)))
