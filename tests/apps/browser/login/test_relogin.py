"""Detecting a lapsed session, and logging in again."""

import time

import pytest

from apps.browser.execution.attempt import AttemptHooks
from apps.browser.login import checks as login_signs
from apps.browser.login import login_flow
from apps.jobspec.login import Login
from tests.apps.browser.support import cause, click, evaluate, output, pdf, picture, result
from tests.support.servers.shop import FORM, PASSWORD, Shop, to
from tests.support.servers.sites import Reply

REQUIRED = ("application", "login_required")
HEADING = [{"do": "extract", "selector": "h1", "as": "heading"}]


@pytest.fixture
def shop(site):
    return Shop(site)


@pytest.fixture
def as_buyer(job, shop):
    async def as_buyer(path="/account", *, signs=None, login=None, session=None, password=PASSWORD, **fields):
        login = Login.model_validate(login or shop.login(**signs or {}))
        own = {"login": login, "session": session or {}, "secrets": {"password": password}}
        return await job(url=path and shop.site.url(path), **own, **fields)

    return as_buyer


def signs_of(shop, kind):
    return {
        "form": {"logged_out": "#password"},
        "address": {"logged_out": {"url": "/login"}},
        "link": {"logged_in": "#out"},
        "check": {"logged_in": "#out", "check_url": shop.site.url("/account")},
    }[kind]


@pytest.mark.parametrize("kind", ["form", "address", "link", "check"])
async def test_a_lapsed_session_logs_in_once_and_the_next_job_does_not(as_buyer, shop, kind):
    first = await as_buyer(signs=signs_of(shop, kind), output="pdf", wait_for="h1")
    assert "Your account" in pdf(first).pages[0].extract_text()
    assert (first.logged_in, first.acted, shop.tries) == (True, False, 1)

    second = await as_buyer(signs=signs_of(shop, kind), session=first.session, steps=HEADING)
    assert result(second) == {"heading": "Your account"}
    assert (second.logged_in, shop.tries) == (False, 1)


async def test_a_login_is_checked_in_the_screen_s_style_after_a_pdf(as_buyer, shop):
    page = "<style>@media print { a { display: none } }</style><a id=out href=/logout>Log out</a><h1>Invoice</h1>"
    shop.site.add("/invoice", shop.private(page))
    outcome = await as_buyer("/invoice", signs=signs_of(shop, "link"), output="pdf")
    assert pdf(outcome).pages[0].extract_text() == "Invoice"


@pytest.mark.parametrize("kind", ["form", "address", "link", "check"])
async def test_a_wrong_password_is_sent_once_and_captures_nothing(as_buyer, shop, kind, monkeypatch):
    monkeypatch.setattr(login_flow, "REJECTION_S", 1)
    monkeypatch.setattr(login_signs, "SIGN_WAIT_S", 1)
    outcome = await as_buyer(signs=signs_of(shop, kind), password="not-the-password", output="pdf")
    assert cause(outcome) == REQUIRED
    assert (outcome.login_failed, shop.tries) == (True, 1)


async def test_a_session_in_doubt_logs_in_before_its_page_unless_the_site_still_knows_it(as_buyer, shop):
    first = await as_buyer(is_session_in_doubt=True, output="content")
    assert shop.site.visits[0].path == "/login"

    signs = {"logged_in": "#out", "logged_out": "#password"}
    second = await as_buyer(session=first.session, is_session_in_doubt=True, signs=signs, output="content")
    assert b"Your account" in output(second)
    assert shop.tries == 1


async def test_an_application_that_finds_out_after_it_has_loaded_is_logged_in(as_buyer, shop):
    late = "<p>Loading<script>setTimeout(() => location = '/login', 600)</script>"
    shop.site.add("/app", shop.private("<h1>Orders</h1>", late))
    assert result(await as_buyer("/app", steps=HEADING)) == {"heading": "Orders"}


