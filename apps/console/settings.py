"""Settings for django-unfold, which provides the page skeleton, CSS reset, fonts, icons and theme switch."""

_PRIMARY_COLOURS = {
    "50": "#eff8fd",
    "100": "#dbeefa",
    "200": "#bae0f5",
    "300": "#88cbee",
    "400": "#4eaee2",
    "500": "#3aa0d8",
    "600": "#146fa8",
    "700": "#135a88",
    "800": "#154c70",
    "900": "#17405d",
    "950": "#0f293e",
}

UNFOLD = {
    "SITE_TITLE": "Loadline",
    "SITE_URL": None,
    "SITE_FAVICONS": [{"rel": "icon", "type": "image/svg+xml", "href": "/static/console/icon.svg"}],
    "STYLES": [
        f"/static/console/{name}.css" for name in ("console", "frame", "overview", "fleet", "jobs", "incidents")
    ],
    "COLORS": {"primary": _PRIMARY_COLOURS},
    # Unfold's own sidebar and its menus cannot be used with a keyboard.
    "GLOBAL_CALLBACK": "apps.console.sidebar.get_context",
}
