"""Which users get the same rendering of a live page."""

import gzip
import re

import pytest
from django.contrib.auth.models import User
from django.db import connection
from django.template import Context, Template
from django.test.utils import CaptureQueriesContext

from apps.console.components import cells
from apps.console.live import fragments
from apps.console.live.audience import Audience
from apps.core.auth import tokens
from apps.core.models import Token
from apps.fleet.models import Host
from apps.jobs.models import Job
from apps.policies import permissions
from apps.policies.models import WorkloadClass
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
    return {user.username: user for user in User.objects.prefetch_related("grants")}


def sharing(audience, users):
    return {name for name, user in users.items() if audience.includes(user)}


def test_users_who_answer_alike_share(users):
    reports = WorkloadClass.objects.get(name="reports")
    for name, question, expected in [
        ("viewer", lambda user: isinstance(user, User), EVERYONE),
        ("viewer", permissions.is_admin, EVERYONE - {"admin"}),
        ("viewer", permissions.can_operate, EVERYONE - {"admin", "operator"}),
        ("operator", permissions.can_operate, {"operator"}),
        ("viewer", lambda user: permissions.can_manage(user, reports), EVERYONE - {"admin", "owner"}),
        ("owner", lambda user: permissions.can_manage(user, reports), {"owner"}),
        ("submitter", lambda user: permissions.can_submit(user, reports), {"submitter", "other_submitter"}),
        ("viewer", lambda user: users["approver"] != user, EVERYONE - {"approver"}),
        ("viewer", lambda user: user != users["approver"], EVERYONE - {"approver"}),
    ]:
        audience = Audience(users[name])
        assert question(audience.stand_in()) == question(users[name])
        assert sharing(audience, users) == expected


def test_any_other_use_of_the_user_keeps_a_rendering_private(users):
    viewer = users["viewer"]
    tokens.issue(viewer, viewer)
    for use in [
        str,
        hash,
        lambda user: user.username,
        lambda user: user.id,
        lambda user: user == viewer,
        lambda user: f"{user.pk}",
        lambda user: int(user.pk),
        lambda user: user.pk > 0,
        lambda user: user.pk in {0, -1},
        lambda user: cells.object_url(user),
        lambda user: Token.objects.filter(user=user).count(),
        lambda user: Token.objects.filter(user_id=user.pk).count(),
        lambda user: user.owned_classes.exists(),
        lambda user: user.grants.count(),
        lambda user: user.grants.filter(role__in=["viewer"]).exists(),
        lambda user: user.grants.filter(role="viewer", workload_class=None).get(),
        lambda user: Template("{{ user.pk }}").render(Context({"user": user})),
    ]:
        audience = Audience(viewer)
        assert use(audience.stand_in()) == use(viewer)
        assert sharing(audience, users) == {"viewer"}


def _render(address, user):
    return fragments.render(fragments.PageURL("http", "testserver", address), user)


def _timeless(html):
    return re.sub("<time.*?</time>", "", html.decode())


@pytest.mark.django_db(transaction=True)
def test_a_shared_rendering_is_what_each_of_its_users_would_fetch(users):
    job = submit("reports", user=users["submitter"], url="https://site.example/private")
    for user in users.values():
        tokens.issue(user, user)
    consoles = {name: ConsoleClient(user) for name, user in users.items()}
    for address in (
        cells.object_url(job),
        cells.object_url(job.workload_class),
        cells.url(Token),
        cells.object_url(job.submitter),
    ):
        own = {
            name: _timeless(client.get(address, headers={"Loadline-Live": "1"}).content)
            for name, client in consoles.items()
        }
        assert len(set(own.values())) > 1
        for user in users.values():
            fragment = _render(address, user)
            assert {own[name] for name in sharing(fragment.audience, users)} == {
                _timeless(gzip.decompress(fragment.packed))
            }
    assert sharing(_render(cells.object_url(job), users["viewer"]).audience, users) >= {
        "other_viewer",
        "other_submitter",
    }


@pytest.mark.django_db(transaction=True)
def test_every_live_page_renders_for_a_socket_and_the_busy_ones_are_shared(users, console):
    submit("reports")
    live = [url for url in Page(console.get("/admin/").text).sidebar if Page(console.get(url).text).is_live]
    rendered = {address: _render(address, users["viewer"]) for address in live}
    assert all(fragment.packed for fragment in rendered.values())
    for address in ("/admin/", cells.url(Job), cells.url(Host)):
        assert "other_viewer" in sharing(rendered[address].audience, users), address


@pytest.mark.django_db(transaction=True)
def test_the_overview_is_read_once_for_users_who_each_get_their_own(users):
    address, readings = fragments.PageURL("http", "testserver", "/admin/"), {}
    read_the_slots = []
    for name in ("admin", "viewer"):
        with CaptureQueriesContext(connection) as queries:
            assert b"reports" in gzip.decompress(fragments.render(address, users[name], readings).gzipped_html)
        read_the_slots.append(any("jobs_lease" in query["sql"] for query in queries))
    assert read_the_slots == [True, False]
