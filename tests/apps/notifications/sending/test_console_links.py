import json

import pytest
from django.urls import resolve

from apps.notifications import email_url, event_types
from apps.notifications.sending import console_links
from tests.apps.notifications.support import allow, happen, send_due, subscribe
from tests.support.servers.mail import Mailbox

PUBLIC = "https://loadline.example"


@pytest.fixture(autouse=True)
def public(settings, host):
    settings.PUBLIC_URL = PUBLIC


def test_every_kind_of_event_links_to_a_page_of_the_console(host):
    subscribe("ops")
    names = {"release": host.releases.get().name, "class": "default", "host": host.name, "subscription": "ops"}
    names["user"] = "admin"
    for family in {kind.partition(".")[0] for kind in event_types.MESSAGES} - {"identity"}:
        page = resolve(console_links.get_console_url(f"{family}.any", names.get(family, "7")).removeprefix(PUBLIC))
        assert page.url_name.endswith(f"{family.replace('_', '')}_change")
    assert console_links.get_console_url("identity.deleted", "gone") is None


def test_each_channel_carries_the_link(site, host, settings):
    allow(site)
    with Mailbox() as mailbox:
        settings.MAIL_SERVER = email_url.parse_email_url(mailbox.url)
        for channel, to in {"webhook": site.add("/a", ""), "slack": site.add("/b", ""), "email": "a@b.example"}.items():
            subscribe(channel, ["host.lost"], **{channel: to})
        happen("host.lost", subject=host.name)
        send_due()
    link = f"{PUBLIC}/admin/fleet/host/{host.pk}/"
    webhook, slack = (json.loads(visit.body) for visit in sorted(site.visits, key=lambda visit: visit.path))
    assert webhook["url"] == link and slack["text"].endswith(f". {link}")
    assert f"Link: {link}" in mailbox.messages[0].get_content()
