"""A replay acts on the element that was recorded, or fails."""

import pytest

from apps.egress.route_rules import RouteRules
from tests.apps.browser.diagnostics.test_collector import entries
from tests.apps.browser.recorder.test_replay import LOG, NAVIGATES, equal, holds
from tests.apps.browser.support import cause, output, result, warned
from tests.support.factories.recordings import change, down, export, navigate, on

FAILED = ("application", "step_failed")


@pytest.fixture
def far(site):
    return f"http://localhost:{site.server_port}"


@pytest.fixture
def replay(job, site):
    route = RouteRules(allow_private=(site.address, f"localhost:{site.server_port}"))

    def replay(page, *steps, **fields):
        return job(recording=export(navigate(site.add("/", page)), *steps), route=route, timeout_s=40, **fields)

    return replay


async def test_a_frames_position_leaves_out_other_sites(replay, site, far):
    site.add("/field", "<input>")
    page = f"""<iframe src={far}/field></iframe><iframe src=/field></iframe><iframe src=/field></iframe>"""
    held = equal("[1, 2].map(at => frames[at].document.querySelector('input').value.length)", [11, 0])
    result(await replay(page, on("change", "input", secret="pw", frame=[0]), held, secrets={"pw": "Tr0ub4dor-x"}))


async def test_a_secret_does_not_follow_a_frame_to_another_site(replay, site, far):
    site.add("/field", "<input>")
    target = site.add("/own", f"<a href={far}/field>Away</a>")
    steps = [on("click", "a", target=target, **NAVIGATES), on("change", "input", secret="pw", target=target)]
    outcome = await replay("<iframe src=/own></iframe>", *steps, secrets={"pw": "Tr0ub4dor-x"})
    assert (cause(outcome), "another site" in outcome.failure.message) == (FAILED, True)


async def test_frames_are_told_apart_by_their_query_or_the_selectors_or_the_step_fails(replay, site):
    field = "<input oninput='parent.seen.push(id + value)'><script>document.querySelector('input').id = name</script>"
    url = site.add("/f", field)
    queries = {"a": "f=number&t=new", "b": "f=cvc&t=new", "c": "twin", "d": "twin"}
    page = LOG + "".join(f"<iframe name={name} src='/f?{query}'></iframe>" for name, query in queries.items())
    outcome = await replay(
        page,
        change("1", "input", target=f"{url}?f=cvc&t=old"),
        change("2", "input", target=f"{url}?f=number&t=old"),
        change("3", "input", "#d", target=f"{url}?twin"),
        down("Tab", target=f"{url}?twin"),
        change("4", "#c", "input", target=f"{url}?twin"),
        equal("seen", ["b1", "a2", "d3", "c4"]),
        change("5", "input", target=f"{url}?twin"),
    )
    assert (cause(outcome), outcome.failure.step) == (FAILED, 8)
    assert "2 windows or frames" in outcome.failure.message


async def test_a_text_arrives_whole_and_only_in_its_field(replay, site):
    site.add("/sent", "Sent")
    page = """<span id=box><input id=a></span><input id=b><input id=other>
    <input id=c oninput="value = value.replace(/(\\d{4})(?=\\d)/g, '$1 ')">
    <input id=code oninput="if (value.length === 3) location = '/sent?' + value"><script>
    box.addEventListener("input", () => box.innerHTML = `<input id=a value=${a.value}>`, {once: true});
    b.addEventListener("input", () => other.focus(), {once: true})</script>"""
    steps = [change("1500", "#a"), change("word", "#b"), change("42424242", "#c")]
    held = equal("[a, b, other, c].map(field => field.value)", ["1500", "word", "", "4242 4242"])
    result(await replay(page, *steps, held, change("987", "#code", **NAVIGATES)))
    assert [visit.target for visit in site.visits_to("/sent")] == ["/sent?987"]


@pytest.mark.parametrize("field", ["<input maxlength=2>", "<input type=checkbox onclick='return false'>"])
async def test_a_value_that_a_field_does_not_keep_fails_the_step(replay, field, monkeypatch):
    monkeypatch.setattr("apps.browser.recorder.input_actions.VALUE_WAIT_S", 0)
    outcome = await replay(field, change("1500", "input"))
    assert (cause(outcome), "did not keep" in outcome.failure.message) == (FAILED, True)


async def test_a_control_with_other_words_is_not_clicked_in_place_of_a_late_one(replay, monkeypatch):
    monkeypatch.setattr("apps.browser.recorder.element_search.CATCH_UP_S", 0)
    page = f"""{LOG}<ul><li><button>Remove Bob</button></ul>
    <script>onclick = event => seen.push(event.target.textContent);
    // It comes after several looks, however long a loaded machine takes for those.
    let looks = 0, late = ["Remove Alice"];
    const all = document.querySelectorAll.bind(document);
    document.querySelectorAll = query => {{
      if (query === "#dead" && ++looks % 4 === 0 && late.length)
        document.body.appendChild(document.createElement("button")).append(late.shift());
      return all(query);
    }};</script>"""
    outcome = await replay(
        page,
        on("click", "aria/Remove Alice", "#dead", "li:nth-of-type(1) > button", "xpath///li/button"),
        equal("seen", ["Remove Alice"]),
        on("click", "aria/Remove Carol", "li > button", "text/Remove Carol", timeout=500),
    )
    assert (cause(outcome), outcome.failure.step) == (("timeout", "step_timeout"), 4)
    assert "with the recorded name or text" in outcome.failure.message


async def test_an_outdated_selector_can_fail_the_job_before_it_acts(replay, site, monkeypatch):
    monkeypatch.setattr("apps.browser.recorder.element_search.CATCH_UP_S", 0)
    outcome = await replay("<a id=go href=/hit>Go</a>", on("click", "#dead", "#go"), fail_on=["selector_outdated"])
    assert (cause(outcome), site.visits_to("/hit")) == (("application", "selector_outdated"), [])


async def test_no_part_of_a_secret_or_a_typed_text_is_in_diagnostics(replay):
    page = """<input id=key oninput="console.log({key: value})"><input id=pw>
    <button onclick="console.log('login', pw.value), alert('.'.repeat(560) + pw.value)">Go</button>"""
    steps = [on("change", "#key", secret="key"), change("Tr0ub4dor-xyzzy", "#pw"), on("click", "button"), holds("1")]
    key = "sk-" + "".join(f"{number:03}" for number in range(35))
    outcome = await replay(page, *steps, secrets={"key": key}, diagnostics=["console"])
    logged = [text for level, text in entries(outcome, "console.json", "level", "text") if level == "log"]
    assert logged == ["{key: [secret]…[secret]}", "login ***"]
    assert warned(outcome, "dialog")[0].endswith(".***")


async def test_a_modifier_that_is_never_let_go_is_skipped(replay, site):
    site.add("/next", "<h1>Next</h1>")
    outcome = await replay("<a href=/next>On</a>", down("Alt"), on("click", "a", **NAVIGATES), output="content")
    assert (b"<h1>Next" in output(outcome), len(warned(outcome, "key_skipped"))) == (True, 1)
