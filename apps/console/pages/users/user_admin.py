"""Pages for users, passwords and API tokens."""

from collections.abc import Iterator

from django import forms
from django.contrib import auth
from django.contrib.auth.models import User
from django.db.models import Q, QuerySet
from django.db.models.functions import Now
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern

from apps.configuration.entries.registry import ENTRY_KINDS
from apps.console.components import cells
from apps.console.components.changelist import condition_filter
from apps.console.components.forms import ConsoleForm, handle_form, secret_field
from apps.console.components.rendering import get_user, render
from apps.console.components.sections import Code
from apps.console.pages.base_admin import ConsoleAdmin, handle_action, redirect_to
from apps.console.pages.entry_admin import EntryAdmin
from apps.console.pages.event_admin import history_table
from apps.console.pages.row_types import TokenRow
from apps.core.auth import accounts, tokens
from apps.core.errors import Invalid
from apps.core.models import Token
from apps.core.rendering.formats import format_utc
from apps.core.rendering.sections import Banner, Button, Facts, Section
from apps.core.states import Colour
from apps.policies import grants, passwords, permissions
from apps.policies.models import ProviderGroup, WorkloadClass

ROLES_HELP = (
    "A viewer only looks. An approver also decides on profiles, an operator also cancels any job, "
    "and an admin does everything."
)
_LIFETIMES = {"permanent": Q(expires_at=None, revoked_at=None), "expiring": Q(expires_at__isnull=False)}


class PasswordForm(ConsoleForm):
    current = forms.CharField(
        label="Current password", strip=False, widget=forms.PasswordInput({"autocomplete": "current-password"})
    )
    password = secret_field("New password", help_text="At least 12 characters.")
    again = secret_field("New password, again")


class UserAdmin(EntryAdmin):
    kind = ENTRY_KINDS["users"]
    layout = {
        "User": {
            "email": "E-mail",
            "active": "Active",
            "service": "Service account",
            "roles": "Roles",
            "submits_to": "Submits to",
        },
        "Single sign-on": {"subject": "Subject", "issuer": "Issuer"},
    }
    immutable_fields = ("service",)
    collapsed_groups = {"Single sign-on": "Only to add a person before their first sign-in"}
    extra_help = {"roles": ROLES_HELP}
    list_display = ["username", "state", "account", "roles", "submits_to", "owns", "last_login"]
    list_filter = [condition_filter("state", {"active": Q(is_active=True), "disabled": Q(is_active=False)})]
    search_fields = ["username"]
    ordering = ["username"]
    empty_message = "An admin can add users."
    watches = "user class provider_group"
    references = {"submits_to": WorkloadClass}

    def get_rows(self) -> QuerySet[User]:
        return super().get_rows().prefetch_related("owned_classes")

    def state(self, user: User) -> str:
        return cells.label("Active", Colour.SUCCESS) if user.is_active else cells.label("Disabled")

    def account(self, user: User) -> str:
        if accounts.is_service_account(user):
            return "Service account"
        return "Single sign-on" if accounts.get_provider_account(user) else "Local"

    def roles(self, user: User) -> str:
        return cells.plain(grants.get_roles(user).roles)

    def submits_to(self, user: User) -> str:
        return cells.links(grant.workload_class for grant in user.grants.all() if grant.workload_class)

    def owns(self, user: User) -> str:
        return cells.links(user.owned_classes.all())

    def get_layout(self, row: User) -> dict[str, dict[str, str]]:
        if accounts.get_provider_account(row):
            return self.layout | {"User": {path: self.layout["User"][path] for path in ("email", "active")}}
        return {"User": self.layout["User"]}

    def get_related_sections(self, user: User, row: User) -> Iterator[Section]:
        if account := accounts.get_provider_account(row):
            facts = {
                "Provider groups": cells.links(ProviderGroup.objects.filter(value__in=account.groups).order_by("name")),
                "Roles, from those": self.roles(row),
                "Submits to": self.submits_to(row),
                "Owns": self.owns(row),
                "Last seen by the provider": cells.timestamp(account.confirmed_at),
                "Access expires without a new sign-in": cells.timestamp(account.expires_at),
            }
        else:
            password = "set" if row.has_usable_password() else "none, so this user cannot sign in here"
            facts = {"Owns": self.owns(row), "Password": password, "Last signed in": cells.timestamp(row.last_login)}
        yield Facts("Access", facts)

    def get_buttons(self, user: User, row: User) -> Iterator[Button]:
        if accounts.is_local_person(row) and (user == row or self.kind.can_change(user, row)):
            yield Button("Set password", cells.object_url(row, "password"))
        yield from super().get_buttons(user, row)

    def get_extra_urls(self) -> list[URLPattern]:
        return [*super().get_extra_urls(), self.path("<pk>/password/", "password", self.set_password)]

    def set_password(self, request: HttpRequest, user: User) -> HttpResponse:
        passwords.require_settable(get_user(request), user)
        is_own = user == get_user(request)

        def store(form: PasswordForm) -> HttpResponse:
            typed = form.cleaned_data
            # Use the authentication backends, so that guesses here count towards the same lockout as those at sign-in.
            if is_own and not auth.authenticate(request, username=user.username, password=typed["current"]):
                raise Invalid("This is not your password.", "current")
            if typed["password"] != typed["again"]:
                raise Invalid("The two differ.", "again")
            passwords.set_password(get_user(request), user, typed["password"])
            if is_own:
                auth.update_session_auth_hash(request, user)
            return redirect_to(request, user, f"Set the password of {user}.")

        form = PasswordForm(request)
        if not is_own:
            del form.fields["current"]
        return handle_form(request, form, store, title="Set password", button="Save", crumbs=self.crumbs(user))


