import threading
from concurrent.futures import ThreadPoolExecutor

from django.db import connection


def race(*calls):
    """Runs the calls at once, each on a connection of its own. Gives what each returned or raised."""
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
