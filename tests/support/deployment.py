"""Read deploy/ and the commands in docs/deployment.md, and run nginx with the shipped configuration."""

import contextlib
import re
import shlex
import ssl
import subprocess

import httpx

from tests.support.servers.nginx import run_nginx
from tests.support.system import CHECKOUT, PATIENCE_S, free_port

DEPLOY = CHECKOUT / "deploy"


def replaced(text, ours):
    """Apply the replacements. Each must match, so that a test cannot drift from the file that it follows."""
    for theirs, own in ours.items():
        assert theirs in text, theirs
        text = text.replace(theirs, str(own))
    return text


def documented_commands(beginning):
    """Return the one code block of docs/deployment.md that starts with this text."""
    blocks = re.findall(r"^```\w+\n(.*?)^```", (CHECKOUT / "docs/deployment.md").read_text(), re.DOTALL | re.MULTILINE)
    (block,) = (code for code in blocks if code.startswith(beginning))
    return block


def settings(ours):
    lines = replaced((DEPLOY / "environment").read_text(), ours).splitlines()
    return dict(line.split("=", 1) for line in lines if not line.startswith("#"))


def unit(part, ours):
    """Return the arguments and the environment that the systemd unit gives `loadline`."""
    text = replaced((DEPLOY / f"systemd/loadline-{part}.service").read_text(), ours)
    env = dict(pair.split("=") for pair in re.search(r"^Environment=(.*)", text, re.MULTILINE)[1].split())
    line = re.sub(r"\$\{?(\w+)}?", lambda name: env[name[1]], re.search(r"^ExecStart=(.*)", text, re.MULTILINE)[1])
    return shlex.split(line)[1:], env


class Nginx:
    """In front of `web_port`, as https://localhost with a certificate of its own."""

    def __init__(self):
        self.port, self.plain_port, self.web_port = free_port(), free_port(), free_port()
        self.url = f"https://localhost:{self.port}"

    def __enter__(self):
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(run_nginx(self.port, self._configure))
        return self

    def __exit__(self, *_):
        self._stack.close()

    def client(self, token=None, address="127.0.0.1"):
        return httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {token}"} if token else {},
            transport=httpx.HTTPTransport(verify=self._trust, local_address=address),
            timeout=PATIENCE_S,
            trust_env=False,
        )

    def _configure(self, folder):
        certificate = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out fullchain.pem -subj /CN=localhost"
        subprocess.run(
            [*certificate.split(), "-addext", "subjectAltName=DNS:localhost"],
            cwd=folder,
            check=True,
            capture_output=True,
        )
        self._trust = ssl.create_default_context(cafile=folder / "fullchain.pem")
        ours = {
            "listen 80": f"listen 127.0.0.1:{self.plain_port}",
            "listen 443": f"listen 127.0.0.1:{self.port}",
            "loadline.example": "localhost",
            "/etc/loadline/tls": folder,
            "127.0.0.1:8000": f"127.0.0.1:{self.web_port}",
        }
        return replaced("".join(file.read_text() for file in DEPLOY.glob("nginx/*.conf")), ours)
