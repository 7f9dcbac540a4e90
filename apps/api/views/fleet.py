"""Endpoints that read hosts, groups and leases, and that pause, resume, drain or retire them."""

from typing import Any

import django_filters as filters
from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers, viewsets

from apps.api.filters import strict_boolean_filter
from apps.api.serializers import WithClassSerializer, related_name_field
from apps.api.views.base import NAME_REGEX
from apps.api.views.controls import control_action
from apps.fleet import eligibility, limits_in_force
from apps.fleet.limits_in_force import LimitsInForce
from apps.fleet.models import Group, GroupState, Host, HostState, LimitBasis, MarginAction
from apps.jobs import controls
from apps.jobs.controls import Control
from apps.jobs.lifecycle import leases
from apps.jobs.models import Lease
from apps.policies.models import WorkloadClass


class HostLimitSerializer(WithClassSerializer):
    class_ = serializers.CharField()
    basis = serializers.ChoiceField([LimitBasis.PROVISIONAL.value, LimitBasis.APPROVED.value, LimitBasis.STALE.value])
    per_host = serializers.IntegerField(help_text="Jobs at once now. It is less, or 0, while the margin is lost.")
    per_group = serializers.IntegerField()
    ceiling = serializers.IntegerField(allow_null=True, help_text="Jobs at once in the whole fleet.")
    emergency_memory = serializers.FloatField(help_text="The margin is lost when less than this share is available.")
    on_margin_lost = serializers.ChoiceField(MarginAction.values, allow_null=True)
    is_margin_lost = serializers.BooleanField()


class HostSerializer(serializers.ModelSerializer):
    region = related_name_field("region")
    dedicated_to = related_name_field("dedicated_to", allow_null=True)
    releases = serializers.SlugRelatedField(slug_field="name", many=True, read_only=True)  # type: ignore[var-annotated]
    running = serializers.IntegerField(help_text="Slots that are taken.")
    limits = serializers.SerializerMethodField(help_text="Of each class that may run on it, on its active release.")
    reserved_for = serializers.SerializerMethodField(help_text="While this is set, it takes no other work.")

    class Meta:
        model = Host
        fields = [
            *("name", "state", "mode", "note", "region", "zone", "network_class", "dedicated_to", "releases"),
            *("running", "provisional_limit", "shape", "os_image", "cpus", "memory_bytes", "memory_available_bytes"),
            *("disk_free_bytes", "pids_max", "pids_available", "emergency_memory", "shortage", "start_interval_s"),
            *("sandboxed", "sandbox_note", "joined_at", "ready_at", "stages_s", "heartbeat_at"),
            *("limits", "reserved_for"),
        ]

    def _get_region_policy(self, host: Host) -> tuple[LimitsInForce, list[WorkloadClass]]:
        """Return the limits and classes of the host's region, which are loaded once for each response."""
        by_region: dict[int, tuple] = self.context.setdefault("region_policies", {})
        if host.region_id not in by_region:
            classes = WorkloadClass.objects.filter(class_routes__region=host.region_id).select_related("isolation")
            by_name = list(classes.defer("representative").order_by("name"))
            by_region[host.region_id] = limits_in_force.load(host.region_id), by_name
        return by_region[host.region_id]

    @extend_schema_field(HostLimitSerializer(many=True))
    def get_limits(self, host: Host) -> list[dict[str, Any]]:
        in_force, classes = self._get_region_policy(host)
        eligible = (workload_class for workload_class in classes if eligibility.may_run(host, workload_class))
        return [self._serialize_limit(host, workload_class, in_force) for workload_class in eligible]

    def _serialize_limit(self, host: Host, workload_class: WorkloadClass, in_force: LimitsInForce) -> dict[str, Any]:
        limit = in_force.get_current_limit(host, workload_class.pk)
        has_breach = (host.pk, workload_class.pk) in in_force.breaches
        return {
            "class": workload_class.name,
            "basis": limit.basis,
            "per_host": limit.per_host,
            "per_group": min(limit.per_group, limit.per_host),
            "ceiling": limit.ceiling,
            "emergency_memory": max(limit.emergency_memory, host.emergency_memory),
            "on_margin_lost": limit.on_margin_lost or None,
            "is_margin_lost": has_breach or host.memory_share < limit.emergency_memory,
        }

    def get_reserved_for(self, host: Host) -> str | None:
        in_force, _ = self._get_region_policy(host)
        return reserved.purpose if (reserved := in_force.reservations.get(host.pk)) else None


class HostFilters(filters.FilterSet):
    state = filters.ChoiceFilter(choices=HostState.choices)
    region = filters.CharFilter("region__name")


class HostViewSet(viewsets.ReadOnlyModelViewSet):
    """The machines that run groups."""

    queryset = (
        Host.objects.select_related("region", "dedicated_to")
        .prefetch_related("releases")
        .annotate(running=leases.count_slots("group__host"))
    )
    serializer_class = HostSerializer
    filterset_class = HostFilters
    ordering = ["name"]
    lookup_field, lookup_value_regex = "name", NAME_REGEX

    pause = control_action(Host, Control.PAUSE, HostSerializer)
    resume = control_action(Host, Control.RESUME, HostSerializer)
    drain = control_action(Host, Control.DRAIN, HostSerializer)
    retire = control_action(Host, Control.RETIRE, HostSerializer)


class GroupSerializer(serializers.ModelSerializer):
    host = related_name_field("host")
    release = related_name_field("release")
    running = serializers.IntegerField(help_text="Slots that are taken.")
    mode = serializers.SerializerMethodField()
    pids = serializers.DictField(child=serializers.IntegerField(), read_only=True)

    class Meta:
        model = Group
        fields = [
            *("id", "state", "mode", "reason", "detail", "host", "release", "pool", "running", "limit"),
            *("sandboxed", "residual_bytes", "pids", "created_at", "ready_at", "closed_at"),
        ]

    def get_mode(self, group: Group) -> str:
        return controls.get_mode(group)


class GroupFilters(filters.FilterSet):
    state = filters.MultipleChoiceFilter(choices=GroupState.choices, distinct=False)
    host = filters.CharFilter("host__name")


class GroupViewSet(viewsets.ReadOnlyModelViewSet):
    """Browser processes, the newest first."""

    queryset = Group.objects.select_related("host", "release").annotate(running=leases.count_slots("group"))
    serializer_class = GroupSerializer
    filterset_class = GroupFilters

    pause = control_action(Group, Control.PAUSE, GroupSerializer)
    resume = control_action(Group, Control.RESUME, GroupSerializer)
    drain = control_action(Group, Control.DRAIN, GroupSerializer)


class LeaseSerializer(serializers.ModelSerializer):
    attempt = serializers.IntegerField(source="attempt.number")
    started_at = serializers.DateTimeField(source="attempt.started_at")
    host = related_name_field("group.host")
    identity = related_name_field("identity", allow_null=True)

    class Meta:
        model = Lease
        fields = [
            *("id", "job", "attempt", "host", "group", "identity", "context"),
            *("started_at", "expires_at", "ended_at", "fenced", "released_at"),
        ]


class LeaseFilters(filters.FilterSet):
    live = strict_boolean_filter("released_at", "isnull", "Not yet released", "Released")
    job = filters.UUIDFilter()
    host = filters.CharFilter("group__host__name")
    identity = filters.CharFilter("identity__name")


class LeaseViewSet(viewsets.ReadOnlyModelViewSet):
    """Attempts' rights to slots and identities, the newest first."""

    queryset = Lease.objects.select_related("attempt", "group__host", "identity")
    serializer_class = LeaseSerializer
    filterset_class = LeaseFilters
