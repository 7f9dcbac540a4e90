"""The Django project: settings, the ASGI application, the `loadline` command and the Python client."""
