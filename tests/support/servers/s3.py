"""An S3 server on loopback, in a process of its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import boto3
from botocore.config import Config

from tests.support.servers.aws import AWS_ENV, KEY, SECRET
from tests.support.servers.relay import Relay

BUCKET = "artifacts"


class S3:
    """`.relay.refuse()` or `.relay.partition()` takes it away, and `.relay.heal()` brings it back with its data."""

    def __enter__(self):
        with contextlib.ExitStack() as stack:
            self._denials = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ll-s3-"))) / "denials"
            self._denials.touch()
            command = [sys.executable, "-P", Path(__file__).with_name("s3_server.py"), self._denials]
            self.process = stack.enter_context(
                subprocess.Popen(command, env=os.environ | AWS_ENV, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            )
            stack.callback(self.process.kill)
            port = int(self.process.stdout.readline())
            self.relay = stack.enter_context(contextlib.closing(Relay(port)))
            self.client = boto3.Session(KEY, SECRET, region_name="us-east-1").client(
                "s3", endpoint_url=f"http://127.0.0.1:{port}", config=Config(proxies={})
            )
            stack.callback(self.client.close)
            self.client.create_bucket(Bucket=BUCKET)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def url(self, place=BUCKET):
        return f"s3://{KEY}:{SECRET}@{place}?endpoint_url=http://127.0.0.1:{self.relay.port}"

    def keys(self, bucket=BUCKET):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return {found["Key"] for page in pages for found in page.get("Contents", [])}

    @contextlib.contextmanager
    def denying(self, *patterns):
        """Answer AccessDenied to each request whose `METHOD /path?query` matches a regular expression."""
        self._denials.write_text("\n".join(patterns))
        try:
            yield
        finally:
            self._denials.write_text("")

    def refusing_writes(self):
        return self.denying("PUT|POST|DELETE")
