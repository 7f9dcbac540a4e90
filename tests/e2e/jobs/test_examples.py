"""The examples, run as their README says, on one system."""

import re
import shlex
import shutil
import subprocess
import sys

import pypdf
import pytest
from PIL import Image

from tests.support.system import CHECKOUT, PATIENCE_S, System, free_port
from tests.support.waiting import until

pytestmark = pytest.mark.acceptance

README = (CHECKOUT / "examples/README.md").read_text()


@pytest.fixture(scope="module")
def system():
    with System() as running:
        port = str(free_port())
        examples = shutil.copytree(CHECKOUT / "examples", running.root / "examples")
        for file in filter(lambda path: path.is_file(), examples.iterdir()):
            file.write_text(file.read_text().replace("8901", port))
        with subprocess.Popen([sys.executable, examples / "shop.py"], stdout=subprocess.PIPE) as shop:
            try:
                assert port in shop.stdout.readline().decode()
                running.cli("apply", "examples/shop.yaml")
                running.start_worker("eu-1", "--region", "eu")
                for account in ("north", "south", "west"):
                    set_password(running, account, f"{account}-demo-password")
                yield running
            finally:
                shop.terminate()


def set_password(system, account, value):
    system.api.put(f"identities/{account}/secrets/password", json={"value": value}).raise_for_status()


def run(system, example, status=0):
    program, *arguments = shlex.split(re.search(rf"\]\({example}\) \| `(.+?)`", README)[1])
    token = system.api.headers["Authorization"].removeprefix("Bearer ")
    done = subprocess.run(
        [sys.executable, *(["-m", "controlplane"] if program == "loadline" else []), *arguments],
        env=system.env | {"LOADLINE_URL": system.url, "LOADLINE_TOKEN": token, "PYTHONPATH": str(CHECKOUT)},
        cwd=system.root,
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert done.returncode == status, done.stderr
    return done


def words_of(path):
    (page,) = pypdf.PdfReader(path).pages
    return " ".join(page.extract_text().split())


def test_an_invoice_becomes_a_pdf(system):
    run(system, "invoice.py")
    words = words_of(system.root / "invoice.pdf")
    for part in ("Invoice 1042", "Port & Starboard", "Shackle <8 mm>", "196.00 €", "Page 1 of 1"):
        assert part in words


def test_each_account_gets_its_own_report_and_one_with_a_wrong_password_gets_none(system):
    set_password(system, "south", "a-password-that-was-changed")
    done = run(system, "reports.py", status=1)
    assert sorted(done.stdout.splitlines()) == ["north 12,400 report-north.pdf", "west 20,075 report-west.pdf"]
    assert words_of(system.root / "report-north.pdf") == "Sales of north 12,400"
    assert words_of(system.root / "report-west.pdf") == "Sales of west 20,075"
    assert done.stderr.startswith("south http_error") and not (system.root / "report-south.pdf").exists()


def test_a_page_is_checked_from_each_regions_own_host(system):
    until(lambda: system.api.get(f"{system.url}/readyz?host=eu-1").is_success, PATIENCE_S)
    seen = re.findall(r"(\w+): loaded in \d+ ms on (\S+), (\S+)", run(system, "regions.py").stdout)
    assert sorted(seen) == [("eu", "eu-1", "home-eu.png"), ("local", "local", "home-local.png")]
    assert {Image.open(system.root / picture).size for *_, picture in seen} == {(1280, 720)}


def test_a_recorded_checkout_orders_with_the_accounts_secret(system):
    run(system, "checkout.json")
    assert words_of(system.root / "receipt.pdf") == "Thank you Order 1 for north, by courier"
