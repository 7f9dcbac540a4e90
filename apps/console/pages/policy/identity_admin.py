"""Identity pages. Sessions, secrets and private keys can be set here, but are never shown."""

from collections.abc import Iterator
from functools import partial

from django import forms
from django.contrib.auth.models import User
from django.db.models import Exists, OuterRef, Prefetch, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from apps.configuration import identity_status
from apps.configuration.entries.registry import ENTRY_KINDS
from apps.console.components import cells
from apps.console.components.changelist import CLASS_FILTER, condition_filter
from apps.console.components.forms import ConsoleForm, handle_form, secret_field
from apps.console.components.rendering import get_user, render
from apps.console.entry_forms.schema_fields import get_name_choices
from apps.console.pages.base_admin import POST_ONLY, handle_action, redirect_to
from apps.console.pages.entry_admin import EntryAdmin
from apps.console.pages.policy import identity_certificates
from apps.console.pages.row_types import IdentityRow
from apps.core.errors import NotFound
from apps.core.rendering.sections import Banner, Button, Facts, Row, Section, Table
from apps.core.states import Colour
from apps.identities import credentials
from apps.identities.models import Identity, SessionState, StoredSession
from apps.jobs.models import Job, Lease
from apps.policies.models import Profile, Region


class SessionForm(ConsoleForm):
    file = forms.FileField(help_text="Playwright's storage state, a cookie extension's JSON, or cookies.txt.")
    profile = forms.ChoiceField(choices=lambda: [("", "The class's own"), *get_name_choices(Profile)], required=False)
    region = forms.ChoiceField(choices=lambda: [("", "The class's first"), *get_name_choices(Region)], required=False)


class SecretForm(ConsoleForm):
    key = forms.CharField(label="Name", help_text="Steps ask for it by this name. One that exists is replaced.")
    value = secret_field("Value", help_text="Stored encrypted, and never shown.")


def _format_times(times: identity_status.DurationStats | None) -> str:
    if times is None:
        return cells.NOTHING
    return cells.with_note(cells.duration(times.median_ms / 1000), f"at most {cells.duration(times.max_ms / 1000)}")


