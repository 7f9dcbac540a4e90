"""Measure the load time of the console's pages. They are found from the sidebar, so a new page is covered."""

import re
import statistics
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode, urljoin

from benchmarks.console_pages.visitor import Visitor
from benchmarks.support import history

_LOADS = 3
_SLOW_MS = 300


def _addresses(visitor: Visitor, first: str, terms: list[str]) -> Iterator[str]:
    """Yield the page, each of its filters and searches, its next page, and the page of one row."""
    page = visitor.open(first)
    yield first
    searches = [(page.search, term) for term in terms if page.search]
    yield from (f"{first}?{urlencode([parameter])}" for parameter in page.choices + searches)
    links = [urljoin(first, link) for link in page.links]
    yield from (link for link in links if link.startswith(f"{first}?"))
    yield from [link for link in links if re.fullmatch(rf"{first}[0-9a-f-]+/", link)][:1]


def _load_ms(visitor: Visitor, address: str) -> float:
    began = time.monotonic()
    visitor.http.get(address).raise_for_status()
    return 1000 * (time.monotonic() - began)


def measure(visitor: Visitor, job_id: str) -> dict[str, Any]:
    # A search that matches nothing is the slowest.
    terms = [job_id, job_id[:4], history.ERROR_CODE, "job.failed", "nowhere"]
    times = {
        first: {
            address: statistics.median(_load_ms(visitor, address) for _ in range(_LOADS))
            for address in dict.fromkeys(_addresses(visitor, first, terms))
        }
        for first in visitor.sidebar()
    }
    every = {address: ms for by_address in times.values() for address, ms in by_address.items()}
    return {
        **{
            first: {address.removeprefix(first) or "load_ms": round(ms) for address, ms in by_address.items()}
            for first, by_address in times.items()
        },
        "load_ms": {"addresses": len(every), "p50": statistics.median(every.values()), "worst": max(every.values())},
        f"over_{_SLOW_MS}_ms": {address: round(ms) for address, ms in every.items() if ms > _SLOW_MS},
    }
