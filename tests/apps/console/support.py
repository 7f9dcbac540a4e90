"""A test client that reads the console's pages and submits its forms as a browser would."""

import html
import re
from html.parser import HTMLParser

from django.test import Client
from django.utils.html import strip_tags

from apps.console.components import cells
from apps.jobs.scheduling import claims
from apps.jobspec.outcome import Capture
from tests.support.factories.records import finish, submit

BACKEND = "apps.console.backend.People"
PNG = Capture("page.png", "image/png", b"\x89PNG", is_output=True)


class FormValueParser(HTMLParser):
    """Collects the values that a browser would submit for a page's form controls."""

    def __init__(self, page):
        super().__init__()
        self.sent, self._name, self._in_textarea = {}, None, False
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        attrs = dict(attributes)
        if tag in ("select", "textarea"):
            self._name, self._in_textarea = None if "disabled" in attrs else attrs["name"], tag == "textarea"
        elif tag == "option" and self._name and ("selected" in attrs or self._name not in self.sent):
            self.sent[self._name] = attrs["value"]
        elif tag == "input" and "disabled" not in attrs and attrs["type"] == "checkbox" and "checked" in attrs:
            self.sent.setdefault(attrs["name"], []).append(attrs.get("value", "on"))
        elif tag == "input" and attrs["type"] == "radio" and "checked" not in attrs:
            pass
        elif tag == "input" and "disabled" not in attrs and attrs["type"] not in ("checkbox", "file"):
            self.sent[attrs["name"]] = attrs.get("value", "")

    def handle_data(self, data):
        if self._in_textarea and self._name:
            self.sent[self._name] = re.sub("\r?\n", "\r\n", data.removeprefix("\n"))

    def handle_endtag(self, tag):
        self._in_textarea = False


def form_values(response):
    return FormValueParser(response.text).sent


def page_text(response):
    main = re.search("<main.*</main>", response.text, re.DOTALL)
    return " ".join(html.unescape(strip_tags((main[0] if main else response.text).replace("<", " <"))).split())


def field_errors(response):
    """Return the error messages by field name."""
    matches = re.findall(r'<ul class="errorlist" id="id_([^"]+)_error">(.*?)</ul>', response.text, re.DOTALL)
    return {name: html.unescape(strip_tags(messages)) for name, messages in matches}


class ConsoleClient(Client):
    def __init__(self, user=None):
        super().__init__(enforce_csrf_checks=True)
        if user:
            self.force_login(user, BACKEND)

    def open(self, target, view=None, *parts, **query):
        """Get a model's list page, a row's detail page, or another view of either."""
        if isinstance(target, type):
            return self.get(cells.url(target, view or "changelist"), query)
        return self.get(cells.object_url(target, view or "change", *parts), query)

    def send(self, page, typed=None, **more):
        """Submit the form of an open page, with some of its fields changed."""
        assert "<form" in page.text
        return self.post(page.wsgi_request.get_full_path(), form_values(page) | (typed or {}) | more)

    def fill(self, target, view, typed=None, **more):
        page = self.open(target, view)
        assert page.status_code == 200
        return self.send(page, typed, **more)


def run_job(group, workload_class="default", *, outcome=None, **job):
    submit(workload_class, **job)
    return finish(claims.claim_job(group), **outcome or {"captures": [PNG]})
