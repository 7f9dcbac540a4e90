"""The root URLconf: the API and the console."""

from django.urls import include, path

urlpatterns = [path("", include("apps.api.urls")), path("", include("apps.console.urls"))]
handler500 = "apps.console.server_error.server_error"
