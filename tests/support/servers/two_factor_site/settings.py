import os

_PAGES = {
    "login.html": """<!doctype html><title>Sign in</title>
        <form method=post>{% csrf_token %}{{ form.as_p }}<button>Sign in</button></form>""",
    "upload.html": """<!doctype html><title>Upload</title><a id=account href=/>{{ user }}</a>
        <form method=post enctype=multipart/form-data>{% csrf_token %}
        <input type=file name=orders><button>Send</button></form>""",
    "report.html": """<!doctype html><html lang=en-GB><title>Orders report</title>
        <meta name=author content="Finance department"><a id=account href=/>{{ user }}</a>
        <h1>Orders report</h1><h2>Source</h2><p>{{ name }}, sent with the certificate {{ certificate }}</p>
        <h2>Orders</h2>
        <table>{% for row in rows %}<tr>{% for cell in row %}<td>{{ cell }}{% endfor %}{% endfor %}</table>""",
}

SECRET_KEY = os.environ["SITE_FOLDER"]
ALLOWED_HOSTS = ["localhost", "127.0.0.1"]
SECURE_PROXY_SSL_HEADER = ("HTTP_X_FORWARDED_PROTO", "https")
ROOT_URLCONF = f"{__package__}.urls"
LOGIN_URL, LOGIN_REDIRECT_URL = "/login/", "/"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": f"{os.environ['SITE_FOLDER']}/site.sqlite3"}}
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "OPTIONS": {
            "loaders": [("django.template.loaders.locmem.Loader", _PAGES)],
            "context_processors": ["django.contrib.auth.context_processors.auth"],
        },
    }
]
INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django_otp",
    "django_otp.plugins.otp_totp",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django_otp.middleware.OTPMiddleware",
]
