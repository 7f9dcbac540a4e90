"""Serializers for profile approvals, route statistics and the status of identities."""

from rest_framework import serializers

from apps.api.serializers.jobs import WithClassSerializer, related_name_field
from apps.identities.models import Secret, StoredSession
from apps.policies.models import ProfileApproval


class ApprovalSerializer(WithClassSerializer):
    profile = related_name_field("profile")
    region = related_name_field("region")
    release = related_name_field("release")
    approved_by = serializers.CharField(source="approved_by.username")
    ended_by = serializers.CharField(source="ended_by.username", allow_null=True)

    class Meta:
        model = ProfileApproval
        fields = [
            *("id", "profile", "region", "release"),
            *("approved_by", "approved_at", "ended_by", "ended_at", "end_reason"),
        ]


class WindowSerializer(serializers.Serializer):
    attempts = serializers.IntegerField(help_text="Those that started within the window and have ended.")
    succeeded = serializers.IntegerField()
    errors = serializers.DictField(child=serializers.IntegerField(), help_text="By kind.")  # type: ignore[assignment]
    connections = serializers.IntegerField()
    connections_failed = serializers.IntegerField()
    connections_denied = serializers.IntegerField()
    mean_connect_ms = serializers.FloatField(allow_null=True)


class RouteStatsSerializer(serializers.Serializer):
    hour = WindowSerializer()
    day = WindowSerializer()


class SessionSerializer(serializers.ModelSerializer):
    profile = related_name_field("profile")
    region = related_name_field("region")

    class Meta:
        model = StoredSession
        fields = ["profile", "region", "state", "saved_at"]


class SecretSerializer(serializers.ModelSerializer):
    class Meta:
        model = Secret
        fields = ["key", "set_at"]


class HolderSerializer(serializers.Serializer):
    job = serializers.UUIDField(source="job_id")
    host = related_name_field("group.host")
    since = serializers.DateTimeField(source="attempt.started_at")


class TimesSerializer(serializers.Serializer):
    median_ms = serializers.FloatField()
    max_ms = serializers.FloatField()


class IdentityStatusSerializer(serializers.Serializer):
    sessions = SessionSerializer(many=True)
    secrets = SecretSerializer(many=True)
    needs_login = serializers.BooleanField(help_text="A login has failed, and its jobs fail as `login_required`.")
    overruns = serializers.IntegerField(help_text="Jobs stopped or fenced while they held it.")
    holder = HolderSerializer(allow_null=True)
    waiting_jobs = serializers.IntegerField()
    recent_attempts = serializers.IntegerField(help_text="How many `wait` and `hold` are taken over.")
    wait = TimesSerializer(allow_null=True)
    hold = TimesSerializer(allow_null=True)


class DroppedSerializer(serializers.Serializer):
    name = serializers.CharField()
    reason = serializers.CharField()


class ImportedSerializer(serializers.Serializer):
    profile = serializers.CharField()
    region = serializers.CharField()
    cookies = serializers.IntegerField()
    origins = serializers.IntegerField(help_text="Those with storage.")
    dropped = DroppedSerializer(many=True, help_text="What a browser would not keep.")
