"""A real web process with no worker, so that jobs stay queued, and clients that speak HTTP over plain sockets."""

import base64
import contextlib
import http.client
import json
import os
import selectors
import socket
import subprocess
import threading
from collections import Counter
from pathlib import Path

import psutil

from apps.core.system import open_files
from tests.support.system import LOADLINE, PATIENCE_S, System, status_of
from tests.support.waiting import until

MB = 1024 * 1024
PAGE = {"html": "<p>hello"}


class Web:
    """`loadline web` on the data folder of a system that has run once, so that it has a host, which is stopped."""

    def __init__(self, system, *, soft_limit=None, hard_limit=None, port=None):
        self.system, self.port = system, port or system.port
        self._limits = (("-S", soft_limit), ("-H", hard_limit))
        self._exit = contextlib.ExitStack()

    def __enter__(self):
        open_files.raise_limit()  # for the clients
        limits = "".join(f"ulimit {flag} -n {value} && " for flag, value in self._limits if value)
        command = [*LOADLINE, "web", "--bind", f"127.0.0.1:{self.port}"]
        self.log = self.system.root / f"web-{self.port}.log"
        with self.log.open("wb") as output:
            self.child = subprocess.Popen(
                ["sh", "-c", f'{limits}exec "$@"', "sh", *command], env=self.system.env, stdout=output, stderr=output
            )
        self.process = psutil.Process(self.child.pid)
        until(lambda: self.probe("healthz") == 200, PATIENCE_S)
        self.authorization = self.system.api.headers["Authorization"]
        self.system.sql("UPDATE policies_workloadclass SET queue_max_jobs = 100000, queue_max_age_s = 1000000")
        return self

    def __exit__(self, *_):
        self.hang_up()
        self.child.terminate()
        self.child.wait(PATIENCE_S)
        print(self.log.read_text())  # pytest shows it if the test has failed

    def probe(self, name):
        return status_of(f"http://127.0.0.1:{self.port}/{name}")

    def connect(self, data=b""):
        """Return a new connection that has sent the data. It stays open until `hang_up`."""
        connection = self._exit.enter_context(socket.create_connection(("127.0.0.1", self.port), PATIENCE_S))
        connection.sendall(data)
        return connection

    def hang_up(self):
        self._exit.close()

    def head(self, method, path, **headers):
        """Return a request's line and headers. A header whose value is None is left out."""
        headers = {"Host": "127.0.0.1", "Authorization": self.authorization} | headers
        lines = [f"{name.replace('_', '-')}: {value}" for name, value in headers.items() if value is not None]
        return "\r\n".join([f"{method} {path} HTTP/1.1", *lines, "", ""]).encode()

    def post(self, path, job, **headers):
        """Send a request, and return its connection without reading the response."""
        body = json.dumps(job).encode()
        return self.connect(self.head("POST", f"/api/v1/{path}", Content_Length=len(body), **headers) + body)

    def count_jobs(self, state="queued"):
        return self.system.sql("SELECT count(*) FROM jobs_job WHERE state = %s", [state])[0][0]

    def memory_mb(self):
        return self.process.memory_info().rss / MB

    def peak_memory_mb(self):
        """Return the highest resident memory since the process started. This needs Linux."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    @contextlib.contextmanager
    def thread_counts(self):
        """Give a list that is filled with samples of web's number of threads."""
        samples, done = [self.process.num_threads()], threading.Event()

        def sample():
            while not done.wait(0.05):
                samples.append(self.process.num_threads())

        sampler = threading.Thread(target=sample)
        sampler.start()
        try:
            yield samples
        finally:
            done.set()
            sampler.join()


@contextlib.contextmanager
def stopped_system(before_stop=lambda system: None, **options):
    """Give a system that has been started and stopped."""
    with System(**options) as system:
        before_stop(system)
        assert system.stop() == 0
        yield system


def read_response(connection):
    """Return the next response, with its content in `body`."""
    with http.client.HTTPResponse(connection) as response:
        response.begin()
        response.body = response.read()
    return response


def count_statuses(connections):
    """Read a response from each connection, and count them by status."""
    statuses = Counter()
    for connection in connections:
        try:
            statuses[read_response(connection).status] += 1
        except (OSError, http.client.HTTPException):
            statuses["dropped"] += 1
    return statuses


def readable(connections, timeout_s=0):
    """Return the connections that have a response or have been closed."""
    with selectors.DefaultSelector() as selector:
        for connection in connections:
            selector.register(connection, selectors.EVENT_READ)
        return [key.fileobj for key, _ in selector.select(timeout_s)]


def send_slowly(connection, pieces, pause_s):
    """Send the pieces until the server responds or closes the connection."""
    with contextlib.suppress(ConnectionError):
        for piece in pieces:
            connection.sendall(piece)
            if readable([connection], pause_s):
                return


def large_requests(megabytes):
    """Return each form that a large job can take, as its path, Content-Type and body. None compresses well."""
    text = base64.b64encode(os.urandom(megabytes * MB * 3 // 4))
    part = b'--part\r\nContent-Disposition: form-data; name="%s"; filename="%s"\r\n\r\n%s\r\n'
    parts = part % (b"html", b"page.html", b"<p>hello") + part % (b"assets", b"data.bin", os.urandom(megabytes * MB))
    return {
        "json": ("jobs", "application/json", b'{"html": "%s"}' % text),
        "emoji": ("jobs", "application/json", b'{"html": "%s%s"}' % (text, "\N{ANCHOR}\\n\N{SHIP}".encode())),
        "base64": ("jobs", "application/json", b'{"html": "<p>hello", "assets": {"data.bin": "%s"}}' % text),
        "multipart": ("jobs", "multipart/form-data; boundary=part", parts + b"--part--\r\n"),
        "batch": ("jobs/batch", "application/json", b'[{"html": "%s"}]' % text),
    }


def upload(web, path, content_type, body, *, chunked=False, **headers):
    """Send a large request, and return its connection without reading the response."""
    framing = {"Transfer_Encoding": "chunked"} if chunked else {"Content_Length": len(body)}
    connection = web.connect(web.head("POST", f"/api/v1/{path}", Content_Type=content_type, **framing, **headers))
    for piece in (b"%x\r\n" % len(body), body, b"\r\n0\r\n\r\n") if chunked else (body,):
        connection.sendall(piece)
    return connection
