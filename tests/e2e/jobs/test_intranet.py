"""A nightly job at a Django site behind nginx, with a private CA, a client certificate and two-factor login."""

import base64
import json

import pypdfium2
import pytest

from tests.support.servers import tls
from tests.support.servers.nginx import run_nginx
from tests.support.servers.two_factor_site import PASSWORD, SEED, USERNAME
from tests.support.servers.two_factor_site.process import run_site
from tests.support.system import PATIENCE_S, System, free_port
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance

ORDERS = "Zürich,1200\nMálaga,340\n"
ROOT_CA = tls.make_ca()
ISSUING_CA = ROOT_CA.issue_ca()


@pytest.fixture
def origin():
    """Run the site and nginx, and yield the origin that nginx serves."""
    port, certificate = free_port(), ISSUING_CA.issue_server("localhost")

    def configure(folder):
        (folder / "server.pem").write_text(certificate.chain_pem + certificate.key_pem)
        (folder / "ca.pem").write_text(ROOT_CA.pem)
        return f"""server {{
            listen 127.0.0.1:{port} ssl http2;
            ssl_protocols TLSv1.2 TLSv1.3;
            ssl_certificate server.pem; ssl_certificate_key server.pem;
            ssl_client_certificate ca.pem; ssl_verify_client on; ssl_verify_depth 2;
            location / {{
                proxy_pass http://127.0.0.1:{site.port};
                proxy_set_header Host $http_host;
                proxy_set_header X-Forwarded-Proto https;
                proxy_set_header Client-Subject $ssl_client_s_dn;
            }}
        }}"""

    with run_site(period_s=30) as site, run_nginx(port, configure):
        yield f"https://localhost:{port}"


def build_policy(origin):
    login = [
        {"do": "fill", "selector": "#id_username", "value": USERNAME},
        {"do": "fill", "selector": "#id_password", "secret": "password"},
        {"do": "click", "selector": "button"},
        {"do": "fill", "selector": "#id_otp_token", "totp": "otp"},
        {"do": "click", "selector": "button"},
    ]
    job = {
        "url": origin,
        "identity": "robot",
        "assets": {"orders.csv": base64.b64encode(ORDERS.encode()).decode()},
        "steps": [
            {"do": "upload", "selector": "[name=orders]", "files": ["orders.csv"]},
            {"do": "click", "selector": "button"},
        ],
        "output": {"type": "pdf", "tagged": True, "outline": True},
    }
    private = [origin.removeprefix("https://")]
    return {
        "routes": [
            {"name": "default", "allow_private": private},
            {"name": "corp", "allow_private": private, "trusted_cas": ROOT_CA.pem},
        ],
        "classes": [
            {
                "name": "reports",
                "routes": ["corp"],
                "login": {
                    "url": f"{origin}/login/",
                    "logged_in": "#account",
                    "logged_out": "#id_password",
                    "steps": login,
                },
            }
        ],
        "identities": [{"name": "robot", "class": "reports"}],
        "recurring_jobs": [{"name": "nightly", "class": "reports", "cron": "0 2 * * *", "job": job}],
    }


def run_a_night(system):
    """Make the recurring job due, and return the job that it submits once that has ended."""

    def list_ids():
        return {job["id"] for job in system.api.get("jobs?recurring_job=nightly").json()["results"]}

    earlier = list_ids()
    system.sql("UPDATE jobs_recurringjob SET next_at = now() - interval '2 days'")
    (job_id,) = until(lambda: list_ids() - earlier, PATIENCE_S)
    return system.api.get(f"jobs/{job_id}", headers={"Prefer": "wait=110"}).json()


def assert_is_the_report(system, job):
    assert (job["state"], job["error"], job["warnings"]) == ("succeeded", None, [])
    (artifact,) = job["artifacts"]
    document = pypdfium2.PdfDocument(system.api.get(artifact["url"]).content)
    metadata = document.get_metadata_dict()
    assert (metadata["Title"], metadata["Author"]) == ("Orders report", "Finance department")
    assert document.is_tagged()
    outline = [(item.level, item.get_title()) for item in document.get_toc()]
    assert outline == [(0, "Orders report"), (1, "Source"), (1, "Orders")]
    text = " ".join(document[0].get_textpage().get_text_range().split())
    assert "orders.csv, sent with the certificate CN=robot Orders Zürich 1200 Málaga 340" in text


def test_a_nightly_job_logs_in_uploads_a_file_and_returns_a_tagged_pdf(origin):
    with System() as system:
        system.cli("apply", "-", input=json.dumps(build_policy(origin)))
        (system.root / "robot.p12").write_bytes(ISSUING_CA.issue_client().pkcs12("open sesame"))
        system.cli("identity", "certificate", "robot", "robot.p12", "--origin", origin, input="open sesame\n")
        system.cli("identity", "secret", "robot", "password", input=f"{PASSWORD}\n")
        in_groups = " ".join(SEED[at : at + 4] for at in range(0, len(SEED), 4)).lower()
        system.cli("identity", "secret", "robot", "otp", input=f"{in_groups}\n")

        assert_is_the_report(system, run_a_night(system))

        # The site refuses a code that it has seen, so a second login so soon must wait for the next one.
        system.cli("identity", "forget", "robot")
        assert_is_the_report(system, run_a_night(system))
        assert len(system.api.get("events?kind=identity.logged_in").json()["results"]) == 2

        on_another_route = system.api.post("pdf", json={"url": origin}).json()
        assert on_another_route["code"] == "bad_certificate"
        assert "Example" in on_another_route["detail"]
        assert "trusted_cas" in on_another_route["detail"]
