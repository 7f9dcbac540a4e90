"""Escaping text in Markdown."""

from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from apps.core.rendering import markdown

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
markup = st.lists(st.sampled_from([*"\\`*_[]()<>|&~#!-:;=\n a", "amp", "http://a.example", "img"])).map("".join)


def cells(words):
    tokens = PARSER.parse(markdown._render_table(["what", "end"], [[words, "last"]]))
    return [[(child.type, child.content) for child in token.children] for token in tokens if token.type == "inline"][2:]


@given(markup.map("a{}a".format))
@example("![x](http://a.example/x.png) <script>alert(1)</script> a \\| b `c`")
def test_words_stay_words_in_their_own_cell(words):
    assert cells(words) == [[("text", " ".join(words.split()))], [("text", "last")]]


def test_a_command_stays_code():
    assert cells("\\`loadline drain --group 4`|")[0] == [
        ("text", "\\"),
        ("code_inline", "loadline drain --group 4"),
        ("text", "|"),
    ]


def test_nothing_becomes_a_link_or_a_mention_by_itself():
    assert markdown._escape("https://a.example WWW.a.example @ops") == r"https\://a.example WWW\.a.example \@ops"
