"""A measurement's whole report as one HTML file, which loads nothing and runs no script."""

from django.template.loader import render_to_string

from apps.capacity import conditions, exhibits
from apps.capacity.models import Measurement, MeasurementState


def render_measurement_html(measurement: Measurement) -> str:
    context = {
        "measurement": measurement,
        "state": MeasurementState(measurement.state).label,
        "changes": conditions.find_changes(measurement),
        "exhibits": [*exhibits.build_summary(measurement), *exhibits.build_details(measurement)],
    }
    return render_to_string("capacity/report.html", context)
