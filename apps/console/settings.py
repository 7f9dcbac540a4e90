"""Unfold's settings."""

_SEA = {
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
    "STYLES": [f"/static/console/{it}.css" for it in ("console", "frame", "overview", "fleet", "jobs", "incidents")],
    "COLORS": {"primary": _SEA},
    # Unfold's own sidebar and its menus cannot be worked by keyboard.
    "GLOBAL_CALLBACK": "apps.console.sidebar.get_context",
}
