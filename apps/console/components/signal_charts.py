"""The chart of each signal, shared by the pages of incidents, alerts, classes and hosts."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from apps.capacity.reports.charts import Stroke
from apps.console.components import time_charts
from apps.console.components.time_charts import Point, Series, TimeAxis
from apps.core.rendering.sections import Chart
from apps.core.units import MB
from apps.incidents.metrics import history
from apps.incidents.models import Reading

_LINE_STYLES = [("#2f8fd0", "none"), ("#a06be0", "4 4"), ("#16a34a", "9 4"), ("#d97706", "1 4")]
MAX_SUBJECTS = len(_LINE_STYLES)
_THRESHOLD_STROKE = Stroke("Emergency threshold", "#ef4444", "10 4 1 4")


class SignalChart(NamedTuple):
    title: str
    unit: str
    name: str
    min_y_max: float
    factor: float = 1
    threshold: str = ""

    def draw(self, subjects: Mapping[str, Sequence[Point]], axis: TimeAxis) -> Chart:
        """Draw a chart with a line for each subject."""
        lines = [
            Series(Stroke(subject, *style), points, self.name, self.factor)
            for (subject, points), style in zip(subjects.items(), _LINE_STYLES, strict=False)
        ]
        if self.threshold:
            lines.append(Series(_THRESHOLD_STROKE, lines[0].points, self.threshold, self.factor))
        return time_charts.draw(self.title, self.unit, lines, axis, self.min_y_max)


MEMORY = SignalChart("Available memory", "%", "memory_share", 100, 100, "emergency_memory")
CPU = SignalChart("CPU in use", "%", "cpu_busy", 100, 100)
RESIDUAL = SignalChart("Residual memory", "MB", "residual_bytes", 100, 1 / MB)
RUNNING = SignalChart("Running", "jobs", "running", 4)
QUEUE = SignalChart("Queue depth", "jobs", "queued", 4)
QUEUE_AGE = SignalChart("Queue age", "s", "queue_age_s", 4)
THROUGHPUT = SignalChart("Throughput", "jobs/s", "jobs_per_s", 0.4)
P95 = SignalChart("p95, with queueing", "s", "total_p95_s", 0.4)
CLOSE_TIME = SignalChart("Close time, p95", "s", "close_p95_s", 0.2)
TIMEOUTS = SignalChart("Attempts that timed out", "%", "timeout_share", 100, 100)
FAILED_LAUNCHES = SignalChart("Failed launches", "launches", "failed_launches", 4)


def to_point(reading: Reading) -> Point:
    """Return a reading's signals, with the two extra ones that only alerts chart."""
    point = history.to_chart_point(reading)
    if ended := sum(times for name, times in reading.counts.items() if name.startswith("attempts:")):
        point["timeout_share"] = reading.counts.get("attempts:timeout", 0) / ended
    return point | {"failed_launches": reading.counts.get("launches:failed", 0)}
