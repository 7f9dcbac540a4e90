"""Endpoints that read hosts, groups and leases, and that pause, resume, drain or retire them."""

import django_filters as filters
from rest_framework import viewsets

from apps.api.filters import NAME_REGEX, strict_boolean_filter
from apps.api.serializers.fleet import GroupSerializer, HostSerializer, LeaseSerializer
from apps.api.views.controls import control_action
from apps.fleet.models import Group, GroupState, Host, HostState
from apps.jobs.controls import Control
from apps.jobs.lifecycle import leases
from apps.jobs.models import Lease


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
