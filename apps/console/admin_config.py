from django.contrib.admin.apps import SimpleAdminConfig


class ConsoleAdminConfig(SimpleAdminConfig):
    """Without autodiscovery: only web loads the pages, and no dependency adds one of its own."""

    default_site = "apps.console.site.ConsoleSite"
