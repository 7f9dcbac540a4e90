"""Pages whose capacity is known beforehand."""

import threading
import time

from tests.support.servers.sites import Reply


def serving_only(at_once, seconds=1.0):
    """It works on that many requests at a time, and the rest wait their turn."""
    turns = threading.Semaphore(at_once)

    def page(visit):
        with turns:
            time.sleep(seconds)
        return "<h1>Served</h1>"

    return page


def refusing_past(at_once, seconds=1.0):
    """It works on that many requests at a time, and answers 429 to the rest."""
    turns = threading.Semaphore(at_once)

    def page(visit):
        if not turns.acquire(blocking=False):
            return Reply("Too many", 429)
        time.sleep(seconds)
        turns.release()
        return "<h1>Served</h1>"

    return page


CPU_BOUND = """<script>
let sum = 0;
for (let at = 0; at < 3e7; at++) sum += Math.sqrt(at);
document.write(`<h1 id="done">${sum}</h1>`);
</script>"""
MOSTLY_WAITING = """<script>setTimeout(() => document.body.innerHTML = '<h1 id="done">Waited</h1>', 2000)</script>"""
MEMORY_HUNGRY = """<script>
window.kept = new Uint8Array(250 * 1024 * 1024).fill(1);
setTimeout(() => document.body.innerHTML = '<h1 id="done">Kept</h1>', 1500);
</script>"""
