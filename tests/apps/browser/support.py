"""Helpers that build jobs and test pages, and read outcomes."""

import asyncio
import dataclasses
import io
import ssl
import time
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from PIL import Image
from pypdf import PdfReader

from apps.browser.execution.attempt import run_attempt
from apps.core.local_lease import LocalLease
from apps.egress.route_rules import RouteRules
from apps.jobspec.attempt import AttemptSpec, DeviceProfile
from apps.jobspec.work import Work
from tests.support.servers.sites import Reply, Site
from tests.support.waiting import until

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 128, 0), (0, 0, 255), (255, 255, 255)


def build_spec(site, timeout_s=90, **fields):
    """Build an AttemptSpec. Keywords that are not its fields go to its `work`."""
    spec_fields = {
        field.name: fields.pop(field.name) for field in dataclasses.fields(AttemptSpec) if field.name in fields
    }
    spec_fields.setdefault("route", RouteRules(allow_private=(site.address,)))
    return AttemptSpec(Work.model_validate(fields), timeout_s=timeout_s, **spec_fields)


def build_lease(seconds=600):
    return LocalLease(time.monotonic() + seconds)


async def run_spec(chromium, spec, lease=None, hooks=None):
    return await run_attempt(chromium, spec, lease or build_lease(), hooks=hooks)


async def open_page(chromium):
    """Open a blank page in a context that has no gate."""
    return await (await chromium.browser.new_context(DeviceProfile())).new_page()


async def start_driver(chromium, site):
    """Run a job that needs Playwright, and return the driver's process."""
    result(await run_spec(chromium, build_spec(site, steps=[evaluate("1")])))
    return chromium.driver.process.find()


async def eventually(condition):
    return await asyncio.to_thread(until, condition)


def evaluate(script, name="value", **more):
    return {"do": "evaluate", "script": script, "as": name, **more}


def click(selector, **more):
    return {"do": "click", "selector": selector, **more}


def result(outcome):
    assert outcome.failure is None, outcome.failure
    return outcome.result


def output(outcome):
    assert outcome.failure is None, outcome.failure
    (capture,) = (capture for capture in outcome.captures if capture.is_output)
    return capture.data


def picture(outcome, mode="RGB"):
    return Image.open(io.BytesIO(output(outcome))).convert(mode)


def pdf(outcome):
    return PdfReader(io.BytesIO(output(outcome)))


def cause(outcome):
    assert outcome.failure is not None
    assert not any(capture.is_output for capture in outcome.captures)
    return outcome.failure.kind, outcome.failure.code


def warned(outcome, code):
    return [warning.message for warning in outcome.warnings if warning.code == code]


def png(colour):
    Image.new("RGB", (8, 8), colour).save(data := io.BytesIO(), "png")
    return data.getvalue()


def image_reply(colour):
    return Reply(png(colour), content_type="image/png")


def redirect(to):
    return Reply(status=302, headers={"Location": to})


def never(visit):
    visit.handler.server.closing.wait()


def coloured(colour, more=""):
    return f"<!doctype html><body style='margin:0;background:rgb{colour}'>{more}"


def self_signed_site(tmp_path):
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=self-signed")
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now, now + timedelta(days=1))
    pem = serialization.Encoding.PEM
    (tmp_path / "site.pem").write_bytes(
        builder.sign(key, hashes.SHA256()).public_bytes(pem)
        + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "site.pem")
    secure = Site()
    secure.socket = tls.wrap_socket(secure.socket, server_side=True)
    return secure


def script_reply(source):
    return Reply(source, content_type="text/javascript")


def hoarder(each_100_mb, rounds=30):
    """Return a page that allocates up to 3 GB, and sets `done` if it is still alive a while later."""
    return f"""<body><script>done = false; kept = []; block = new Uint8Array(1e8).fill(1);
    (async () => {{
      for (let n = 0; n < {rounds}; n++) {{ {each_100_mb}; await new Promise(go => setTimeout(go)); }}
      setTimeout(() => done = true, 20000);
    }})()</script>"""


BUFFERS = "kept.push(block.slice())"
BLOBS = "kept.push(new Blob([block])); await kept[n].slice(0, 1).text().catch(() => {})"
