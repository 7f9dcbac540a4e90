"""The base class of the commands that print a measurement."""

from pathlib import Path

from apps.capacity import schemas
from apps.capacity.models import Measurement
from apps.capacity.reports import html_export, terminal
from apps.core.errors import Invalid
from apps.core.management.output import ReportCommand


class MeasurementCommand(ReportCommand):
    def print_measurement(self, measurement: Measurement, html: Path | None = None) -> None:
        self.print_report(schemas.serialize_measurement(measurement), terminal.render_measurement(measurement))
        if html:
            try:
                html.write_text(html_export.render_measurement_html(measurement), encoding="utf-8")
            except OSError as error:
                again = f"`loadline measurement show {measurement.pk} --html FILE` tries again."
                raise Invalid(f"Cannot write {html}: {error.strerror}. {again}", "html") from None
            self.write_status(f"Wrote {html}.")
