"""drf-spectacular extensions for the OpenAPI schema: error responses, bearer tokens and pydantic models."""

from typing import Any, Literal

from drf_spectacular.extensions import OpenApiAuthenticationExtension, OpenApiSerializerExtension
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.plumbing import ComponentIdentity, ResolvedComponent
from pydantic import BaseModel
from rest_framework import serializers

from apps.api import problems


class FaultSerializer(serializers.Serializer):
    field = serializers.CharField()
    message = serializers.CharField()


class ProblemSerializer(serializers.Serializer):
    type = serializers.CharField()
    title = serializers.CharField()
    status = serializers.IntegerField()
    code = serializers.CharField(help_text="Stable: branch on this.")
    detail = serializers.CharField()
    field = serializers.CharField(required=False, help_text="The first field at fault.")
    errors = FaultSerializer(many=True, required=False)  # type: ignore[assignment]
    retry_after_s = serializers.IntegerField(required=False, help_text="In a list of answers, for `Retry-After`.")
    notices = serializers.ListField(
        child=serializers.CharField(), required=False, help_text="To read before confirming."
    )
    job = serializers.UUIDField(required=False, help_text="The job that did not succeed.")
    kind = serializers.CharField(required=False, help_text="The kind of the job's error.")
    step = serializers.IntegerField(required=False, allow_null=True, help_text="The step that failed, from 1.")


class SchemaWithProblems(AutoSchema):
    """Add the problem responses (4XX and 5XX) to every operation."""

    def _get_response_bodies(self, direction: Literal["request", "response"] = "response") -> dict[str, Any]:
        content = {problems.CONTENT_TYPE: {"schema": self.resolve_serializer(ProblemSerializer(), "response").ref}}
        retry_after = {
            "description": "With 429 and 503: the seconds to wait.",
            "schema": {"type": "integer", "minimum": 0},
        }
        problem = {"content": content, "headers": {"Retry-After": retry_after}}
        errors = {
            "4XX": {"description": "A refusal, or a job that failed.", **problem},
            "5XX": {"description": "Loadline is unavailable, or the job ran out of time.", **problem},
        }
        return {**super()._get_response_bodies(direction), **errors}

    def _get_request_for_media_type(self, serializer: Any, direction: str = "request") -> tuple[Any, bool]:
        """Build a separate PATCH component. drf-spectacular would permanently mark the pydantic class as partial."""
        if self.method != "PATCH" or not (isinstance(serializer, type) and issubclass(serializer, BaseModel)):
            return super()._get_request_for_media_type(serializer, direction)  # type: ignore[no-any-return]
        component = self.resolve_serializer(serializer, "request")  # type: ignore[arg-type]
        # A field that is left out keeps its value, so none is required and none has a default.
        fields = {name: _without(field, "default") for name, field in component.schema["properties"].items()}
        schema = _without(component.schema, "required") | {"properties": fields}
        return _register_component(self, f"Patched{component.name}", schema).ref, False


def _without(schema: dict[str, Any], keyword: str) -> dict[str, Any]:
    return {key: value for key, value in schema.items() if key != keyword}


def _register_component(auto_schema: AutoSchema, name: str, schema: dict[str, Any]) -> ResolvedComponent:
    component = ResolvedComponent(name, ResolvedComponent.SCHEMA, schema, ComponentIdentity(name))
    auto_schema.registry.register_on_missing(component)
    return component


class BearerScheme(OpenApiAuthenticationExtension):
    target_class = "apps.api.authentication.BearerAuthentication"
    name = "token"

    def get_security_definition(self, auto_schema: AutoSchema) -> dict[str, str]:
        return {"type": "http", "scheme": "bearer"}


class PydanticRequestExtension(OpenApiSerializerExtension):
    """Describe pydantic models in validation mode. The default extension omits the shorthands that they accept."""

    target_class = "pydantic.BaseModel"
    match_subclasses = True
    priority = 1
    prefix = ""
    mode: Literal["validation", "serialization"] = "validation"

    def get_name(self, auto_schema: AutoSchema, direction: str) -> str:
        return self.prefix + str(self.target.__name__)

    def map_serializer(self, auto_schema: AutoSchema, direction: str) -> dict[str, Any]:
        template = f"#/components/schemas/{self.prefix}{{model}}"
        schema: dict[str, Any] = self.target.model_json_schema(ref_template=template, mode=self.mode)
        for model, definition in schema.pop("$defs", {}).items():
            _register_component(auto_schema, self.prefix + model, definition)
        return schema


class CapacityReportExtension(PydanticRequestExtension):
    """Prefix the names of capacity components. Some, such as Objectives, would clash with policy components."""

    target_class = "apps.capacity.evidence.ReportModel"
    priority = 2
    prefix, mode = "Capacity", "serialization"

    def get_identity(self, auto_schema: AutoSchema, direction: str) -> ComponentIdentity:
        """Return the identity that the model has when it is nested in another, so that the two do not conflict."""
        return ComponentIdentity(self.get_name(auto_schema, direction))


class RolloutReportExtension(CapacityReportExtension):
    target_class = "apps.rollouts.schemas.RolloutSchema"
    priority = 3
    prefix = "Rollout"


class OnCallReportExtension(CapacityReportExtension):
    target_class = "apps.incidents.schemas.OnCallSchema"
    prefix = "OnCall"
