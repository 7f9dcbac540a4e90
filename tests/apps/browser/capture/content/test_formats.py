"""A page as plain text and as Markdown. What the Markdown means is checked with an independent parser."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from apps.browser.capture.content import blocks
from apps.browser.capture.content.markdown import write_markdown
from apps.jobspec.attempt import HtmlBundle
from tests.apps.browser.support import BLUE, cause, image_reply, output, png, warned

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
FORMATS = ("text", "markdown")
ARTICLE = """<title>Title</title><base href=/docs/><h1>Q3 <i>report</i></h1>
<p>INV-7 costs 3.50 (net) for AT&amp;T's <b>snake_case</b>, see <a href="more?a=1&b=2">more</a>.<br><img src=/i alt=Map>
<ol start=3><li>One<ul><li>Inner</ul><li>Two</ol><pre class=language-py>if a &lt; b:\n    <b>print</b>("*")</pre>
<table><tr><th>Name<th>Sum<tr><td>a|b<td>1</table><blockquote>Said</blockquote>"""


@pytest.fixture
def read(job, site):
    site.add("/i", image_reply(BLUE))

    async def read(page, kind="markdown", **fields):
        page = page and "<!doctype html><meta charset=utf-8>" + page
        return output(await job(page, output={"type": "content", "format": kind}, **fields)).decode()

    return read


def render(markdown):
    return PARSER.render(markdown).replace(">\n<", "><").strip()


def list_rows(markdown):
    return [re.findall(r"<t[dh]>(.*?)</t[dh]>", row) for row in render(markdown).split("<tr>")[1:]]


async def test_markdown(job, site):
    site.add("/i", image_reply(BLUE))
    (capture,) = (await job(ARTICLE, output={"type": "content", "format": "markdown"})).captures
    assert (capture.name, capture.content_type) == ("content.md", "text/markdown; charset=utf-8")
    assert "INV-7 costs 3.50 (net) for AT&T's **snake_case**" in capture.data.decode()
    assert render(capture.data.decode()).replace("<p>", "").replace("</p>", "").replace("One\n", "One") == (
        "<h1>Q3 <em>report</em></h1>INV-7 costs 3.50 (net) for AT&amp;T's <strong>snake_case</strong>, see "
        f'<a href="{site.url("/docs/more")}?a=1&amp;b=2">more</a>.<br /><img src="{site.url("/i")}" alt="Map" />'
        '<ol start="3"><li>One<ul><li>Inner</li></ul></li><li>Two</li></ol>'
        '<pre><code class="language-py">if a &lt; b:\n    print(&quot;*&quot;)\n</code></pre>'
        "<table><thead><tr><th>Name</th><th>Sum</th></tr></thead><tbody><tr><td>a|b</td><td>1</td></tr></tbody></table>"
        "<blockquote>Said</blockquote>"
    )


async def test_plain_text(job, site):
    site.add("/i", image_reply(BLUE))
    (capture,) = (await job(ARTICLE, output={"type": "content", "format": "text"})).captures
    assert (capture.name, capture.content_type) == ("content.txt", "text/plain; charset=utf-8")
    assert capture.data.decode().split("\n\n") == [
        "Q3 report",
        "INV-7 costs 3.50 (net) for AT&T's snake_case, see more.\nMap",
        "3. One\n   - Inner\n4. Two",
        'if a < b:\n    print("*")',
        "Name\tSum\na|b\t1",
        "    Said\n",
    ]


@pytest.mark.parametrize("kind", FORMATS)
async def test_it_holds_what_a_reader_sees(read, other_site, kind):
    add, route = other_site
    page = f"""<style>.gone{{display:none}}</style><script>"no"</script><template>no</template><noscript>no</noscript>
    <p class=gone>no<p hidden>no<p style=visibility:hidden>no <span style=visibility:visible>a</span><p class=ad>no</p>
    <details><summary>b</summary>no<p>no</details><details open><summary>c</summary>d</details><dialog>no</dialog>
    <div hidden=until-found>no</div><canvas>no</canvas><svg><title>no</title><text y=20>e</text></svg>
    <div><template shadowrootmode=open>f <slot name=x>no</slot> <slot name=y>h</slot><p class=ad>no</template>
    <span slot=x>g</span><span>no</span></div><div style=display:flex><span>i</span><span>j</span></div>
    <iframe srcdoc="k<p class=ad>no"></iframe><iframe src={add("/frame", "l")}></iframe>
    <iframe hidden srcdoc=no></iframe><iframe></iframe><input value=m><input type=password value=no>
    <input type=hidden value=no><textarea>n</textarea>
    <select><option>no<option selected>o</select><input type=checkbox checked>
    <p id=late style=margin-top:9000px;content-visibility:auto></p>
    <script>setTimeout(() => late.append("p"), 200)</script>"""
    assert (await read(page, kind, route=route, hide=[".ad"])).split() == [*"abcdefghijklmno☑p"]


async def test_noscript_is_shown_without_javascript(read):
    assert (
        await read("<noscript><p>Off</p></noscript><script>document.write('On')</script>", javascript=False) == "Off\n"
    )


async def test_tables_keep_each_cell_in_its_column(read):
    spans = """<table><tfoot><tr><td colspan=2>Total<td>9<thead><tr><th>A<th>B<th>C<tbody>
    <tr><td rowspan=2>x<td><code>a|b</code><td><ul><li>1<li>2</ul><tr><td>y<td>z<tr hidden><td>no</table>"""
    expected = [["A", "B", "C"], ["x", "<code>a|b</code>", "1<br>2"], ["", "y", "z"], ["Total", "", "9"]]
    assert list_rows(await read(spans)) == expected
    assert (await read(spans, "text")).splitlines() == ["A\tB\tC", "x\ta|b\t1 2", "\ty\tz", "Total\t\t9"]
    headless = "<table><tr><td colspan=1000>a<td>b<tr><td>c</table>"
    assert list_rows(await read(headless)) == [["", ""], ["a", "b"], ["c", ""]]
    roles = (
        "<div role=grid><div role=row><b role=columnheader>A</b></div><div role=row><a role=gridcell>1</a></div></div>"
    )
    assert list_rows(await read(roles)) == [["<strong>A</strong>"], ["1"]]
    assert await read("<table><tr><td><h1>Layout</h1><td>Side</table>") == "# Layout\n\nSide\n"


async def test_links_and_images_without_a_useful_url_keep_their_text(read):
    page = f"""<a href=/card><h2>Card</h2></a><p><img alt=Logo src="data:image/png;base64,{"A" * 100_000}">
    <a href="javascript:go()">Go</a> <a href="data:,x">Save</a> Wow!<a href="mailto:a@b.test">Mail</a>"""
    rendered = re.sub(r"http://[^/]+", "", render(await read(page)))
    assert rendered == '<h2><a href="/card">Card</a></h2><p>Logo Go Save Wow!<a href="mailto:a@b.test">Mail</a></p>'


async def test_a_submitted_document_keeps_its_references_relative(read):
    page = b"<img src=img/a.png alt=A> <a href=#top>B</a> <a id=c>C</a><script>c.href = location + 'c?d'</script>"
    text = await read(None, bundle=HtmlBundle(page, {"img/a.png": png(BLUE)}))
    assert text == "![A](img/a.png) [B](#top) [C](c?d)\n"


@pytest.mark.parametrize("kind", FORMATS)
async def test_secrets_are_hidden_however_the_page_splits_them(job, site, kind):
    site.add("/i", image_reply(BLUE))
    page = """<p>s3_cr*et  [k]ey<p>s3_<b>cr*</b>et <a href=/x>[k]ey</a><p>s3_cr<br>*et\n[k]&shy;e<wbr>y
    <div>s3_cr*et</div><div>[k]ey</div><pre>s3_cr*et  [k]ey</pre><p>p<i>w_1</i> but not pw_12
    <p><a href="/?q=s3_cr*et%20%20[k]ey">a</a> <img alt="pw_1" src="/i?pw_1"><input value=pw_1>
    <p><input id=card oninput="value = [...value].join('-')">"""
    secrets = {"key": "s3_cr*et  [k]ey", "pin": "pw_1", "card": "4242"}
    steps = [{"do": "fill", "selector": "#card", "secret": "card"}]
    outcome = await job(page, secrets=secrets, steps=steps, output={"type": "content", "format": kind})
    text = output(outcome).decode().replace(site.url("/"), "")
    assert text.count("[secret]") == (11 if kind == "markdown" else 9)
    assert not re.search(r"s3|cr\\?\*|ey|w\\?_1\b|4-2", text)
    assert "but not pw_12" in text
    assert warned(outcome, "secret_redacted")


@pytest.mark.parametrize("kind", FORMATS)
async def test_a_deep_document_is_whole(read, kind):
    page = """<body><script>let node = document.body; for (let n = 0; n < 800; n++) {
      node = node.appendChild(document.createElement(["blockquote", "ul", "li", "b"][n % 4])); node.append(` w${n} `) }
    </script>"""
    assert re.findall(r"w\d+", await read(page, kind)) == [f"w{number}" for number in range(800)]


async def test_a_page_over_the_limit_is_an_error(job, monkeypatch):
    monkeypatch.setattr(blocks, "MAX_SIZE", 1000)
    outcome = await job(
        "<p>word" * 50 + f"<iframe srcdoc='{'x' * 500}'></iframe>", output={"type": "content", "format": "text"}
    )
    assert cause(outcome) == ("application", "capture_failed")
    assert "more than 1,000 characters" in outcome.failure.message


def test_a_long_page_is_converted_in_parts_that_join_up():
    rows = [[[[f"r{number}", "", "", ""]], []] for number in range(2500)]
    paragraph = {"type": "p", "spans": [["word " * 20_000 + "end", "", "", ""]]}
    text = write_markdown([*[paragraph] * 5, {"type": "table", "hasHeader": True, "rows": rows}, paragraph])
    assert list_rows(text) == [[f"r{number}", ""] for number in range(2500)]
    assert (render(text).count("<p>"), render(text).count("<table>")) == (6, 1)


WORDS = st.sampled_from([*"ab1.)-+=#>*_`[]()<&;!|~\\:  \n", "amp;", "[secret]", "<b>", "---"])
TEXT = st.lists(WORDS, min_size=1, max_size=8).map("".join)
SPANS = st.lists(st.tuples(TEXT, st.sampled_from(["", "", "b", "c"]), st.sampled_from(["", "", "/x"])), max_size=3)


@given(SPANS, st.sampled_from(["p", "h2", "list", "table"]))
def test_text_never_becomes_markup(parts, kind):
    spans = []
    for text, marks, link in parts:  # as the browser does, join neighbours that look alike
        if spans and spans[-1][1:3] == [marks, link]:
            spans[-1][0] += text
        else:
            spans.append([text.replace("\n", " ") if kind == "h2" else text, marks, link, ""])
    block = {
        "list": {"type": "list", "start": None, "items": [[{"type": "p", "spans": spans}]]},
        "table": {"type": "table", "hasHeader": True, "rows": [[spans]]},
    }.get(kind, {"type": kind, "spans": spans})
    rendered = render(write_markdown([block]))
    shown = html.unescape(re.sub(r"</?(p|h2|ul|li|table|thead|tr|th|strong|code|a|br)\b[^>]*>", "", rendered))
    assert "".join(shown.split()) == "".join("".join(span[0] for span in spans).split())
    assert rendered.count("<h2>") <= (kind == "h2")