async def test_a_page_that_answers_401_is_lapsed_and_one_that_is_forbidden_stays_so(as_buyer, shop):
    shop.site.add("/api", shop.private("<h1>Data</h1>", Reply("No", 401)))
    assert result(await as_buyer("/api", steps=HEADING)) == {"heading": "Data"}

    shop.site.add("/admin", Reply("No", 403))
    outcome = await as_buyer("/admin", output="pdf")
    assert cause(outcome) == ("application", "http_error")
    assert (outcome.login_failed, shop.tries) == (False, 2)


@pytest.mark.parametrize("kind", ["form", "check"])
async def test_a_session_that_lapses_after_the_job_has_acted_fails_it_and_repeats_nothing(as_buyer, shop, kind):
    shop.site.add("/cart", shop.private("<form method=post action=/order><button>Buy</button></form>"))
    outcome = await as_buyer("/cart", signs=signs_of(shop, kind), steps=[click("button")], output="pdf")
    assert cause(outcome) == REQUIRED
    assert (outcome.login_failed, shop.orders, shop.tries) == (False, 1, 1)


async def test_a_journey_may_end_by_signing_out(as_buyer, shop):
    shop.site.add("/out", lambda visit: shop.sessions.clear() or Reply(status=303, headers={"Location": "/login"}))
    assert result(await as_buyer(steps=[*HEADING, click("#out")])) == {"heading": "Your account"}


async def test_a_login_page_that_is_down_is_not_held_against_the_account(as_buyer, shop):
    shop.site.add("/login", Reply("Down", 503))
    outcome = await as_buyer(is_session_in_doubt=True, output="pdf")
    assert cause(outcome) == ("application", "http_error")
    assert not outcome.login_failed
    assert outcome.failure.message.startswith("The login failed.")


async def test_a_login_that_the_site_never_answers_counts_as_a_try(as_buyer, shop):
    shop.site.add("/session", lambda visit: shop.site.closing.wait() and None)
    login = shop.login()
    login["steps"][-1]["timeout_s"] = 2
    outcome = await as_buyer(login=login, output="pdf")
    assert cause(outcome) == REQUIRED
    assert outcome.login_failed
    assert outcome.failure.step is None


@pytest.mark.parametrize(
    ("page", "code"), [(Reply("No", 403), "http_error"), ("<input id=password type=password>", "login_required")]
)
async def test_no_page_that_a_submitter_chooses_locks_a_live_account(as_buyer, shop, page, code, monkeypatch):
    monkeypatch.setattr(login_signs, "SIGN_WAIT_S", 1)
    shop.site.add("/odd", page)
    outcome = await as_buyer("/odd", session=shop.session(is_live=True), output="pdf")
    assert (outcome.failure.code, outcome.login_failed, shop.tries) == (code, False, 0)


async def test_a_click_whose_answer_is_401_is_not_repeated(as_buyer, shop):
    shop.site.add("/cart", shop.private("<form method=post action=/order><button>Buy</button></form>"))
    shop.site.add("/login", Reply("Sign in", 401))
    outcome = await as_buyer("/cart", session=shop.session(is_live=True), steps=[click("button")], output="pdf")
    assert (cause(outcome), shop.orders, outcome.acted) == (REQUIRED, 1, True)


async def test_a_download_is_never_the_login_page(as_buyer, shop):
    report = shop.site.add("/report.csv", shop.private(Reply("a,b", content_type="text/csv")))
    outcome = await as_buyer(None, session=shop.session(is_live=False), steps=[{"do": "download", "url": report}])
    assert (outcome.failure, [capture.data for capture in outcome.captures]) == (None, [b"a,b"])


@pytest.mark.parametrize("is_session_in_doubt", [False, True])
async def test_a_login_whose_first_page_asks_for_no_password(as_buyer, shop, is_session_in_doubt):
    shop.site.add("/login", "<form action=/second><input id=user><button>Next</button></form>")
    shop.site.add("/second", FORM)
    login = shop.login()
    login["steps"].insert(1, click("button"))
    lapsed = {"session": shop.session(is_live=False), "is_session_in_doubt": is_session_in_doubt}
    assert b"Your account" in output(await as_buyer(login=login, output="content", **lapsed))


