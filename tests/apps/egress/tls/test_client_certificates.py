"""Sites that demand a client certificate, in a real Chromium."""

import ssl
import subprocess
from contextlib import contextmanager

import certifi
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.apps.browser.support import output, redirect, result
from tests.apps.egress.tls.support import (
    HTML,
    fetch_with_node,
    in_both_builds,
    permanent_failure,
    run_script,
    trusted_by_browser,
)
from tests.support.machine.packages import debian_program
from tests.support.servers.tls import EXPIRED, HttpsSite, make_ca
from tests.support.system import free_port
from tests.support.waiting import until

SETTING = "`loadline identity certificate`"
each_version = pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=["1.2", "1.3"])


@contextmanager
def nginx(folder, certificate, client_ca):
    """Yield the port of an HTTP/2 server that responds with the protocol and the client's name."""
    (folder / "site.pem").write_text(certificate.chain_pem + certificate.key_pem)
    (folder / "ca.pem").write_text(client_ca.pem)
    port = free_port()
    temporary = "".join(f"{name}_temp_path .;" for name in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    server = f"""listen 127.0.0.1:{port} ssl http2; default_type text/html;
        ssl_certificate site.pem; ssl_certificate_key site.pem; ssl_client_certificate ca.pem;
        add_header Access-Control-Allow-Origin * always;
        location / {{ return 200 "$server_protocol [$ssl_client_s_dn]"; }}"""
    (folder / "nginx.conf").write_text(f"""daemon off; master_process off; pid nginx.pid; events {{}}
        http {{ access_log off; {temporary}
          server {{ ssl_verify_client on; {server} }}
          server {{ server_name other.localhost; ssl_verify_client optional; {server} }} }}""")
    with subprocess.Popen(
        [debian_program("nginx", "nginx"), "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
    ) as process:
        try:
            until((folder / "nginx.pid").exists)  # written once it listens
            yield port
        finally:
            process.kill()


@each_version
@in_both_builds
async def test_a_site_gets_the_certificate_or_the_failure_says_what_is_wrong_with_it(job, ca, version):
    with HttpsSite(ca.issue_server(), ca) as secure:
        secure.context.maximum_version = version
        url = secure.add("/", "inside")

        async def run_with(certificate):
            return await job(url, client_certificates=(certificate.offered_to(secure.origin),), **HTML)

        assert SETTING in permanent_failure(await job(url, **HTML), "client_certificate_required")
        for certificate, problem in [
            (make_ca("Stranger").issue_client(), "the site rejected it"),
            (ca.issue_client(days=EXPIRED), "it expired on 20"),
            (ca.issue_client(key=rsa.generate_private_key(65537, 1024)), "KEY_TOO_SMALL"),
        ]:
            message = permanent_failure(await run_with(certificate), "bad_client_certificate")
            assert "“CN=robot”" in message and problem in message and SETTING in message
        assert not secure.clients
        assert b"inside" in output(await run_with(ca.issue_ca().issue_client()))
        assert set(secure.clients) == {"robot"}


@each_version
@in_both_builds
async def test_a_public_site_that_demands_a_certificate_fails_a_job_without_one(job, ca, chromium, version):
    with HttpsSite(trusted_by_browser(chromium), ca) as public:
        public.context.maximum_version = version
        outcome = await job(public.url(), trusted_cas="", **HTML)
        assert SETTING in permanent_failure(outcome, "client_certificate_required")


async def test_a_site_that_is_offered_a_certificate_may_have_a_public_one(job, ca, tmp_path, monkeypatch):
    public_ca = make_ca("Public CA")
    with HttpsSite(public_ca.issue_server(), ca) as secure:
        url = secure.add("/", "inside")
        outcome = await job(url, client_certificates=(ca.issue_client().offered_to(secure.origin),), **HTML)
        assert "“CN=Public CA”" in permanent_failure(outcome, "bad_certificate") and not secure.clients

        (bundle := tmp_path / "public.pem").write_text(public_ca.pem)
        monkeypatch.setattr(certifi, "where", lambda: str(bundle))
        offered = (ca.issue_client().offered_to(secure.origin),)
        function = f"{fetch_with_node.__module__}:fetch_with_node"
        outcome = await job(function=function, params={"url": url}, trusted_cas="", client_certificates=offered)
        assert result(outcome) == {"value": "inside"}


async def test_the_certificate_does_not_follow_a_redirect_to_another_port(job, ca):
    with HttpsSite(ca.issue_server(), ca) as named, HttpsSite(ca.issue_server(), ca) as other:
        other.context.verify_mode = ssl.CERT_OPTIONAL
        url = named.add("/", redirect(other.add("/", "elsewhere")))
        outcome = await job(url, client_certificates=(ca.issue_client().offered_to(named.origin),), **HTML)
        assert b"elsewhere" in output(outcome)
        assert (set(named.clients), set(other.clients)) == ({"robot"}, {None})


@in_both_builds
async def test_nginx_speaks_http2_and_another_of_its_hosts_gets_no_certificate(job, ca, tmp_path):
    with nginx(tmp_path, ca.issue_server("wiki.localhost", "other.localhost"), ca) as port:
        url = f"https://wiki.localhost:{port}"
        script = f"async () => [document.body.innerText, await (await fetch('//other.localhost:{port}')).text()]"
        texts = await run_script(job, url, script, client_certificates=(ca.issue_client().offered_to(url),))
        assert texts == ["HTTP/2.0 [CN=robot]", "HTTP/2.0 []"]

        message = permanent_failure(await job(url, **HTML), "http_error")
        assert "requires a client certificate" in message and SETTING in message
        outcome = await job(url, client_certificates=(make_ca("Stranger").issue_client().offered_to(url),), **HTML)
        assert "rejected the client certificate" in permanent_failure(outcome, "http_error")
