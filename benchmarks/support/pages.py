"""The web pages that the benchmarks load."""

import html
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qsl

from benchmarks.support import real_pages
from tests.support.servers.sites import Reply, Site, Visit

# For when only the number of jobs matters.
NOTE = "<!doctype html><title>Note</title><h1>Cargo by voyage</h1><script>document.title = Date.now()</script>"

# It costs the browser CPU and nothing else: a script builds, sorts and lays out a table.
TABLE = """<!doctype html><title>Cargo</title><link rel="icon" href="data:,">
<style>
  body { font: 14px sans-serif }
  table { border-collapse: collapse; width: 100% }
  td { border: 1px solid #bbb; padding: 3px 8px }
  tr:nth-child(even) { background: #eef }
</style>
<h1>Cargo by voyage</h1><table></table>
<script>
  const ports = ["Antwerp", "Busan", "Callao", "Durban", "Esbjerg", "Fremantle", "Genoa"];
  const voyages = Array.from({length: 600}, (_, n) => ({n, port: ports[n % 7], tonnes: (n * 7919) % 50021}));
  for (const {n, port, tonnes} of voyages.sort((a, b) => b.tonnes - a.tonnes)) {
    const row = document.querySelector("table").insertRow();
    for (const text of [`V-${n}`, port, tonnes, (tonnes / 4100).toFixed(2), (tonnes * 13.7).toFixed(0)])
      row.insertCell().textContent = text;
  }
</script>"""

_LINES = "".join(f"<tr><td>{n}</td><td>Crate {n}</td><td>{n * 3.7:.2f}</td></tr>" for n in range(200))
_REPORT = f"""<!doctype html><title>Manifest</title><link rel=stylesheet href=/report.css>
<h1>Manifest</h1><table>{_LINES}</table><script src=/report.js></script>"""

_BOOKING_FORM = """<!doctype html><title>Booking</title><link rel=stylesheet href=/report.css>
<h1>Book a voyage</h1>
<form method=post action=/booked>
  <label>Cargo <input id=cargo name=cargo></label>
  <label>Port <select id=port name=port><option>Antwerp<option>Busan<option>Callao</select></label>
  <button id=book>Book</button>
</form>"""
# What a job enters in the form, and the text that the server then puts in `#summary`.
CARGO, PORT = "Coffee", "Busan"
BOOKING_SUMMARY = f"{CARGO} to {PORT}"


def _confirm_booking(visit: Visit) -> str:
    form = dict(parse_qsl(visit.body.decode()))
    summary = html.escape(f"{form.get('cargo')} to {form.get('port')}")
    return f"""<!doctype html><title>Booked</title><link rel=stylesheet href=/report.css>
<h1>Booking confirmed</h1><p id=summary>{summary}</p><table>{_LINES}</table>"""


def _after_a_second(_: Visit) -> Reply:
    time.sleep(1)
    return Reply("document.title = 'Stowed'", content_type="text/javascript")


def _serve() -> None:
    """Serve the pages. `/report` is CPU-bound. `/app` is the same, but its load event waits a second for the server.

    `/lively` is `/report` with an event listener and a long timer, for neither of which Loadline should wait.
    `/booking` is a form that posts to `/booked`, which shows the submitted values above the table of `/report`.
    """
    with Site() as site:
        site.add("/report", _REPORT)
        site.add("/app", f"{_REPORT}<script src=/app.js></script>")
        site.add("/lively", f"{_REPORT}<script>onresize = () => 0; setTimeout(() => 0, 60000)</script>")
        site.add("/booking", _BOOKING_FORM)
        site.add("/booked", _confirm_booking)
        style = "body { font-family: sans-serif } td { border: 1px solid #ccc; padding: 4px }"
        site.add("/report.css", Reply(style, content_type="text/css"))
        site.add("/report.js", Reply("document.querySelector('h1').append(' checked')", content_type="text/javascript"))
        site.add("/app.js", _after_a_second)
        real_pages.add_to(site)
        print(site.address, flush=True)
        sys.stdin.read()


@contextmanager
def served() -> Iterator[str]:
    """Serve the pages from a separate process, so that they slow down no client, and yield its address."""
    command, checkout = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=checkout, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        if not (address := server.stdout.readline().strip()):
            raise SystemExit("The server of the pages did not start.")
        yield address


if __name__ == "__main__":
    _serve()
