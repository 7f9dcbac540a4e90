"""Poll for a condition."""

import time


def until(condition, timeout=30):
    """Poll until the condition returns a true value, and return that value."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(min(0.02 + waited / 10, 0.2))  # polling takes CPU from what is awaited
    return value
