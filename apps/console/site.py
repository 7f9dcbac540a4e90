"""The admin site: who may use it, and its URLs."""

from functools import wraps
from typing import Any

from django.apps import apps
from django.conf import settings
from django.contrib.auth.models import User
from django.core.exceptions import ValidationError
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.urls import include, path, re_path
from django.views.decorators.http import require_safe
from unfold.forms import AuthenticationForm
from unfold.sites import UnfoldAdminSite

from apps.console.auth import sso_views
from apps.console.components.rendering import View, render
from apps.console.pages import readiness
from apps.console.pages.overview import views as overview_views
from apps.core.errors import NotFound, Refusal
from apps.core.rendering.sections import Banner
from apps.core.states import Colour
from apps.policies import admin_password, permissions


class SignInForm(AuthenticationForm):
    error_messages = AuthenticationForm.error_messages | {"invalid_login": "The username or the password is wrong."}

    def confirm_login_allowed(self, user: User) -> None:
        if not permissions.can_view(user):
            raise ValidationError("This user has no role yet. Ask an admin for one.")


def _not_found(request: HttpRequest) -> HttpResponse:
    raise NotFound("There is no page at this address.")


class ConsoleSite(UnfoldAdminSite):
    login_form = SignInForm

    def has_permission(self, request: HttpRequest) -> bool:
        # Cached, because Django and Unfold call this several times for each page.
        if (can_view := getattr(request, "can_view_console", None)) is None:
            can_view = request.can_view_console = permissions.can_view(request.user)  # type: ignore[attr-defined]
        return can_view

    def login(self, request: HttpRequest, extra_context: dict[str, Any] | None = None) -> HttpResponse:
        provider = {"sso_url": sso_views.get_start_url(request.GET.get("next", ""))} if settings.OIDC else {}
        admin = admin_password.get_admin_needing_password()
        page: HttpResponse = super().login(request, {**provider, "admin_needing_password": admin})
        return page

    def admin_view(self, view: View, cacheable: bool = False) -> View:
        @wraps(view)
        def render_refusals(request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
            try:
                return view(request, *args, **kwargs)
            except Refusal as refusal:
                title = {403: "Not allowed", 404: "Not found"}.get(refusal.status, "Refused")
                sections = [Banner(title, str(refusal), Colour.WARNING)]
                return render(request, "detail", title, status=refusal.status, sections=sections)

        protected: View = super().admin_view(render_refusals, cacheable)
        return protected

    def get_app_list(self, request: HttpRequest, app_label: str | None = None) -> list[Any]:
        """Return no apps, because the sidebar has its own list of links."""
        return []

    def get_models(self) -> list[type[Model]]:
        return list(filter(self.is_registered, apps.get_models()))

    def get_urls(self) -> list[Any]:
        """Return only the console's URLs. Django's default views would write to models without the services."""
        return [
            path("", self.admin_view(require_safe(overview_views.overview_view)), name="index"),
            path("readiness/", self.admin_view(require_safe(readiness.readiness_view)), name="readiness"),
            path("login/", self.login, name="login"),
            path("sso/start/", sso_views.start_view, name="sso_start"),
            path("sso/callback/", sso_views.callback_view, name="sso_callback"),
            path("logout/", self.admin_view(self.logout), name="logout"),
            *(
                path(f"{model._meta.app_label}/{model._meta.model_name}/", include(self.get_model_admin(model).urls))
                for model in self.get_models()
            ),
            re_path(r"^.*/$", self.admin_view(_not_found), name="not_found"),
        ]