async def test_a_refusal_without_a_form_is_found_out_by_the_jobs_page(as_buyer, shop):
    shop.site.add("/session", "<p>Wrong password")
    outcome = await as_buyer(output="pdf")
    assert (cause(outcome), outcome.login_failed, outcome.logged_in) == (REQUIRED, True, False)

    shop.site.add("/api", Reply("No", 401))
    outcome = await as_buyer("/api", output="pdf")
    assert (cause(outcome), outcome.logged_in) == (REQUIRED, False)


APPLICATION = """<div id=app><input id=user><input id=password type=password><button onclick="go()">In</button></div>
<script>async function go() {
  const body = new URLSearchParams({password: password.value});
  console.log("signing in");
  app.innerHTML = "One moment";
  await fetch("/slowly", {method: "POST", body});
}</script>"""


async def test_the_submitters_options_neither_break_a_login_nor_look_into_it(as_buyer, shop):
    def slowly(visit):
        time.sleep(1.5)
        return shop.log_in(visit) if "urlencoded" in visit.headers["Content-Type"] else Reply("No", 415)

    shop.site.add("/login", APPLICATION)
    shop.site.add("/slowly", slowly)
    options = {"block": ["fetch"], "headers": {"Content-Type": "text/plain"}, "diagnostics": ["console"]}
    outcome = await as_buyer(output="content", **options)
    assert b"Your account" in output(outcome)
    assert not [capture for capture in outcome.captures if b"signing in" in capture.data]


def recorded(shop):
    window = {"width": 700, "height": 500, "deviceScaleFactor": 2, "isMobile": False, "hasTouch": False}
    steps = [
        {"type": "setViewport", "isLandscape": False, **window},
        {"type": "navigate", "url": shop.site.url("/login")},
        {"type": "change", "selectors": [["#password"]], "value": PASSWORD},
        {"type": "click", "selectors": [["button"]], "offsetX": 3, "offsetY": 3},
    ]
    return {"logged_out": "#password", "recording": {"title": "Sign in", "steps": steps}}


async def test_a_recorded_login_leaves_the_job_its_own_window(as_buyer, shop):
    outcome = await as_buyer(
        login=recorded(shop), steps=[evaluate("[innerWidth, devicePixelRatio]")], output="screenshot"
    )
    assert (result(outcome), picture(outcome).size) == ({"value": [1280, 1]}, (1280, 720))

    shop.site.add("/login", Reply("Down", 503))
    assert not (await as_buyer(login=recorded(shop), is_session_in_doubt=True, output="pdf")).login_failed


async def test_a_try_is_put_on_record_before_it_is_sent_and_one_without_an_answer_decides_nothing(as_buyer, shop):
    shop.site.add("/session", lambda visit: None)
    seen = []

    async def before_login():
        seen.append(len(shop.site.visits_to("/session")))

    outcome = await as_buyer(output="pdf", hooks=AttemptHooks(before_login))
    assert (outcome.failure.kind, outcome.login_failed, outcome.logged_in, seen) == ("network", False, False, [0])


async def test_a_function_begins_on_a_blank_page_and_fails_if_the_session_lapses_under_it(as_buyer, shop):
    signs = {"logged_out": "#password", "check_url": shop.site.url("/account")}
    shop.site.add("/report", lambda visit: shop.sessions.clear() or to("/login"))
    outcome = await as_buyer(None, signs=signs, function="tests.support.functions:address", params={})
    assert result(outcome) == {"value": "about:blank"}

    params = {"urls": [shop.site.url("/report")], "at_once": 1}
    assert cause(await as_buyer(None, signs=signs, function="tests.support.functions:crawl", params=params)) == REQUIRED
