"""Django's admin on an SQLite database in the working directory, with every visitor signed in.

Its argument is the port.
"""

import secrets
import sys
from collections.abc import Callable

import django
from django.conf import settings
from django.contrib import admin, auth
from django.core.management import call_command
from django.http import HttpRequest, HttpResponse
from django.urls import URLResolver, path

View = Callable[[HttpRequest], HttpResponse]
urlpatterns: list[URLResolver] = []


def sign_in_everyone(get_response: View) -> View:
    def middleware(request: HttpRequest) -> HttpResponse:
        request.user = auth.get_user_model().objects.get()
        return get_response(request)

    return middleware


def configure() -> None:
    contrib = ("admin", "auth", "contenttypes", "sessions", "messages", "staticfiles")
    context_processors = [
        "django.template.context_processors.request",
        "django.contrib.auth.context_processors.auth",
        "django.contrib.messages.context_processors.messages",
    ]
    settings.configure(
        SECRET_KEY=secrets.token_hex(),
        ALLOWED_HOSTS=["127.0.0.1"],
        ROOT_URLCONF=__name__,
        STATIC_URL="/static/",
        TIME_ZONE="UTC",
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "admin.sqlite3"}},
        INSTALLED_APPS=[f"django.contrib.{name}" for name in contrib],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
            f"{__name__}.sign_in_everyone",
        ],
        TEMPLATES=[
            {
                "BACKEND": "django.template.backends.django.DjangoTemplates",
                "APP_DIRS": True,
                "OPTIONS": {"context_processors": context_processors},
            }
        ],
    )
    django.setup()


def main(port: str) -> None:
    configure()
    urlpatterns.append(path("admin/", admin.site.urls))
    call_command("migrate", verbosity=0)
    created = "2024-03-01T12:00:00Z"
    auth.get_user_model().objects.create_superuser("admin", date_joined=created, last_login=created)
    call_command("runserver", f"127.0.0.1:{port}", use_reloader=False, insecure_serving=True)


if __name__ == "__main__":
    main(sys.argv[1])
