"""An identity's secrets are redacted from everything that a job returns."""

import pytest

from tests.apps.browser.support import cause, click, evaluate, output, pdf, result, warned

SECRET = "p@ss w/ö\"rd<&'\\9"
SHORT = {"user": "admin", "code": "123"}
FILL = {"do": "fill", "selector": "input", "secret": "key"}


async def test_a_secret_reaches_the_site_and_nothing_that_the_job_gives_back(job, site):
    page = """<input oninput="shown.textContent = shown.title = value; alert(value);
    new Image().src = '/' + encodeURIComponent(value)">
    <p id=shown></p><a download href="data:,x" onclick="download = 'x' + encodeURIComponent(shown.title)">save</a>"""
    every_form = """const typed = shown.title;
      ({[typed]: [typed, JSON.stringify(typed), encodeURI(typed),
                  String(new URLSearchParams({typed})), shown.outerHTML]})"""
    fill = {"do": "fill", "selector": "input", "secret": "password"}
    steps = [fill, evaluate(every_form), {"do": "download", "selector": "a"}]
    outcome = await job(page, secrets={"password": SECRET}, steps=steps, output="content")
    assert result(outcome)["value"] == {
        "[secret]": [
            "[secret]",
            '"[secret]"',
            "[secret]",
            "typed=[secret]",
            '<p id="shown" title="[secret]">[secret]</p>',
        ]
    }
    assert b'title="[secret]">[secret]<' in output(outcome)
    assert outcome.captures[0].name.startswith("x[secret]")
    assert warned(outcome, "dialog") == ["The page's alert was dismissed: [secret]"]
    assert "p%40ss" in site.visits[-1].target
    assert "40ss" not in repr(outcome)
    thrown = await job(page, secrets={"password": SECRET}, steps=[fill, evaluate("throw Error(shown.title)")])
    assert thrown.failure.message == "Step 2 (evaluate): [secret]"


@pytest.mark.parametrize(
    "last_step", [{"do": "screenshot"}, {"do": "screenshot", "full_page": True}, evaluate("null.x")]
)
async def test_pictures_are_the_same_whatever_the_secret(job, last_step):
    page = """<style>input{caret-color:transparent}</style><p id=shown></p>
    <input oninput="shown.textContent = 'Hello ' + value;
    replaceWith(Object.assign(document.createElement('input'), {value}))">"""
    steps = [{"do": "fill", "selector": "input", "secret": "key"}, last_step]
    one, other = [await job(page, secrets={"key": secret}, steps=steps) for secret in ("first-1", "WWWWWWW")]
    assert one.captures[0].data == other.captures[0].data


async def test_a_pdf_holds_no_secret(job):
    steps = [{"do": "fill", "selector": "input", "secret": "key"}]
    outcome = await job("<p>Key</p><input>", secrets={"key": "hunter2"}, steps=steps, output="pdf")
    assert pdf(outcome).pages[0].extract_text().replace("•", "").strip() == "Key"


async def test_an_unknown_secret_fails_before_the_first_page(job, site):
    outcome = await job("hi", secrets={"a": "1"}, steps=[{"do": "fill", "selector": "input", "secret": "pin"}])
    assert (cause(outcome), site.visits) == (("application", "unknown_secret"), [])
    assert "`pin`" in outcome.failure.message


async def test_output_that_only_resembles_a_short_secret_is_unchanged(job):
    page = "<h1 style='color:#123456'>Administration 41235</h1>"
    value = {"total": 41235, "isAdmin": True, "admin-page": 123.5}
    steps = [evaluate("arg => arg", arg=value), {"do": "screenshot"}]
    plain, guarded = [await job(page, secrets=secrets, steps=steps, output="content") for secrets in ({}, SHORT)]
    assert (result(guarded), guarded.captures, guarded.warnings) == ({"value": value}, plain.captures, [])


async def test_every_change_to_output_is_warned_of(job):
    steps = [evaluate("({admin: 'as admin', 123: 123})"), {"do": "screenshot"}, {"do": "pdf"}]
    outcome = await job("<p>admin</p>", secrets=SHORT, steps=steps, output="content")
    assert result(outcome)["value"] == {"[secret]": "[secret]", "[secret]-2": "as [secret]"}
    places = [message.partition("hidden in ")[2] for message in warned(outcome, "secret_redacted")]
    assert places == ["the value `value`.", "a screenshot.", "a PDF.", "the content."]


@pytest.mark.parametrize(
    "page",
    [
        "<h1>Signed in as {0}{1}, balance 99</h1>",
        "<p>As <b>{0}</b>{1}.</p><table><td>1<td>{0}{1}<td>2</table>",
        "<select><option>As {0}{1}</select><select size=3><optgroup label='{0}{1}'><option>{0}{1}</select>",
        "<input placeholder='{0}{1}'><iframe srcdoc='In {0}{1}'></iframe>",
        "<p id=p></p><script>(function go() {{ p.textContent = 'As {0}{1}'; requestAnimationFrame(go) }})()</script>",
    ],
)
async def test_a_picture_has_dots_for_the_secret_and_nothing_else(job, page):
    masked = await job(page.format("ad", "min"), secrets=SHORT, output="screenshot")
    assert output(masked) == output(await job(page.format("••", "•••"), output="screenshot"))


@pytest.mark.parametrize("capture", ["screenshot", "pdf"])
async def test_a_capture_leaves_the_page_as_it_was(job, capture):
    page = """<p>As hunter2, 99 EUR</p><input><select><option>hunter2</select><a href="/?hunter2">x</a>
    <div contenteditable>hunter2</div>"""
    look = "[document.body.innerText, document.body.innerHTML, document.querySelector('input').value]"
    steps = [FILL, evaluate(look, "before"), {"do": capture}, evaluate(look, "after")]
    values = result(await job(page, secrets={"key": "hunter2"}, steps=steps))
    assert values["after"] == values["before"]
    assert "As [secret], 99 EUR" in values["after"][0]


@pytest.mark.parametrize("title", ["", "<title>For (é) hunter2</title>", "<title>For (a) hunter2</title>"])
async def test_a_pdf_has_no_secret_in_its_templates_links_or_title(job, site, title):
    site.add("/done", f"<!doctype html>{title}<a href='/x?pw=hunter2'>a</a> <a href=''>b</a> <a href='/kept'>c</a>")
    printed = {
        "type": "pdf",
        "margin": "2cm",
        "header_template": "<span class=title></span>",
        "footer_template": "<style>.url{text-transform:uppercase}</style><i class=url></i> <i class=pageNumber></i>",
    }
    page = "<form action=/done><input name=pw><button>go</button></form>"
    outcome = await job(page, secrets={"key": "hunter2"}, steps=[FILL, click("button")], output=printed)
    document = pdf(outcome)
    text, links = (
        document.pages[0].extract_text(),
        [annotation["/A"]["/URI"] for annotation in document.pages[0].annotations],
    )
    assert "/DONE?PW=[SECRET] 1" in text
    assert site.url("/kept") in links
    assert "hunter2" not in f"{text} {links} {document.metadata}".lower()
    assert b"hunter2" not in output(outcome)
    assert warned(outcome, "secret_redacted")
