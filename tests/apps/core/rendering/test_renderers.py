"""The same sections as HTML, Markdown and terminal output."""

import io
from html.parser import HTMLParser

import pytest
from django.utils.safestring import mark_safe
from markdown_it import MarkdownIt
from rich.console import Console

from apps.core.rendering.html import render_html
from apps.core.rendering.markdown import render_markdown
from apps.core.rendering.sections import Banner, Chart, Charts, Checklist, Facts, Highlight, Table
from apps.core.rendering.terminal import render_terminal
from apps.core.states import Colour

ROWS = [{"Host": "one", "Time": "0.5 s", "Zone": "a"}, {"Host": "second", "Time": "12.25 s", "Zone": "b"}]
SECTIONS = [
    Banner("Summary", "It is slow.", note="Since noon.", advice="Run `loadline status`."),
    Charts("Latency", [Chart("p95", mark_safe("<svg></svg>"), mark_safe(""))]),
    Facts("Limit", {"Per host": 6}, "Approved."),
    Table.from_dicts("Hosts", ROWS, "The latest.", minor_columns=["Zone"]),
    Table.from_dicts("Nothing", []),
    Table.from_dicts("Detail", [{"Files": 9}], is_folded=True),
    Checklist("Recovery", [(True, "Memory is back."), (False, "Jobs succeed.")]),
    Banner("Notes", "First.\nSecond."),
]
TEXT_FIELDS = 20


def with_text(text):
    """Return a title and sections that have the text in each of their TEXT_FIELDS fields."""
    highlight = Highlight(text, Colour.DANGER)
    return text, [
        Banner(text, text, note=text, advice=text),
        Banner("", text),
        Facts(text, {text: text, "Highlighted": highlight}, text),
        Table.from_dicts(text, [{text: text, "Highlighted": highlight}], text),
        Table("Empty", [], [], empty=text),
        Checklist(text, [(True, text), (False, text)]),
    ]


def print_to_terminal(title, sections, **options):
    console = Console(file=io.StringIO(), width=200, **options)
    for part in render_terminal(title, sections):
        console.print(part)
    return "\n".join(row.rstrip() for row in console.file.getvalue().split("\n"))


class ParsedHtml(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, [name for name, _ in attrs]))

    def handle_data(self, data):
        self.text += data


def test_terminal_layout():
    assert print_to_terminal("Report", SECTIONS, force_terminal=False).splitlines() == [
        *("Report", ""),
        *("Summary: It is slow.", "  What to do: Run `loadline status`.", "  Since noon.", ""),
        *("Limit", "  Per host: 6", "  Approved.", ""),
        *("Hosts", "Host       Time", "─" * 15, "one       0.5 s", "second  12.25 s", "The latest.", ""),
        *("Recovery", "  met      Memory is back.", "  not yet  Jobs succeed.", ""),
        *("Notes", "  First.", "  Second."),
    ]


def test_markdown_layout():
    assert render_markdown("Report", SECTIONS).split("\n\n") == [
        "# Report",
        *("**Summary.** It is slow.", "**What to do.** Run `loadline status`.", "Since noon."),
        *("## Limit", "|  |  |\n|---|---|\n| Per host | 6 |", "Approved."),
        *("## Hosts", "| Host | Time | Zone |\n|---|---|---|\n| one | 0.5 s | a |\n| second | 12.25 s | b |"),
        "The latest.",
        *("## Detail", "| Files |\n|---|\n| 9 |"),
        *("## Recovery", "- [x] Memory is back.\n- [ ] Jobs succeed."),
        "**Notes.** First. Second.\n",
    ]


def test_the_html_file_has_charts_every_column_and_nothing_collapsed():
    page = ParsedHtml(render_html("Report", SECTIONS))
    tags = {tag for tag, _ in page.tags}
    assert "svg" in tags and not tags & {"details", "script", "link"}
    assert [text for text in ("Zone", "Files", "Not yet", "Since noon.") if text not in page.text] == []


def test_a_highlight_is_coloured():
    sections = [Table.from_dicts("Steps", [{"Result": Highlight("Failed", Colour.DANGER)}])]
    assert '<span class="ll-label ll-danger">Failed</span>' in render_html("", sections)
    assert "\x1b[31mFailed" in print_to_terminal(
        "", sections, force_terminal=True, color_system="standard", no_color=False
    )


@pytest.mark.parametrize("text", ["<b>bold</b>", '" title="quoted', "&amp; </title></td>"])
def test_text_is_not_html(text):
    plain, page = (ParsedHtml(render_html(*with_text(value))) for value in ("plain", text))
    assert page.tags == plain.tags
    assert page.text.count(text) == TEXT_FIELDS + 1  # the title is also in <title>


@pytest.mark.parametrize(
    ("text", "printed"),
    [("[/bold] [red]a[/red] :smile:", "[/bold] [red]a[/red] :smile:"), ("\x1b[2J\r\a", r"\x1b[2J\r\x07")],
)
def test_text_is_neither_rich_markup_nor_an_escape_sequence(text, printed):
    assert print_to_terminal(*with_text(text), force_terminal=False).count(printed) == TEXT_FIELDS


@pytest.mark.parametrize(
    "text",
    [
        "**bold** _italic_ `code` ~~gone~~ \\",
        "[link](https://example.com) ![image](a.png) <b>bold</b> &amp;",
        "a | b\n\n# heading",
        *("- item", "+ item", "1. item", "2) item", "---", "> quote", "    code"),
    ],
)
def test_text_is_not_markdown(text):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    plain, page = (ParsedHtml(parser.render(render_markdown(*with_text(value)))) for value in ("plain", text))
    assert page.tags == plain.tags
    assert page.text.count(" ".join(text.split())) == TEXT_FIELDS
