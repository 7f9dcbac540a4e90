"""Run database calls concurrently, to test for races."""

import threading
from concurrent.futures import ThreadPoolExecutor

from django.db import connection


def race(*calls):
    """Run the calls at once, each on its own connection. Return what each returned or raised."""
    start = threading.Barrier(len(calls))

    def run(call):
        try:
            connection.ensure_connection()
            start.wait()
            return call()
        except Exception as error:
            return error
        finally:
            connection.close()

    with ThreadPoolExecutor(len(calls)) as pool:
        return list(pool.map(run, calls))
