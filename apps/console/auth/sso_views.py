"""The start and callback views of single sign-on."""

import hashlib
import logging
from datetime import timedelta
from urllib.parse import urlencode

from django.conf import settings
from django.contrib import auth, messages
from django.core import signing
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.shortcuts import render
from django.urls import reverse
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_GET

from apps.console.auth import oidc
from apps.core.errors import Invalid, NotFound, Refusal
from apps.policies import sso_users
from apps.policies.oidc_settings import OidcProvider

logger = logging.getLogger(__name__)

FLOW_MAX_AGE = timedelta(minutes=10)
_MAX_NEXT_URL_LENGTH = 1000
_COOKIE_SALT = "apps.console.single_sign_on"
"""Not a module path. Changing it invalidates the sign-ins in progress."""
_BACKEND = "apps.console.backend.People"


def get_start_url(next_page: str) -> str:
    """Return the start URL on the public origin, so that the flow's cookie is set where the provider returns to."""
    query = f"?{urlencode({'next': next_page})}" if next_page else ""
    return f"{settings.PUBLIC_URL}{reverse('admin:sso_start')}{query}"


@never_cache
@require_GET
def start_view(request: HttpRequest) -> HttpResponse:
    """Redirect to the provider. Each flow has its own cookie, so the server stores nothing and tabs do not conflict."""
    path, requested_next = reverse("admin:sso_callback"), request.GET.get("next", "")
    redirect_uri = f"{settings.PUBLIC_URL}{path}" if settings.PUBLIC_URL else request.build_absolute_uri(path)
    try:
        url, flow = oidc.start_flow(_get_provider(), redirect_uri)
    except Refusal as refusal:
        return _render_refusal(request, refusal)
    is_path = requested_next.startswith("/") and requested_next.isprintable()
    is_local = is_path and url_has_allowed_host_and_scheme(requested_next, None)
    next_page = requested_next if is_local and len(ascii(requested_next)) <= _MAX_NEXT_URL_LENGTH else ""
    cookie_data = {"flow": flow, "next": next_page, "is_off_site": bool(requested_next) and not is_local}
    response = HttpResponseRedirect(url)
    response.set_cookie(
        _get_cookie_name(flow["state"]),
        signing.dumps(cookie_data, salt=_COOKIE_SALT),
        max_age=FLOW_MAX_AGE,
        path=path,
        secure=redirect_uri.startswith("https:"),
        httponly=True,
        samesite="Lax",
    )
    return response


@never_cache
@require_GET
def callback_view(request: HttpRequest) -> HttpResponse:
    state = request.GET.get("state", "")
    try:
        response = _sign_in(request, state)
    except Refusal as refusal:
        response = _render_refusal(request, refusal)
    response.delete_cookie(_get_cookie_name(state), request.path)
    return response


def _sign_in(request: HttpRequest, state: str) -> HttpResponse:
    provider = _get_provider()
    if "error" in request.GET:  # checked first, since not every provider returns the state with an error
        raise oidc.build_refusal(request.GET["error"])
    try:
        cookie = request.COOKIES.get(_get_cookie_name(state), "")
        cookie_data = signing.loads(cookie, salt=_COOKIE_SALT, max_age=FLOW_MAX_AGE)
    except signing.BadSignature:
        cookie_data = None
    if not cookie_data or cookie_data["flow"]["state"] != state:
        raise Invalid("This sign-in took over 10 minutes, is finished, or began in another browser. Begin again.")
    if not (code := request.GET.get("code")):
        raise oidc.BadResponse("The provider sent no code.")
    user = sso_users.sign_in(oidc.finish_flow(provider, cookie_data["flow"], code), provider.groups_claim)
    request.session.flush()
    request.session.clear_expired()
    auth.login(request, user, _BACKEND)
    # A timedelta is stored as a fixed time, so using the session does not extend it.
    request.session.set_expiry(timedelta(hours=min(settings.OIDC_SESSION_HOURS, 24 * settings.OIDC_ACCESS_DAYS)))
    if cookie_data["is_off_site"]:
        messages.warning(request, "The link that you followed led on to another site. Loadline did not take you there.")
    return HttpResponseRedirect(cookie_data["next"] or reverse("admin:index"))


def _get_provider() -> OidcProvider:
    if not settings.OIDC:
        raise NotFound("Single sign-on is not set up here.")
    return settings.OIDC


def _get_cookie_name(state: str) -> str:
    return f"loadline_sso_{hashlib.sha256(state.encode()).hexdigest()[:12]}"


def _render_refusal(request: HttpRequest, refusal: Refusal) -> HttpResponse:
    if refusal.status >= 500:
        logger.warning("A sign-in failed. %s", str(refusal))
    return render(request, "console/sign_in_refused.html", {"refusal": refusal}, status=refusal.status)
