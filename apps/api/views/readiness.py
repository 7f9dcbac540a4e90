"""The endpoint for the readiness checklist."""

from drf_spectacular.utils import extend_schema
from rest_framework import serializers
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from apps.api.parsers import parse_query
from apps.api.serializers import WithClassSerializer
from apps.configuration.readiness import checklist
from apps.configuration.readiness.findings import CheckStatus, FixRole


class ReadinessFixSerializer(serializers.Serializer):
    what = serializers.CharField()
    who = serializers.ChoiceField([role.value for role in FixRole])
    how = serializers.CharField(help_text="A command, or what to put in the policy file.")


class ReadinessFindingSerializer(WithClassSerializer):
    class_ = serializers.CharField(allow_null=True)
    status = serializers.ChoiceField(CheckStatus.values)
    message = serializers.CharField()
    fixes = ReadinessFixSerializer(many=True, help_text="Any one of them will do.")


class ReadinessItemSerializer(serializers.Serializer):
    key = serializers.ChoiceField(list(checklist.CHECKS))
    title = serializers.CharField()
    why = serializers.CharField()
    rule = serializers.CharField()
    status = serializers.ChoiceField(CheckStatus.values)
    findings = ReadinessFindingSerializer(many=True)


class ReadinessStepSerializer(serializers.Serializer):
    item = serializers.ChoiceField(list(checklist.CHECKS))
    what = serializers.CharField()
    how = serializers.CharField()


class ReadinessSerializer(serializers.Serializer):
    ready = serializers.BooleanField()
    done = serializers.IntegerField()
    total = serializers.IntegerField()
    next_step = ReadinessStepSerializer(allow_null=True)
    left_out = serializers.CharField(allow_null=True)
    items = ReadinessItemSerializer(many=True)


class ReadinessView(APIView):
    @extend_schema(responses=ReadinessSerializer)
    def get(self, request: Request) -> Response:
        """Whether the configuration is fit for production, and what to do next."""
        parse_query(request)
        return Response(checklist.to_dict(checklist.build_checklist()))
