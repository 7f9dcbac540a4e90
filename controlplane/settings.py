"""Django's settings. Operators change them only through LOADLINE_* variables; importing this writes nothing."""

import math
import os
import secrets
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from django.core.exceptions import ImproperlyConfigured

from apps.console.settings import UNFOLD  # noqa: F401
from apps.notifications import email_url
from apps.policies import oidc_settings
from controlplane.config import public_url, storage_url
from controlplane.config.data_folder import DataFolder

DATA = DataFolder.current()

_YEAR_S = 365 * 24 * 3600
_PACKAGE = Path(__file__).resolve().parent
# A wheel carries templates and static files inside this package; a checkout has them beside it.
_ASSETS_ROOT = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent


def _read_number(name: str, default: float, below: float = math.inf) -> float:
    with suppress(ValueError):
        if 0 < (value := float(os.environ.get(name) or default)) < below:
            return value
    raise ImproperlyConfigured(f"{name} must be a number above 0{'' if below == math.inf else f' and below {below}'}.")


def _read_choice(name: str, default: str, *others: str) -> str:
    if (value := (os.environ.get(name) or default).lower()) not in (known := sorted({default, *others})):
        raise ImproperlyConfigured(f"{name} must be one of: {', '.join(known)}.")
    return value


DEBUG = False
# Before the first start there is no key, and nothing to sign.
SECRET_KEY = DATA.secret_key() or secrets.token_urlsafe(50)
# A function, so that a running process sees a rotated key.
ENCRYPTION_KEYS = DATA.encryption_keys

PUBLIC_URL = public_url.parse(os.environ.get("LOADLINE_PUBLIC_URL", ""))
_PROXIES = os.environ.get("LOADLINE_TRUSTED_PROXIES", "127.0.0.1,::1" if PUBLIC_URL else "")
TRUSTED_PROXIES = public_url.parse_trusted_proxies(_PROXIES)
_HOSTS = os.environ.get("LOADLINE_ALLOWED_HOSTS") or "127.0.0.1,localhost,[::1]"
ALLOWED_HOSTS = public_url.parse_allowed_hosts(_HOSTS, PUBLIC_URL)
if PUBLIC_URL.startswith("https:"):
    SESSION_COOKIE_SECURE = CSRF_COOKIE_SECURE = True
    # Only the console has middleware, so probes, /metrics and the API still answer plain HTTP at web's own address.
    SECURE_SSL_REDIRECT = True
    SECURE_SSL_HOST = urlsplit(PUBLIC_URL).netloc
    # HSTS ignores ports, so a long max-age on localhost would affect a developer's other servers.
    SECURE_HSTS_SECONDS = 60 if urlsplit(PUBLIC_URL).hostname == "localhost" else _YEAR_S
    SECURE_HSTS_INCLUDE_SUBDOMAINS = SECURE_HSTS_PRELOAD = True

EMERGENCY_MEMORY = _read_number("LOADLINE_EMERGENCY_MEMORY", 0.1, below=1)
GROUP_MAX_AGE_S = _read_number("LOADLINE_GROUP_MAX_AGE_S", 3600)
GROUP_MAX_JOBS = _read_number("LOADLINE_GROUP_MAX_JOBS", 1000)
GROUP_MAX_RESIDUAL_MB = _read_number("LOADLINE_GROUP_MAX_RESIDUAL_MB", 1024)

READING_PERIOD_S = _read_number("LOADLINE_READING_PERIOD_S", 5)
NOTIFICATION_LANES = math.ceil(_read_number("LOADLINE_NOTIFICATION_LANES", 4, below=65))
_EMAIL_URL = os.environ.get("LOADLINE_EMAIL_URL")
MAIL_SERVER = email_url.parse_email_url(_EMAIL_URL) if _EMAIL_URL else None

# Workers import classes' Python functions from here, as well as from sys.path.
FUNCTIONS = DATA.path / "functions"

