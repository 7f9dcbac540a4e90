"""A measurement's whole report as one HTML file, which loads nothing and runs no script."""

from django.template.loader import render_to_string

from apps.capacity import conditions
from apps.capacity.models import Measurement, MeasurementState
from apps.capacity.reports import sections


def render_measurement_html(measurement: Measurement) -> str:
    context = {
        "measurement": measurement,
        "state": MeasurementState(measurement.state).label,
        "changes": conditions.find_changes(measurement),
        "exhibits": [*sections.build_summary(measurement), *sections.build_details(measurement)],
    }
    return render_to_string("capacity/report.html", context)
