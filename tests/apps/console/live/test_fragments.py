"""Rendering a live page for one user."""

import gzip
import re

import pytest
from django.contrib.auth.models import User

from apps.console.components import cells
from apps.console.live import fragments
from apps.core.auth import tokens
from apps.core.models import Token
from benchmarks.console_pages.visitor import Page
from tests.apps.console.support import ConsoleClient
from tests.support.factories.records import add_class, add_user, submit

EVERYONE = {"admin", "viewer", "other_viewer", "operator", "approver", "submitter", "other_submitter", "owner"}


@pytest.fixture
def users(host):
    add_user("owner")
    add_class("reports", owner="owner")
    for name in EVERYONE - {"admin", "owner"}:
        role = name.removeprefix("other_")
        add_user(name, submits_to=["reports"]) if role == "submitter" else add_user(name, role)
    return {user.username: user for user in User.objects.all()}


def render(url, user):
    return gzip.decompress(fragments.render(fragments.PageURL("http", "testserver", url), user).gzipped_html)


def without_times(html):
    return re.sub("<time.*?</time>", "", html.decode())


@pytest.mark.django_db(transaction=True)
def test_each_user_gets_what_they_would_fetch_themselves(users):
    job = submit("reports", user=users["submitter"], url="https://site.example/private")
    for user in users.values():
        tokens.issue(user, user)
    consoles = {name: ConsoleClient(user) for name, user in users.items()}
    for url in (*map(cells.object_url, (job, job.workload_class, job.submitter)), cells.url(Token)):
        fetched = {
            name: without_times(client.get(url, headers={"Loadline-Live": "1"}).content)
            for name, client in consoles.items()
        }
        assert len(set(fetched.values())) > 1
        assert {name: without_times(render(url, user)) for name, user in users.items()} == fetched
    see_input = {name for name, user in users.items() if b"site.example/private" in render(cells.object_url(job), user)}
    assert see_input == {"admin", "owner", "submitter"}


@pytest.mark.django_db(transaction=True)
def test_every_live_page_renders_for_a_socket(users, console):
    submit("reports")
    live = [url for url in Page(console.get("/admin/").text).sidebar if Page(console.get(url).text).is_live]
    assert "/admin/" in live
    assert all(render(url, users["viewer"]) for url in live)


@pytest.mark.django_db(transaction=True)
def test_nothing_is_rendered_for_a_user_without_a_role(admin):
    assert fragments.render(fragments.PageURL("http", "testserver", "/admin/"), add_user("none")).gzipped_html is None
