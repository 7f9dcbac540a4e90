"""Endpoints that read the event log."""

import django_filters as filters
from rest_framework import serializers, viewsets

from apps.core.models import Event


class EventSerializer(serializers.ModelSerializer):
    class Meta:
        model = Event
        fields = ["id", "at", "kind", "subject", "actor", "data"]


class EventFilters(filters.FilterSet):
    kind = filters.CharFilter(lookup_expr="startswith", help_text="A kind, or its beginning, such as `class.`")
    subject = filters.CharFilter()
    actor = filters.CharFilter()
    after = filters.IsoDateTimeFilter("at", "gte")
    before = filters.IsoDateTimeFilter("at", "lt")


class EventViewSet(viewsets.ReadOnlyModelViewSet):
    """The log of every change, the newest first."""

    queryset = Event.objects.all()
    serializer_class = EventSerializer
    filterset_class = EventFilters
