"""LOADLINE_PUBLIC_URL, trusted proxies, and requests that come through a proxy."""

import os
import secrets
import subprocess

import pytest
from django.core.exceptions import ImproperlyConfigured

from controlplane.config import public_url
from controlplane.web.proxy_headers import PublicUrlMiddleware
from tests.support.system import LOADLINE

PUBLIC = "https://loadline.example:8443"
PROXY, STRANGER = "10.2.0.7", "10.3.0.7"


@pytest.mark.parametrize(
    ("text", "origin"),
    [
        ("", ""),
        (" HTTPS://Loadline.Example/ ", "https://loadline.example"),
        ("https://loadline.example:443", "https://loadline.example"),
        ("http://loadline.example:443", "http://loadline.example:443"),
        ("https://[::1]:8443", "https://[::1]:8443"),
    ],
)
def test_the_public_url_is_read_as_a_browser_writes_an_origin(text, origin):
    assert public_url.parse(text) == origin


@pytest.mark.parametrize(
    "text",
    ["a.example", "ftp://a.example", "https://", "https://a.example/loadline", "https://a.example?x", "https://*",
     "https://me:secret@a.example", "https://a.example:0", "https://a.example:70000", "https://bücher.example"],
)  # fmt: skip
def test_a_url_that_cannot_be_an_origin_is_refused_unquoted(text):
    with pytest.raises(ImproperlyConfigured, match="LOADLINE_PUBLIC_URL") as refusal:
        public_url.parse(text)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("text", ["*", "nginx", "10.0.0.1,10.0.0.256", "0.0.0.0/0", "::/0"])
def test_proxies_must_be_named_by_address(text):
    with pytest.raises(ImproperlyConfigured, match="LOADLINE_TRUSTED_PROXIES"):
        public_url.parse_trusted_proxies(text)


async def seen(peer, host, kind="http", url=PUBLIC, **forwarded):
    async def application(scope, *_):
        found.extend([scope["scheme"], dict(scope["headers"])[b"host"].decode(), scope["client"][0]])

    found = []
    headers = [
        (b"host", host.encode()),
        *((f"x-forwarded-{k}".lower().encode(), v.encode()) for k, v in forwarded.items()),
    ]
    scope = {"type": kind, "scheme": "ws" if kind == "websocket" else "http", "client": (peer, 1), "headers": headers}
    await PublicUrlMiddleware(application, url, public_url.parse_trusted_proxies("10.2.0.1/16, ::1"))(scope, None, None)
    return found


async def test_only_a_trusted_proxy_names_the_client_and_only_by_what_it_added_itself(caplog):
    public = ["https", "loadline.example:8443"]
    assert await seen(PROXY, "loadline.example", For="192.0.2.1, 192.0.2.2") == [*public, "192.0.2.2"]
    assert not caplog.text
    assert await seen(STRANGER, "loadline.example", For="192.0.2.2", Proto="http") == [*public, STRANGER]
    assert f"{STRANGER} forwards requests, and is not in LOADLINE_TRUSTED_PROXIES" in caplog.text


async def test_only_the_public_name_gets_the_public_scheme():
    assert await seen(PROXY, "Loadline.example", "websocket") == ["wss", "loadline.example:8443", PROXY]
    assert await seen(PROXY, "loadline.example", Proto="http") == ["http", "loadline.example:8443", PROXY]
    assert await seen(STRANGER, "10.1.0.1:8000", Proto="https") == ["http", "10.1.0.1:8000", STRANGER]
    assert await seen(STRANGER, "", url="") == ["http", "", STRANGER]


def test_the_public_url_alone_satisfies_the_checks_for_deployment():
    env = os.environ | {"LOADLINE_PUBLIC_URL": PUBLIC, "LOADLINE_SECRET_KEY": secrets.token_hex(32)}
    done = subprocess.run([*LOADLINE, "check", "--deploy"], env=env, capture_output=True, text=True)
    assert done.stdout + done.stderr == "System check identified no issues (0 silenced).\n"
