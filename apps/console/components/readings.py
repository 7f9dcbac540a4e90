"""What a live page reads for nobody in particular is read once, though users with other rights each get a rendering."""

from collections.abc import Callable
from typing import Any, TypeVar

from django.http import HttpRequest

T = TypeVar("T")
Readings = dict[Callable[[], Any], Any]
"""Lasts for one change of one page, so no reader is shown anything older than the change."""


def shared(request: HttpRequest, read: Callable[[], T]) -> T:
    readings: Readings = vars(request).get("readings", {})
    if read not in readings:
        readings[read] = read()
    found: T = readings[read]
    return found
