"""Links between the pages, and from the files that deploy Loadline."""

import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted(
    [*ROOT.glob("*.md"), *(page for top in ("docs", "deploy", "examples") for page in (ROOT / top).rglob("*.md"))]
)


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """The relative ones, each as its file and its anchor."""
    for target in re.findall(r"]\(([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        if not (url := urlsplit(target)).scheme:
            yield (page.parent / unquote(url.path)).resolve() if url.path else page, url.fragment


def broken(page):
    return [(file, at) for file, at in links(page) if not file.exists() or (at and at not in anchors(file))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_leads_to_a_file_and_a_heading(page):
    assert not broken(page)


def test_a_missing_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("## A job's `way`\n[a](#a-jobs-way) [b](page.md#gone) [`c`](gone.md)\n```sh\n# gone\n```\n")
    assert broken(page) == [(page, "gone"), (tmp_path / "gone.md", "")]


def test_the_readme_leads_to_every_page():
    assert set(ROOT.glob("docs/*.md")) <= {file for file, _ in links(ROOT / "README.md")}


def test_the_pages_that_comments_name_exist():
    files = [path for top in ("deploy", "examples") for path in (ROOT / top).rglob("*") if path.is_file()]
    named = {name for file in files for name in re.findall(rb"docs/[\w-]+\.md", file.read_bytes())}
    assert named
    assert not [name for name in named if not (ROOT / name.decode()).exists()]
