"""The configuration of django.contrib.admin."""

from django.contrib.admin.apps import SimpleAdminConfig


class ConsoleAdminConfig(SimpleAdminConfig):
    """Use the console's site, without autodiscovery: only web loads the pages, and no dependency can add its own."""

    default_site = "apps.console.site.ConsoleSite"
