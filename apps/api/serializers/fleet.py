from rest_framework import serializers

from apps.api.serializers.jobs import name_of
from apps.fleet.models import Group, Host
from apps.jobs import controls
from apps.jobs.models import Lease
from apps.policies.models import Release


class ReleaseSerializer(serializers.ModelSerializer):
    class Meta:
        model = Release
        fields = ["name", "state", "version", "digest", "os_image", "created_at"]


class HostSerializer(serializers.ModelSerializer):
    region = name_of("region")
    dedicated_to = name_of("dedicated_to", allow_null=True)
    releases = serializers.SlugRelatedField(slug_field="name", many=True, read_only=True)  # type: ignore[var-annotated]
    running = serializers.IntegerField(help_text="Slots that are taken.")

    class Meta:
        model = Host
        fields = [
            *("name", "state", "mode", "note", "region", "zone", "network_class", "dedicated_to", "releases"),
            *("running", "provisional_limit", "shape", "os_image", "cpus", "memory_bytes", "memory_available_bytes"),
            *("disk_free_bytes", "emergency_memory", "shortage", "start_interval_s"),
            *("sandboxed", "sandbox_note", "joined_at", "ready_at", "stages_s", "heartbeat_at"),
        ]


class GroupSerializer(serializers.ModelSerializer):
    host = name_of("host")
    release = name_of("release")
    running = serializers.IntegerField(help_text="Slots that are taken.")
    mode = serializers.SerializerMethodField()
    pids = serializers.SerializerMethodField()

    class Meta:
        model = Group
        fields = [
            *("id", "state", "mode", "reason", "detail", "host", "release", "pool", "running", "limit"),
            *("sandboxed", "residual_bytes", "pids", "created_at", "ready_at", "closed_at"),
        ]

    def get_mode(self, group: Group) -> str:
        return controls.mode_of(group)

    def get_pids(self, group: Group) -> dict[str, int]:
        return group.pids


class LeaseSerializer(serializers.ModelSerializer):
    attempt = serializers.IntegerField(source="attempt.number")
    started_at = serializers.DateTimeField(source="attempt.started_at")
    host = name_of("group.host")
    identity = name_of("identity", allow_null=True)

    class Meta:
        model = Lease
        fields = [
            *("id", "job", "attempt", "host", "group", "identity", "context"),
            *("started_at", "expires_at", "ended_at", "fenced", "released_at"),
        ]
