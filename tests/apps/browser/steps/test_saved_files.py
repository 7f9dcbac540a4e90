"""What a class's function keeps with `save`."""

import contextvars
import mimetypes
from unittest.mock import Mock

import pytest

from apps.browser.steps import python_functions


@pytest.mark.parametrize(
    ("name", "content_type"),
    [("rows.CSV", "text/csv"), ("rows.csv.gz", "application/gzip"), ("rows.local", "application/octet-stream")],
)
def test_a_saved_file_has_the_same_type_on_every_host(monkeypatch, name, content_type):
    for ending in (".csv", ".local"):
        monkeypatch.setitem(mimetypes.types_map, ending, "application/x-of-this-host")
    job, context = Mock(has_ended=False), contextvars.copy_context()
    context.run(python_functions._job.set, job)
    context.run(python_functions.save, name, b"a,b")
    job.builder.add_capture.assert_called_once_with(name, content_type, b"a,b")