class TokenForm(ConsoleForm):
    user = forms.ModelChoiceField(User.objects.order_by("username"), to_field_name="username", empty_label=None)
    label = forms.CharField(max_length=100, required=False, help_text="What it is for.")
    expires = forms.FloatField(
        label="Expires after (days)",
        required=False,
        help_text=(
            f"Empty: {tokens.DEFAULT_DAYS} days for a person, and never for a service account. "
            "With single sign-on, it ends some days after the last sign-in."
        ),
    )
    permanent = forms.BooleanField(
        required=False, help_text="A person's token that lasts until it is revoked. Prefer a service account."
    )


class TokenAdmin(ConsoleAdmin):
    list_display = ["prefix", "state", "user", "label", "created_at", "expires_at"]
    list_filter = [condition_filter("lifetime", _LIFETIMES)]
    search_fields = ["label", "prefix", "user__username"]
    search_help_text = "Label, first characters or user"
    empty_message = "A token lets a program call the API as you. Create one with the button above."
    watches = "token"

    def get_queryset(self, request: HttpRequest) -> QuerySet[Token]:
        return tokens.visible_to(get_user(request)).annotate(has_expired=Q(expires_at__lte=Now()))

    def state(self, token: TokenRow) -> str:
        if token.revoked_at or token.has_expired:
            return cells.label("Revoked" if token.revoked_at else "Expired")
        return cells.label("Active", Colour.SUCCESS)

    def get_sections(self, user: User, token: TokenRow) -> Iterator[Section]:
        facts = {
            "State": self.state(token),
            "User": cells.link(token.user),
            "Label": cells.plain(token.label),
            "Expires": cells.timestamp(token.expires_at) if token.expires_at else "never",
        }
        yield Facts("Token", facts)
        yield history_table("token", token.pk, "History")

    def get_list_buttons(self, user: User) -> Iterator[Button]:
        yield Button("Create a token", cells.url(Token, "add"), style="primary")

    def get_buttons(self, user: User, token: Token) -> Iterator[Button]:
        if not token.revoked_at:
            yield Button("Revoke", cells.object_url(token, "revoke"), style="danger")

    def get_extra_urls(self) -> list[URLPattern]:
        return [self.path("add/", "add", self.issue), self.path("<pk>/revoke/", "revoke", self.revoke)]

    def issue(self, request: HttpRequest) -> HttpResponse:
        def issue(form: TokenForm) -> HttpResponse:
            typed = form.cleaned_data
            options = {"days": typed["expires"], "permanent": typed["permanent"], "label": typed["label"]}
            token, secret = tokens.issue(get_user(request), typed["user"], **options)
            ends = f"It expires on {format_utc(token.expires_at)}." if token.expires_at else "It never expires."
            curl = f"curl {request.build_absolute_uri('/api/v1/jobs')} -H 'Authorization: Bearer {secret}'"
            # Show the secret in this response, because a redirect would require storing it.
            sections = [
                Banner("Copy it now", f"It is shown only this once. {ends}", Colour.WARNING),
                Code("Token", secret),
                Code("Try it", curl),
            ]
            buttons = [Button("Done", cells.object_url(token), style="primary")]
            return render(request, "detail", "New token", crumbs=self.crumbs(), sections=sections, buttons=buttons)

        form = TokenForm(request, initial={"user": get_user(request)})
        form.fields["user"].disabled = not permissions.is_admin(get_user(request))
        return handle_form(request, form, issue, title="Create a token", button="Create", crumbs=self.crumbs())

    def revoke(self, request: HttpRequest, token: Token) -> HttpResponse:
        notice = Banner("Revoke this token?", "Whatever uses it is refused from now on, for good.", Colour.WARNING)
        return handle_action(request, token, ConsoleForm(request), tokens.revoke, title="Revoke", notice=notice)