ONE_MACHINE = DATA.embedded
_STORAGE_URL = os.environ.get("LOADLINE_STORAGE_URL")
_STORAGE = storage_url.parse(_STORAGE_URL) if _STORAGE_URL else storage_url.folder_settings(DATA.artifacts)
# Outside artifacts/, so that the data folder is still recognised as the fleet's storage after artifacts/ is deleted.
STORAGE_MEMO = None if _STORAGE_URL else DATA.path / "storage-mark"
# A host stops taking jobs when the disk under one of these is nearly full. An S3 location is a str, and is skipped.
_LOCATION = _STORAGE["OPTIONS"]["location"]
WATCHED_FOLDERS = [path for path in (DATA.path, _LOCATION, Path("/tmp")) if isinstance(path, Path)]

INSTALLED_APPS = [
    "apps.console",
    "unfold.apps.BasicAppConfig",
    "apps.console.admin_config.ConsoleAdminConfig",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "axes",
    "django_filters",
    "django_q",
    "drf_spectacular",
    "drf_spectacular_sidecar",
    "rest_framework",
    "apps.core",
    "apps.policies",
    "apps.identities",
    "apps.fleet",
    "apps.jobs",
    "apps.runner",
    "apps.capacity",
    "apps.rollouts",
    "apps.incidents",
    "apps.notifications",
    "apps.configuration",
    "apps.api",
    "controlplane",
    "django.contrib.auth",  # last, so that our password commands override Django's
]

# For the console only: the API has a handler of its own, with no middleware (see asgi.py).
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "whitenoise.middleware.WhiteNoiseMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
    "axes.middleware.AxesMiddleware",
]
ROOT_URLCONF = "controlplane.urls"

# Connections persist by default, because django-q2 forks and a pool would not survive that. Web turns the pool on.
DATABASES: dict[str, Any] = {"default": DATA.database_settings() | {"CONN_MAX_AGE": None, "CONN_HEALTH_CHECKS": True}}
# Use prepared statements: planning a job's statements costs PostgreSQL more than running them.
DATABASES["default"]["OPTIONS"] |= {"server_side_binding": True, "prepare_threshold": 5}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

STORAGES = {
    "default": _STORAGE,
    "staticfiles": {"BACKEND": "django.contrib.staticfiles.storage.StaticFilesStorage"},
}
STATIC_URL = "/static/"
STATICFILES_DIRS = [_ASSETS_ROOT / "static"]
WHITENOISE_USE_FINDERS = True
# WhiteNoise streams synchronously, which costs nothing for files this small.
warnings.filterwarnings("ignore", message="StreamingHttpResponse must consume synchronous iterators")

TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "DIRS": [_ASSETS_ROOT / "templates"],
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

TIME_ZONE = "UTC"
USE_I18N = False
DATA_UPLOAD_MAX_MEMORY_SIZE = None  # web checks a body's size before Django reads it
DATA_UPLOAD_MAX_NUMBER_FILES = 1000

AUTHENTICATION_BACKENDS = ["axes.backends.AxesStandaloneBackend", "apps.console.backend.People"]
AUTH_PASSWORD_VALIDATORS = [
    {"NAME": "django.contrib.auth.password_validation.MinimumLengthValidator", "OPTIONS": {"min_length": 12}},
    {"NAME": "django.contrib.auth.password_validation.CommonPasswordValidator"},
]
OIDC = oidc_settings.read_provider(os.environ)
OIDC_SESSION_HOURS = _read_number("LOADLINE_OIDC_SESSION_HOURS", 8, below=10_000)
OIDC_TOKEN_DAYS = _read_number("LOADLINE_OIDC_TOKEN_DAYS", 7, below=10_000)
_DEFAULT_ACCESS_DAYS = max(30, OIDC_TOKEN_DAYS, OIDC_SESSION_HOURS / 24)
OIDC_ACCESS_DAYS = _read_number("LOADLINE_OIDC_ACCESS_DAYS", _DEFAULT_ACCESS_DAYS, below=10_000)
LOGIN_URL = "admin:login"
LOGIN_REDIRECT_URL = "admin:index"
LOGOUT_REDIRECT_URL = "admin:login"
# Cookies ignore ports, and a developer's own Django project is often on the same address.
_COOKIE_PREFIX = os.environ.get("_LOADLINE_COOKIES", "loadline")  # the demo has its own, for the same reason
SESSION_COOKIE_NAME = f"{_COOKIE_PREFIX}_session"
CSRF_COOKIE_NAME = f"{_COOKIE_PREFIX}_csrf"
AXES_FAILURE_LIMIT = 5
AXES_COOLOFF_TIME = 0.25
AXES_LOCKOUT_PARAMETERS = [["username", "ip_address"]]
AXES_RESET_ON_SUCCESS = True
AXES_RESET_COOL_OFF_ON_FAILURE_DURING_LOCKOUT = False
AXES_LOCKOUT_TEMPLATE = "console/locked_out.html"
AXES_DISABLE_ACCESS_LOG = True  # nothing reads it, and nothing would trim it
AXES_ENABLE_ADMIN = False
AXES_VERBOSE = False

