"""Typing one-time codes, in steps, recordings, logins and functions."""

import json
import time
from unittest.mock import Mock

import pytest

from apps.browser import one_time_codes
from apps.browser.cdp import connection
from apps.browser.execution.attempt import AttemptHooks
from apps.core.auth import totp
from apps.egress.route_rules import RouteRules
from apps.jobspec.login import Login
from apps.jobspec.recording import TotpSecret
from apps.jobspec.recording_redaction import substitute_secrets
from controlplane import functions
from tests.apps.browser.support import cause, click, evaluate, output, result
from tests.support.factories.recordings import change, export, navigate, on, up
from tests.support.servers.two_factor_site import PASSWORD, SEED, USERNAME
from tests.support.servers.two_factor_site.process import run_site

CODE = totp.Seed(SEED).generate_code(90)
FILL = {"do": "fill", "selector": "input", "totp": "otp"}
READ = evaluate("[...document.querySelectorAll('input')].map(field => field.value).join('')")
BOXES = "".join(f"<input id=d{number} maxlength=1>" for number in range(6))
SHOWS_VALUES = """<script>
  oninput = () => document.title = [...document.querySelectorAll("input")].map(field => field.value).join("");
</script>"""
MOVES_FOCUS = "<script>oninput = ({target}) => target.value && target.nextElementSibling.focus()</script>"


class Claims:
    """Stands in for the worker's hook. It gives CODE, after each of `waits`."""

    def __init__(self, *waits):
        self.waits, self.count = list(waits), 0

    async def __call__(self, name, period_s, max_extension_s):
        self.count += not self.waits
        return totp.CodePeriod(90, 120, self.waits.pop() if self.waits else 0)


@pytest.fixture
def with_seed(job):
    async def with_seed(page, claims=None, seed=SEED, **fields):
        return await job(page, AttemptHooks(claim_code=claims or Claims()), secrets={"otp": seed}, **fields)

    return with_seed


@pytest.mark.parametrize(
    ("page", "selector"),
    [
        ("<input value=1>", "input"),
        (
            "<input disabled><script>setTimeout(() => document.querySelector('input').disabled = false, 300)</script>",
            "input",
        ),
        (BOXES, "input"),
        (BOXES + MOVES_FOCUS, "#d0"),
    ],
    ids=["one field", "disabled at first", "a field for each digit", "the first of those"],
)
async def test_fill_types_the_code(with_seed, page, selector):
    assert result(await with_seed(page, steps=[FILL | {"selector": selector}, READ])) == {"value": CODE}


async def test_no_code_is_spent_on_a_selector_that_matches_two_fields(with_seed):
    assert cause(await with_seed("<input><input>", claims := Claims(), steps=[FILL])) == ("application", "step_failed")
    assert claims.count == 0


async def test_the_wait_for_a_code_counts_towards_no_timeout(with_seed):
    outcome = await with_seed("<input>", Claims(13), steps=[FILL | {"timeout_s": 8}, READ], timeout_s=12)
    assert result(outcome) == {"value": CODE}


async def test_waits_beyond_the_allowance_count_and_the_timeout_says_so(with_seed, monkeypatch):
    monkeypatch.setattr(one_time_codes, "MAX_EXTENSION_S", 0.1)
    outcome = await with_seed("<input>", Claims(600), steps=[FILL | {"timeout_s": 5}])
    assert cause(outcome) == ("timeout", "step_timeout")
    assert "waiting for the next one-time code" in outcome.failure.message


async def test_a_secret_that_is_no_seed_fails_before_the_site_is_opened(with_seed, site):
    assert cause(await with_seed("<input>", seed="hunter2!", steps=[FILL])) == ("application", "invalid_totp_seed")
    assert not site.visits


async def test_a_login_that_would_type_a_seed_fails_before_the_site_is_opened(with_seed, site):
    steps = [{"do": "fill", "selector": "input", "secret": "otp"}]
    login = Login.model_validate({"url": site.url(), "logged_out": "input", "steps": steps})
    outcome = await with_seed("<input>", seed=f"otpauth://totp/x?secret={SEED}", login=login, session={})
    assert (cause(outcome), site.visits) == (("application", "invalid_totp_seed"), [])


async def test_the_seed_is_never_sent_to_the_browser(with_seed, monkeypatch):
    monkeypatch.setattr(connection, "encode_message", encode := Mock(wraps=connection.encode_message))
    assert output(await with_seed("<input>", steps=[FILL, {"do": "screenshot"}, {"do": "pdf"}], output="content"))
    assert CODE in str(encode.call_args_list)
    assert SEED not in str(encode.call_args_list).upper()


async def test_a_seed_is_hidden_where_a_site_shows_it_in_another_form(with_seed):
    in_groups = " ".join(SEED[at : at + 4] for at in range(0, len(SEED), 4)).lower()
    outcome = await with_seed(f"<p>{SEED}<p>{in_groups}", seed=f"otpauth://totp/x?secret={SEED}", output="content")
    assert output(outcome).count(b"<p>[secret]</p>") == 2


@pytest.mark.parametrize(
    ("page", "steps", "key"),
    [
        ("<input id=code>", [change("48", "#code"), up("8"), change("481516", "#code", "text/481516")], "#code"),
        (BOXES, [step for at in range(6) for step in (change(str(at), f"#d{at}"), up(str(at)))], "#d0"),
    ],
    ids=["one field", "a field for each digit"],
)
async def test_a_recording_types_one_code(with_seed, site, page, steps, key):
    recording = substitute_secrets(
        export(navigate(site.add("/", page + SHOWS_VALUES)), *steps), {key: TotpSecret(totp="otp")}
    )
    assert "481516" not in json.dumps(recording)
    outcome = await with_seed(None, claims := Claims(), recording=recording, output="content")
    assert f"<title>{CODE}</title>".encode() in output(outcome)
    assert claims.count == 1


async def get_code(page, params):
    return await functions.totp("otp")


async def test_a_function_gets_a_code(with_seed):
    assert result(await with_seed(None, function=f"{__name__}:get_code", params={})) == {"value": CODE}


async def test_a_form_login_and_a_recorded_one_pass_django_otp_one_after_the_other(job):
    used_until = 0

    async def claim_code(name, period_s, max_extension_s):
        nonlocal used_until
        if not (period := totp.find_next_period(period_s, time.time(), used_until)).wait_s:
            used_until = period.ends_at
        return period

    with run_site(period_s=6) as site:
        url, fields = f"http://127.0.0.1:{site.port}/", {"#id_username": "user", "#id_password": "password"}
        form = [{"do": "fill", "selector": field, "secret": name} for field, name in fields.items()]
        recorded = [change(f"typed {name}", field) for field, name in fields.items()]
        recorded += [on("click", "button"), change("481516", "#id_otp_token"), on("click", "button")]
        recording = export(navigate(f"{url}login/"), *recorded)
        for steps in (
            {
                "url": f"{url}login/",
                "steps": [*form, click("button"), FILL | {"selector": "#id_otp_token"}, click("button")],
            },
            {"recording": substitute_secrets(recording, fields | {"#id_otp_token": TotpSecret(totp="otp")})},
        ):
            outcome = await job(
                url=url,
                output="content",
                route=RouteRules(allow_private=(f"127.0.0.1:{site.port}",)),
                login=Login.model_validate({"logged_in": "#account", **steps}),
                session={},
                is_session_in_doubt=True,
                secrets={"user": USERNAME, "password": PASSWORD, "otp": site.seed_url},
                hooks=AttemptHooks(claim_code=claim_code),
            )
            assert b"<title>Upload</title>" in output(outcome)
            assert outcome.logged_in