class IdentityAdmin(EntryAdmin):
    kind = ENTRY_KINDS["identities"]
    layout = {"Identity": {"class": "Class"}}
    immutable_fields = ("class",)
    list_display = ["name", "workload_class", "state", "sessions", "overruns"]
    list_filter = [CLASS_FILTER, condition_filter("state", {"needs_login": Q(needs_login=True)})]
    empty_message = (
        "An identity keeps one account's login between jobs. A class's owner can add one, and import its session."
    )
    watches = "identity job"

    def get_rows(self) -> QuerySet[Identity]:
        sessions = StoredSession.objects.defer("sealed")
        held = Exists(Lease.objects.filter(identity=OuterRef("pk"), ended_at=None))
        rows: QuerySet[Identity] = super().get_rows().annotate(is_held=held)
        return rows.prefetch_related(Prefetch("sessions", sessions, to_attr="stored_sessions"))

    def state(self, identity: IdentityRow) -> str:
        if identity.needs_login:
            return cells.label("Needs a login", Colour.DANGER)
        return cells.label("In use", Colour.INFO) if identity.is_held else cells.label("Free")

    def sessions(self, identity: IdentityRow) -> str:
        return cells.spaced(*(cells.state(SessionState(session.state)) for session in identity.stored_sessions))

    def get_sections(self, user: User, identity: IdentityRow) -> Iterator[Section]:
        status, can_change = identity_status.get_status(identity), self.kind.can_change(user, identity)
        queued_url = cells.filtered_url(Job, {"identity": identity, "state": "queued"})
        if identity.needs_login:
            text = "Its jobs fail at once, without trying another, so that the site does not lock the account."
            fix = "Set its secret again or import a session. If the fault was elsewhere, choose Allow a login."
            advice = fix if can_change else f"Ask the class's owner, {identity.workload_class.owner}."
            failed = cells.filtered_url(Job, {"identity": identity, "q": "login_required"})
            yield Banner("A login has failed", text, Colour.DANGER, cells.anchor(failed, "See the jobs"), advice)
        facts = {
            "Class": cells.link(identity.workload_class),
            "State": cells.with_note(self.state(identity), status.holder and cells.job_link(status.holder.job_id)),
            "Jobs waiting": cells.anchor(queued_url, status.waiting_jobs),
            "Overruns": status.overruns,
            "Median wait, lately": _format_times(status.wait),
            "Median hold, lately": _format_times(status.hold),
        }
        yield Facts("Identity", facts)

        def action_link(text: str, view: str, part: object) -> str:
            return cells.anchor(cells.object_url(identity, view, part), text) if can_change else ""

        sessions = []
        for session in status.sessions:
            stored = [cells.link(session.profile), cells.link(session.region), cells.state(SessionState(session.state))]
            forget = action_link("Forget", "forget", session.pk)
            sessions.append(Row(session.pk, [*stored, cells.timestamp(session.saved_at), forget]))
        empty = "None yet. Import one, or run a job that signs in."
        buttons = [Button("Import a session", cells.object_url(identity, "import"))] if can_change else []
        yield Table("Sessions", ["Profile", "Region", "State", "Saved", ""], sessions, empty, buttons)
        secrets = [
            Row(row.pk, [row.key, cells.timestamp(row.set_at), action_link("Delete", "delete_secret", row.key)])
            for row in status.secrets
        ]
        empty = "None yet. A step can fill in a secret by its name."
        buttons = [Button("Set a secret", cells.object_url(identity, "set_secret"))] if can_change else []
        yield Table("Secrets", ["Name", "Set", ""], secrets, empty, buttons)
        yield identity_certificates.build_table(identity, status.certificates, can_change=can_change)
        yield self.get_history(identity)

    def get_buttons(self, user: User, identity: Identity) -> Iterator[Button]:
        if identity.needs_login and self.kind.can_change(user, identity):
            yield Button("Allow a login", cells.object_url(identity, "allow_login"), posts=True, style="primary")
        yield from super().get_buttons(user, identity)

    def get_extra_urls(self) -> list[URLPattern]:
        return [
            *super().get_extra_urls(),
            self.path("<pk>/allow-login/", "allow_login", self.allow_login, POST_ONLY),
            self.path("<pk>/import/", "import", self.import_session),
            self.path("<pk>/sessions/<int:number>/forget/", "forget", self.forget),
            self.path("<pk>/secrets/", "set_secret", self.set_secret),
            self.path("<pk>/secrets/<key>/delete/", "delete_secret", self.delete_secret),
            self.path("<pk>/certificates/", "set_certificate", identity_certificates.upload),
            self.path("<pk>/certificates/<fingerprint>/delete/", "delete_certificate", identity_certificates.delete),
        ]

    def allow_login(self, request: HttpRequest, identity: Identity) -> HttpResponse:
        credentials.allow_login(get_user(request), identity)
        return redirect_to(request, identity, f"The next job of {identity} may try a login.")

    def import_session(self, request: HttpRequest, identity: Identity) -> HttpResponse:
        credentials.require_manager(get_user(request), identity)
        crumbs = self.crumbs(identity)

        def act(form: SessionForm) -> HttpResponse:
            data = form.cleaned_data.pop("file").read(credentials.MAX_SESSION_BYTES + 1)
            imported = credentials.import_session(get_user(request), identity, data, **form.cleaned_data)
            kept = f"Cookies kept: {imported.cookies}. Origins with storage: {imported.origins}."
            title = f"Imported as {imported.profile} in {imported.region}"
            sections: list[Section] = [Banner(title, kept, Colour.SUCCESS)]
            if rows := cells.numbered_rows([cookie.name, cells.wrapped(cookie.reason)] for cookie in imported.dropped):
                sections.append(Table("Dropped, as a browser would", ["Name", "Why"], rows))
            buttons = [Button("Done", cells.object_url(identity), style="primary")]
            return render(request, "detail", "Imported", crumbs=crumbs, sections=sections, buttons=buttons)

        notice = Banner("It replaces the stored session", "There is one for each profile and region.")
        form = SessionForm(request)
        return handle_form(request, form, act, title="Import a session", button="Import", crumbs=crumbs, notice=notice)

    def forget(self, request: HttpRequest, identity: Identity, number: int) -> HttpResponse:
        credentials.require_manager(get_user(request), identity)
        if not (session := identity.sessions.defer("sealed").filter(pk=number).first()):
            raise NotFound("The identity has no such session.")
        forget = partial(credentials.forget_sessions, profile=session.profile.name, region=session.region.name)
        notice = Banner(f"Forget the session of {session}?", "The next job starts signed out.", Colour.WARNING)
        page = {"title": "Forget a session", "button": "Forget", "notice": notice}
        return handle_action(request, identity, ConsoleForm(request), forget, **page)

    def set_secret(self, request: HttpRequest, identity: Identity) -> HttpResponse:
        credentials.require_manager(get_user(request), identity)

        def act(form: SecretForm) -> HttpResponse:
            credentials.set_secret(get_user(request), identity, **form.cleaned_data)
            return redirect_to(request, identity, f"Set the secret {form.cleaned_data['key']}.")

        form = SecretForm(request)
        return handle_form(request, form, act, title="Set a secret", button="Save", crumbs=self.crumbs(identity))

    def delete_secret(self, request: HttpRequest, identity: Identity, key: str) -> HttpResponse:
        credentials.require_manager(get_user(request), identity)
        notice = Banner(f"Delete the secret {key}?", "Jobs that ask for it will fail.", Colour.WARNING)
        form, delete = ConsoleForm(request), partial(credentials.delete_secret, key=key)
        return handle_action(request, identity, form, delete, title="Delete a secret", button="Delete", notice=notice)