REST_FRAMEWORK = {
    "DEFAULT_AUTHENTICATION_CLASSES": ["apps.api.authentication.BearerAuthentication"],
    "DEFAULT_PERMISSION_CLASSES": ["apps.api.authentication.HasRole"],
    "DEFAULT_CONTENT_NEGOTIATION_CLASS": "apps.api.parsers.SingleFormatNegotiation",
    "DEFAULT_PARSER_CLASSES": ["rest_framework.parsers.JSONParser"],
    "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"],
    "DEFAULT_FILTER_BACKENDS": ["apps.api.filters.StrictFilterBackend"],
    "DEFAULT_PAGINATION_CLASS": "apps.api.pagination.ListPagination",
    "DEFAULT_SCHEMA_CLASS": "apps.api.openapi.SchemaWithProblems",
    "DEFAULT_METADATA_CLASS": None,
    "EXCEPTION_HANDLER": "apps.api.problems.handle_exception",
    "URL_FORMAT_OVERRIDE": None,
    # A page can return half of a surrogate pair, which has no UTF-8 form.
    "UNICODE_JSON": False,
}
SPECTACULAR_SETTINGS = {
    "TITLE": "Loadline",
    "DESCRIPTION": "Run browser jobs on a fleet. Send `Authorization: Bearer TOKEN`; `loadline token USER` makes one.",
    "VERSION": "1",
    "OAS_VERSION": "3.1.0",
    "SCHEMA_PATH_PREFIX": "/api/v1",
    "SERVE_INCLUDE_SCHEMA": False,
    "SERVE_AUTHENTICATION": [],
    "POSTPROCESSING_HOOKS": [],
    "SWAGGER_UI_DIST": "SIDECAR",
    "SWAGGER_UI_FAVICON_HREF": "SIDECAR",
}

Q_CLUSTER = {
    "name": "loadline",
    "broker_class": "apps.runner.djangoq.broker.NotifyBroker",
    # The agent gives its cluster the host's own queue and size.
    "cluster_name": os.environ.get("_LOADLINE_QUEUE", "loadline"),
    "workers": int(os.environ.get("_LOADLINE_WORKERS", 1)),
    # A task runs for a group's whole life. The agent ends and replaces it, not a timeout or a redelivery.
    "timeout": _YEAR_S,
    "retry": 2 * _YEAR_S,
    "recycle": 1,
    "queue_limit": 1,
    "save_limit": -1,
    "ack_failures": True,
    "daemonize_workers": False,
    "scheduler": False,
}

_LOG_FORMAT = _read_choice("LOADLINE_LOG_FORMAT", "text" if sys.stderr.isatty() else "json", "json", "text")
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"ours": {"()": "apps.core.logs.RedactingFormatter", "as_json": _LOG_FORMAT == "json"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "ours"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
    "loggers": {
        # Only our own loggers: at `info`, httpx logs the URL of each request.
        "apps": {"level": _read_choice("LOADLINE_LOG_LEVEL", "warning", "info", "error").upper()},
        "django": {"handlers": [], "level": "ERROR"},
        "axes": {"level": "ERROR"},
    },
}
