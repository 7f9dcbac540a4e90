"""Models for regions and their outbound routes."""

from django.db import models
from django.db.models import CheckConstraint, Q

from apps.core import encryption
from apps.core.models import NamedModel
from apps.egress.route_rules import RouteRules


class Region(NamedModel):
    """A place where hosts run."""


class Route(NamedModel):
    """How jobs reach the network from a region. Its region never changes, since sessions and approvals depend on it."""

    region = models.ForeignKey(Region, models.PROTECT, related_name="routes")
    allow_private = models.JSONField(default=list, blank=True)
    allow = models.JSONField(default=list, blank=True)
    deny = models.JSONField(default=list, blank=True)
    proxy_address = models.CharField(max_length=300, blank=True, help_text="The proxy without its credentials.")
    sealed_proxy = models.BinaryField(null=True)
    proxy_resolves = models.BooleanField(default=False)
    trusted_cas = models.TextField(blank=True, help_text="Certificates in PEM format.")
    max_jobs = models.PositiveIntegerField(null=True, blank=True)
    max_starts_per_minute = models.PositiveIntegerField(null=True, blank=True)

    class Meta:
        constraints = [
            CheckConstraint(
                condition=Q(proxy_address="", sealed_proxy=None, proxy_resolves=False)
                | (~Q(proxy_address="") & Q(sealed_proxy__isnull=False)),
                name="route_proxy_is_whole",
            )
        ]

    @property
    def seal_place(self) -> str:
        return f"proxy of route {self.name}"

    @property
    def has_ceiling(self) -> bool:
        return self.max_jobs is not None or self.max_starts_per_minute is not None

    def rules(self) -> RouteRules:
        return RouteRules(
            name=self.name,
            allow_private=tuple(self.allow_private),
            allow=tuple(self.allow),
            deny=tuple(self.deny),
            proxy=encryption.decrypt(self.sealed_proxy, self.seal_place) if self.sealed_proxy else "",
            proxy_resolves=self.proxy_resolves,
            trusted_cas=self.trusted_cas,
        )
