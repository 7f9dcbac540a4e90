"""Settings for django-unfold, which provides the page skeleton, CSS reset, fonts, icons and theme switch."""

UNFOLD = {
    "SITE_TITLE": "Loadline",
    "SITE_URL": None,
    "SITE_FAVICONS": [{"rel": "icon", "type": "image/svg+xml", "href": "/static/console/icon.svg"}],
    "STYLES": [
        f"/static/console/{name}.css" for name in ("console", "frame", "overview", "fleet", "jobs", "incidents")
    ],
    "COLORS": {"primary": {"600": "#146fa8"}},  # the only shade that the console uses
    # Unfold's own sidebar and its menus cannot be used with a keyboard.
    "GLOBAL_CALLBACK": "apps.console.sidebar.get_context",
}
